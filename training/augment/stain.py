"""Other stains. Dyes add up in optical density, so each change here is made to the density."""

import torch
from torch import Tensor
from torch.nn import functional

from training.augment.draws import Draws
from training.augment.filters import blur
from training.networks import BACKGROUND_LEVEL

HUE_REPLACED_SHARE = 0.55
RAPID_STAIN_SHARE = 0.13


def restain(images: Tensor, cells: Tensor, draws: Draws, um_per_px: float) -> Tensor:
    """`cells` is 1 on white cells and platelets, which take the stain apart from red cells."""
    density = -((images + 0.02) / (BACKGROUND_LEVEL + 0.02)).log()
    rapid = draws.chance(RAPID_STAIN_SHARE) * (draws.amount(1, 1) > 0)
    white = _stain_white_cells(density, cells, rapid, draws, um_per_px)
    # A rapid stain may lyse the red cells, and leave only their ghosts.
    red = _stain_red_cells(density, draws) * draws.uniform(0.02, 0.4) ** (rapid * draws.chance(0.7))
    shared = draws.factor(0.6, 1.4) * draws.factor(0.85, 1.18, 3)
    return BACKGROUND_LEVEL * (-shared * torch.lerp(red, white, cells.clamp(max=1))).exp()


def _stain_white_cells(
    density: Tensor, cells: Tensor, rapid: Tensor, draws: Draws, um_per_px: float
) -> Tensor:
    darkness = blur(density[:, 1:2], draws.uniform(0.15, 0.5) / um_per_px) * cells
    relative = darkness / (darkness.amax(dim=(2, 3), keepdim=True) + 1e-3)
    nucleus = cells * torch.sigmoid((relative - draws.uniform(0.5, 0.7)) * 10)

    # A nuclear hue that owes nothing to the cell's own site cannot tell the network its class.
    replaced = torch.maximum(draws.chance(HUE_REPLACED_SHARE) * (draws.amount(1, 1) > 0), rapid)
    blue = torch.lerp(draws.uniform(0, 0.55), draws.uniform(0.5, 0.9), rapid)
    red = draws.uniform(0.22, 1) - 0.3 * blue * rapid
    own = _mean(density, nucleus).clamp(min=0.05)
    wanted = torch.cat([red.clamp(min=0.2), torch.ones_like(red), blue], dim=1)
    wanted = wanted * own.norm(dim=1, keepdim=True) / wanted.norm(dim=1, keepdim=True)
    nuclear_dye = (density[:, :2] / own[:, :2]).amin(1, keepdim=True).clamp(0, 1.5)
    density = density + replaced * nuclear_dye * (wanted - own)

    # From blue to magenta: what the red channel's density loses, the blue one's gains.
    hue = (draws.amount(-0.35, 0.95) - draws.amount(0, 0.4) * draws.chance(0.2)) * (1 - replaced)
    tint = torch.cat([-hue, 0.15 * hue, 0.45 * hue], dim=1).exp()
    nucleus_gain = tint * draws.factor(0.7, 1.4) * draws.factor(0.82, 1.22, 3)
    cytoplasm_gain = tint ** draws.uniform(0.2, 1) * draws.factor(0.6, 1.15)
    cytoplasm_gain = cytoplasm_gain * draws.factor(0.88, 1.14, 3)
    cytoplasm_gain = cytoplasm_gain * draws.factor(0.3, 1) ** (draws.chance(0.1) * (1 - rapid))
    rust = torch.cat([draws.uniform(0.6, 1.3), draws.uniform(1, 1.6), draws.uniform(1, 1.9)], dim=1)
    cytoplasm_gain = cytoplasm_gain * rust**rapid

    # Some stains leave a cell all one hue; then only density and grain tell its type.
    hues = _mean(density, cells).clamp(min=1e-3)
    one_hue = density.mean(1, keepdim=True) * hues / hues.mean(1, keepdim=True)
    muting = (draws.amount(0.4, 1.3) * draws.chance(0.5) + 0.6 * rapid).clamp(max=1)
    gain = torch.lerp(cytoplasm_gain, nucleus_gain, nucleus)
    stained = torch.lerp(density, one_hue, muting) * gain
    # A rapid stain's eosin can turn every cell's cytoplasm as orange as an eosinophil's.
    eosin = [draws.uniform(0.1, 0.6), draws.uniform(0.7, 1), draws.uniform(0.6, 1.2)]
    stained = stained + rapid * draws.uniform(0, 0.45) * torch.cat(eosin, dim=1)
    return torch.lerp(stained, stained.mean(1, keepdim=True), draws.amount(0, 0.5) ** 2)


def _stain_red_cells(density: Tensor, draws: Draws) -> Tensor:
    """They run from scarlet through grey and slate to purple, and can be darker than a nucleus."""
    blueness = draws.uniform(-0.6, 0.5)
    shade = torch.cat([blueness, draws.uniform(0, 0.35), -0.8 * blueness], dim=1).exp()
    scarlet = [draws.uniform(-0.2, 0.5), draws.uniform(1.4, 2), draws.uniform(0.7, 1.6)]
    shade = torch.lerp(shade, torch.cat(scarlet, dim=1), draws.chance(0.25))
    purple = [draws.uniform(0.6, 1.45), draws.uniform(1.2, 1.7), draws.uniform(0.3, 0.95)]
    shade = torch.lerp(shade, torch.cat(purple, dim=1), draws.chance(0.4))

    grey = density.mean(1, keepdim=True)
    # In the thick part of a film they lose their central pallor.
    filled = 0.35 * torch.tanh((grey - 0.03).clamp(min=0) / 0.12)
    grey = torch.lerp(grey, filled, draws.amount(0.3, 1).clamp(max=1) * draws.chance(0.3))
    red_cells = torch.lerp(density, grey * shade, draws.amount(0, 3).clamp(max=1))
    # Neighbours differ a little, in density more than in hue.
    coarse = torch.randn(len(density), 4, 5, 5, device=density.device)
    coarse = (coarse[:, :1] + 0.3 * coarse[:, 1:]) * draws.amount(0, 0.25)
    patchiness = functional.interpolate(coarse.exp(), density.shape[2:], mode="bilinear")
    return red_cells * patchiness * draws.factor(0.5, 3) * draws.factor(0.85, 1.18, 3)


def _mean(density: Tensor, mask: Tensor) -> Tensor:
    total = (density * mask).sum(dim=(2, 3), keepdim=True)
    return total / (mask.sum(dim=(2, 3), keepdim=True) + 1e-3)
