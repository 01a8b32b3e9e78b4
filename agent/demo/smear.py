"""A simulated microscope: fields of drawn cells, with the truth about each."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from agent.demo.cells import MORPHOLOGIES, UM_PER_PX, draw_cell, draw_red_cell

LAMP = np.array([243, 233, 222], np.float32)
RED_CELL_UM = 7.2
MARGIN_PX = 200  # room for sprites that reach beyond the frame


@dataclass(frozen=True)
class DrawnCell:
    label: str
    x: float
    y: float


@dataclass(frozen=True)
class DrawnField:
    pixels: np.ndarray  # uint8 RGB
    cells: tuple[DrawnCell, ...]

    def jpeg(self) -> bytes:
        bgr = cv2.cvtColor(self.pixels, cv2.COLOR_RGB2BGR)
        return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes()


class Microscope:
    """The same seed draws the same fields."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self._red_cells = [draw_red_cell(self._rng) for _ in range(40)]

    def field(self, labels: Sequence[str], width: int = 800, height: int = 600) -> DrawnField:
        """The cells lie apart and clear of the edges. Those that find no room are left out."""
        stage = _Stage(self._rng, width, height)
        cells = []
        for label in labels:
            if place := stage.find_room(MORPHOLOGIES[label].diameter_um * 1.2, inset_um=12):
                stage.add(draw_cell(self._rng, label), *place)
                cells.append(DrawnCell(label, *place))
        return DrawnField(self._photograph(stage), tuple(cells))

    def single_cell(self, label: str, side: int = 288) -> DrawnField:
        stage = _Stage(self._rng, side, side)
        stage.taken.append((side / 2, side / 2, MORPHOLOGIES[label].diameter_um / UM_PER_PX))
        stage.add(draw_cell(self._rng, label), side / 2, side / 2)
        return DrawnField(self._photograph(stage), (DrawnCell(label, side / 2, side / 2),))

    def _photograph(self, stage: "_Stage") -> np.ndarray:
        rng, area_um2 = self._rng, stage.width * stage.height * UM_PER_PX**2
        for _ in range(round(area_um2 / 85)):
            if place := stage.find_room(RED_CELL_UM, inset_um=-2):
                stage.add(self._red_cells[rng.integers(len(self._red_cells))], *place)
        for _ in range(round(area_um2 / 2000)):
            if place := stage.find_room(3, inset_um=2):
                stage.add(draw_cell(rng, "platelet"), *place)
        density = stage.density[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]
        light = cv2.GaussianBlur(np.exp(-density) * LAMP, (0, 0), rng.uniform(0.5, 0.9))
        noise = 1.5 * rng.standard_normal((stage.height, stage.width, 1), np.float32)
        return (light + noise).clip(0, 255).astype(np.uint8)


class _Stage:
    def __init__(self, rng: np.random.Generator, width: int, height: int) -> None:
        self._rng, self.width, self.height = rng, width, height
        self.density = np.zeros((height + 2 * MARGIN_PX, width + 2 * MARGIN_PX, 3), np.float32)
        self.taken: list[tuple[float, float, float]] = []  # x, y, diameter

    def find_room(self, diameter_um: float, inset_um: float) -> tuple[float, float] | None:
        inset, diameter = inset_um / UM_PER_PX, diameter_um / UM_PER_PX
        tries = self._rng.uniform(inset, (self.width - inset, self.height - inset), (30, 2))
        taken = np.array(self.taken).reshape(-1, 3)
        gaps = np.linalg.norm(tries[:, None] - taken[:, :2], axis=2) - (taken[:, 2] + diameter) / 2
        for x, y in tries[(gaps > 0).all(1)].tolist():
            self.taken.append((x, y, diameter))
            return x, y
        return None

    def add(self, sprite: np.ndarray, x: float, y: float) -> None:
        top, left = (round(centre + MARGIN_PX - len(sprite) / 2) for centre in (y, x))
        self.density[top : top + len(sprite), left : left + len(sprite)] += sprite
