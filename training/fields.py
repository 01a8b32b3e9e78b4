"""Whole frames as material for the finder and for the `artefact` class."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from scipy.ndimage import percentile_filter

from agent.vision.crop import cut_square, resize
from agent.vision.finder import UM_PER_PX, Finder
from training.sources import SOURCE_PX, SOURCE_UM, WHITE

FIELD_UM_PER_PX = 0.18
BACKGROUND_UM = 30
COARSE_UM = 2.2
DIMMEST_LIGHT = 0.85  # as a share of the brightest
DARKEST = 12  # pure black means beyond the frame
RANDOM_ARTEFACTS = 3
FAINT_SCORE = 0.04
STRAY_SCORE = 0.45
MOST_FALSE_HITS = 3


@dataclass(frozen=True)
class Field:
    """A white-balanced frame. Each nucleated cell in it has a box."""

    pixels: np.ndarray
    um_per_px: float
    boxes: np.ndarray  # rows of x0, y0, x1, y1
    site: str
    # Rows of x, y and score where the finder comes nearest to seeing a cell that is not there.
    false_hits: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))

    def without_cells(self) -> np.ndarray:
        pixels = self.pixels.copy()
        for x0, y0, x1, y1 in self.boxes:
            pixels[y0:y1, x0:x1] = WHITE
        return pixels

    @property
    def has_strays(self) -> bool:
        """A few unlabelled frames do hold a white cell, which must not be taught as nothing."""
        return not len(self.boxes) and bool((self.false_hits[:, 2] > STRAY_SCORE).any())

    def with_false_hits(self, finder: Finder) -> "Field":
        zoom = self.um_per_px / UM_PER_PX
        picture = resize(self.pixels, *(round(side * zoom) for side in self.pixels.shape[1::-1]))
        hits = finder(picture).cells(FAINT_SCORE)[:, [0, 1, 3]] / (zoom, zoom, 1)
        hits = hits[[not self._in_a_box(x, y) for x, y, _ in hits]]
        return replace(self, false_hits=hits[np.argsort(-hits[:, 2])[:MOST_FALSE_HITS]])

    def around(self, centre: np.ndarray, side_um: float) -> "Field":
        half = side_um / self.um_per_px / 2
        left, top = (centre - half).astype(int).clip(0)
        right, bottom = (centre + half).astype(int)
        pixels, boxes = self.pixels[top:bottom, left:right], self.boxes - (left, top, left, top)
        return Field(pixels, self.um_per_px, boxes, self.site)

    def _in_a_box(self, x: float, y: float) -> bool:
        return any(x0 <= x <= x1 and y0 <= y <= y1 for x0, y0, x1, y1 in self.boxes)

    def artefacts(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Source crops with no white cell: at the false hits and at random."""
        side = SOURCE_UM / self.um_per_px
        extent = np.array(self.pixels.shape[1::-1])
        margin = np.minimum(0.45 * side, extent / 2)
        places = [
            *self.false_hits[:, :2],
            *rng.uniform(margin, extent - margin, (RANDOM_ARTEFACTS, 2)),
        ]
        pixels = self.without_cells()
        return [
            cut_square(pixels, x, y, side, SOURCE_PX) for x, y in places if not self._in_a_box(x, y)
        ]

    def leukocytes(self) -> list[np.ndarray]:
        """Source crops of the boxed cells, so that this microscope does not mean `artefact`."""
        side = SOURCE_UM / self.um_per_px
        centres = self.boxes.reshape(-1, 2, 2).mean(1)
        return [cut_square(self.pixels, x, y, side, SOURCE_PX) for x, y in centres]


def make_field(pixels: np.ndarray, um_per_px: float, boxes: np.ndarray, site: str) -> Field:
    """Shrunk to what training needs, and with its illumination made even."""
    scale = max(um_per_px, FIELD_UM_PER_PX)
    zoom = um_per_px / scale
    width, height = (round(side * zoom) for side in pixels.shape[1::-1])
    pixels = resize(pixels, width, height)
    step = max(1, round(COARSE_UM / scale))
    coarse = cv2.blur(pixels, (step // 2 + 1,) * 2)[::step, ::step]
    window = round(BACKGROUND_UM / COARSE_UM)
    # A percentile, not the maximum: some microscopes project a bright pointer.
    background = percentile_filter(coarse, 90, size=(window, window, 1))
    # An eyepiece's black surround, or a sheet of red cells, is not a dimly lit part of the slide.
    floor = DIMMEST_LIGHT * np.percentile(coarse, 98, axis=(0, 1))
    background = np.maximum(background, floor.astype(np.uint8))
    background = cv2.resize(cv2.blur(background, (window // 2, window // 2)), (width, height))
    even = np.maximum(cv2.divide(pixels, background, scale=WHITE), DARKEST)
    return Field(even, scale, (boxes * zoom).round().astype(int).clip(0).reshape(-1, 4), site)
