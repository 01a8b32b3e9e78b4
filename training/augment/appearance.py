"""How a white-balanced smear would look in another stain, through other optics and cameras."""

import math

import torch
from torch import Tensor

from training.augment.draws import Draws
from training.augment.filters import blur, luma, quantise_blocks, ramp
from training.networks import BACKGROUND_LEVEL

UNCHANGED_SHARE = 0.15


def change_appearance(
    images: Tensor, cells: Tensor, um_per_px: float, strength: float = 1.0
) -> Tensor:
    """`cells` is 1 on white cells and platelets, which take the stain apart from red cells."""
    plain = Draws(images)
    draws = Draws(images, plain.uniform(0.4, 1) * plain.chance(1 - UNCHANGED_SHARE) * strength)
    images = restain(images, cells, draws, um_per_px)
    images = pass_through_optics(images, draws, um_per_px)
    return develop(images, draws, um_per_px)


def restain(images: Tensor, cells: Tensor, draws: Draws, um_per_px: float) -> Tensor:
    """Stains add up in optical density, so another stain is a gain on each channel's density."""
    density = -((images + 0.02) / (BACKGROUND_LEVEL + 0.02)).log()
    darkness = blur(density[:, 1:2], draws.uniform(0.15, 0.5) / um_per_px) * cells
    relative = darkness / (darkness.amax(dim=(2, 3), keepdim=True) + 1e-3)
    nucleus = cells * torch.sigmoid((relative - draws.uniform(0.5, 0.7)) * 10)

    # From blue to magenta: what the red channel's density loses, the blue one's gains.
    hue = draws.amount(-0.35, 0.95) - draws.amount(0, 0.4) * draws.chance(0.2)
    tint = torch.cat([-hue, 0.15 * hue, 0.45 * hue], dim=1).exp()
    shared = draws.factor(0.6, 1.4) * draws.factor(0.85, 1.18, 3)
    nucleus_gain = tint * draws.factor(0.7, 1.4) * draws.factor(0.82, 1.22, 3)
    cytoplasm_gain = tint ** draws.uniform(0.2, 1) * draws.factor(0.6, 1.05)
    cytoplasm_gain = cytoplasm_gain * draws.factor(0.88, 1.14, 3)
    cytoplasm_gain = cytoplasm_gain * draws.factor(0.3, 1) ** draws.chance(0.1)
    # Some stains leave a cell all one hue; then only density and grain tell its type.
    hues = (density * cells).sum(dim=(2, 3), keepdim=True).clamp(min=1e-3)
    one_hue = density.mean(1, keepdim=True) * hues / hues.mean(1, keepdim=True)
    muted = torch.lerp(density, one_hue, (draws.amount(0.4, 1.3) * draws.chance(0.6)).clamp(max=1))
    stained = muted * (nucleus * nucleus_gain + (cells - nucleus) * cytoplasm_gain)
    grey = density.mean(1, keepdim=True)
    stained = torch.lerp(stained, stained.mean(1, keepdim=True), draws.amount(0, 0.5) ** 2)

    # Red cells run from brick red through grey to slate blue, and can be darker than a nucleus.
    blueness = draws.uniform(-0.6, 0.5)
    shade = torch.cat([blueness, draws.uniform(0, 0.35), -0.8 * blueness], dim=1).exp()
    scarlet = [draws.uniform(-0.2, 0.5), draws.uniform(1.4, 2), draws.uniform(0.7, 1.6)]
    shade = torch.lerp(shade, torch.cat(scarlet, dim=1), draws.chance(0.2))
    red_cells = torch.lerp(density, grey * shade, (draws.amount(0, 2.5)).clamp(max=1))
    red_cells = red_cells * draws.factor(0.5, 2.6) * draws.factor(0.85, 1.18, 3)
    density = shared * (stained + red_cells * (1 - cells))
    return BACKGROUND_LEVEL * (-density).exp()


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
