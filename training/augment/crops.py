"""Training crops: a cell as the finder might have left it, on any background."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from training.augment.appearance import change_appearance
from training.augment.draws import Draws
from training.augment.filters import blur, ramp
from training.networks import BACKGROUND_LEVEL
from training.sources import SOURCE_UM


class CropMaker:
    """Takes uint8 rows of `Sources.pixels`, and gives RGB batches in 0..1."""

    def __init__(self, crop_um: float, input_px: int, strength: float) -> None:
        self._crop_um = crop_um
        self._input_px = input_px
        self._strength = strength

    def plain(self, sources: Tensor) -> Tensor:
        zero = torch.zeros(len(sources), 1, 1, 1, device=sources.device)
        return self._view(sources, zero, zero + 1, zero + 1, zero.repeat(1, 2, 1, 1))[:, :3]

    def augmented(self, sources: Tensor, alone: Tensor, backgrounds: Tensor) -> Tensor:
        draws = Draws(sources)
        um_per_px = self._crop_um / self._input_px
        # In the thick part of a film a cell does not spread, and so is smaller and darker.
        thickness = draws.uniform(1.1, 1.4) ** draws.chance(0.12 * self._strength)
        images, cells = self._random_view(sources, draws, shrink=thickness).split([3, 1], dim=1)
        images = BACKGROUND_LEVEL * (images / BACKGROUND_LEVEL) ** thickness
        cells = blur(cells, draws.uniform(0.1, 0.3) / um_per_px)
        alone = alone.view(-1, 1, 1, 1)

        scenery, own_cells = self._random_view(backgrounds, draws).split([3, 1], dim=1)
        scenery = torch.lerp(scenery, torch.full_like(scenery, BACKGROUND_LEVEL), own_cells)
        moved = alone * draws.chance(0.45 * self._strength)
        # Keeping the old surroundings under the new ones makes a crowded part of the smear.
        scenery = torch.where(draws.chance(0.35) > 0, torch.minimum(scenery, images), scenery)
        images = torch.lerp(images, scenery, moved * (1 - cells))

        # In leukaemia cells touch, and the one in the middle is the one to name.
        neighbours = self._random_view(sources.roll(1, 0), draws, offset_um=(10, 16))
        beside = neighbours[:, 3:] * (1 - cells) * alone * alone.roll(1, 0) * draws.chance(0.12)
        images = torch.lerp(images, neighbours[:, :3], beside)

        images = change_appearance(images, cells + beside, um_per_px, self._strength)
        return images * _within_frame(images, draws)

    def _random_view(
        self,
        sources: Tensor,
        draws: Draws,
        offset_um: tuple[float, float] = (0, 1.6),
        shrink: Tensor | float = 1.0,
    ) -> Tensor:
        zoom = shrink * draws.factor(0.82, 1.1) * draws.factor(0.88, 1.11)
        stretch = draws.factor(0.95, 1.05)
        mirror = 2 * draws.chance(0.5) - 1
        direction = draws.uniform(0, 2 * math.pi)
        offset = torch.cat([direction.cos(), direction.sin()], dim=1) * draws.uniform(*offset_um)
        angle = draws.uniform(0, 2 * math.pi)
        return self._view(sources, angle, zoom * stretch * mirror, zoom / stretch, offset)

    def _view(
        self, sources: Tensor, angle: Tensor, width: Tensor, height: Tensor, offset_um: Tensor
    ) -> Tensor:
        span = self._crop_um / SOURCE_UM
        position = (torch.arange(self._input_px, device=sources.device) + 0.5) / self._input_px
        position = (2 * position - 1) * span
        across, down = position * width, position[:, None] * height
        grid = torch.cat(
            [across * angle.cos() - down * angle.sin(), across * angle.sin() + down * angle.cos()],
            1,
        )
        grid = grid + offset_um * 2 / SOURCE_UM
        view = functional.grid_sample(
            sources.permute(0, 3, 1, 2) / 255,
            grid.permute(0, 2, 3, 1),
            padding_mode="reflection",
            align_corners=False,
        )
        inside = (grid.abs() <= 1).all(dim=1, keepdim=True)
        return torch.cat([view[:, :3], view[:, 3:] * inside], dim=1)


def _within_frame(images: Tensor, draws: Draws) -> Tensor:
    """0 beyond an edge or a corner of the frame, or all round a tightly cropped capture."""
    side = (draws.uniform(0, 4).floor() + draws.chance(0.1) * draws.uniform(0, 1)) * math.pi / 2
    cut = draws.chance(0.18)
    beyond = (ramp(images, side) > draws.uniform(0.2, 1)) * cut
    beyond += (ramp(images, side + math.pi / 2) > draws.uniform(0.2, 1)) * cut * draws.chance(0.3)
    square = torch.maximum(ramp(images, 0 * side).abs(), ramp(images, 0 * side + math.pi / 2).abs())
    beyond += (square > draws.uniform(0.68, 1)) * draws.chance(0.15)
    return beyond == 0
