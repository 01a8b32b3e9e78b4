"""How a white-balanced smear would look in another stain, through other optics and cameras."""

import math

import torch
from torch import Tensor

from training.augment.draws import Draws
from training.augment.filters import blur, luma, quantise_blocks, ramp
from training.augment.stain import restain
from training.networks import BACKGROUND_LEVEL

UNCHANGED_SHARE = 0.15


def change_appearance(
    images: Tensor,
    cells: Tensor,
    um_per_px: float,
    strength: float = 1.0,
    restained: Tensor | float = 1.0,
) -> Tensor:
    """`cells` is 1 on white cells and platelets. `restained` is 0 for an image to keep its dyes."""
    plain = Draws(images)
    draws = Draws(images, plain.uniform(0.4, 1) * plain.chance(1 - UNCHANGED_SHARE) * strength)
    images = restain(images, cells, Draws(images, draws.strength * restained), um_per_px)
    images = pass_through_optics(images, draws, um_per_px)
    return develop(images, draws, um_per_px)


def pass_through_optics(images: Tensor, draws: Draws, um_per_px: float) -> Tensor:
    defocus_um = draws.amount(0, 0.6) * draws.chance(0.65) * draws.factor(0.75, 1.33, 3)
    images = blur(images, defocus_um / um_per_px)
    glare = draws.amount(0, 0.3) * draws.chance(0.35)
    images = images + glare * (BACKGROUND_LEVEL - images)
    unevenness = ramp(images, draws.uniform(0, 2 * math.pi)) * draws.amount(0, 0.12)
    images = images * (1 + unevenness * draws.uniform(0.7, 1.3, 3))
    return images * draws.factor(0.55, 1.2) * draws.factor(0.8, 1.15, 3)


def develop(images: Tensor, draws: Draws, um_per_px: float) -> Tensor:
    """A camera's noise, denoising, sharpening, tone curve, colour rendering and compression."""
    noise = blur(torch.randn_like(images), draws.uniform(0.3, 0.9))
    images = images + noise * draws.amount(0, 0.06) * draws.chance(0.5)

    brightness = luma(images)
    colour = images - brightness
    colour = blur(colour, draws.amount(0, 0.45) / um_per_px)
    turn = draws.amount(-0.25, 0.25)
    colour = colour * turn.cos() + (colour.roll(1, 1) - colour.roll(-1, 1)) * turn.sin() / 3**0.5
    # Saturation acts around the background's colour, or it would only deepen the cast.
    cast = colour.mean(dim=(2, 3), keepdim=True) * draws.uniform(0, 0.5)
    colour = cast + (colour - cast) * draws.factor(0.6, 2.3)

    detail = brightness - blur(brightness, draws.uniform(0.12, 0.6) / um_per_px)
    sharpened = detail * draws.amount(0, 2.5) * draws.chance(0.4)
    flat = draws.uniform(0.02, 0.1)
    denoised = (
        flat * torch.tanh(detail / flat) * draws.amount(0.3, 1).clamp(max=1) * draws.chance(0.4)
    )
    images = (brightness + sharpened - denoised + colour).clamp(1e-4, 1)

    images = images ** draws.factor(0.65, 1.5)
    contrasty = images * images * (3 - 2 * images)
    images = images + (contrasty - images) * draws.amount(-0.35, 0.95) * draws.chance(0.5)
    return quantise_blocks(images, draws.amount(0, 0.04) * draws.chance(0.3)).clamp(0, 1)
