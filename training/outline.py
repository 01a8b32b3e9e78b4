"""A rough outline of the cell in the middle of a well-stained crop.

Only augmentation uses it: to stain a cell apart from its surroundings, and to paste it elsewhere.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d, median_filter

RAYS = 48
LARGEST_RADIUS_UM = 11.5
NUCLEUS_AREA_UM2 = 9  # anything smaller is taken for a platelet


@dataclass(frozen=True)
class Outline:
    mask: np.ndarray  # uint8, 255 inside it and, roughly, inside any other white cell
    alone: bool  # compact, and no other nucleus is in the crop


def background_colour(pixels: np.ndarray) -> np.ndarray:
    patches = cv2.blur(pixels, (5, 5))[::4, ::4].reshape(-1, 3)
    brightness = patches.sum(1)
    return np.maximum(patches[brightness >= np.percentile(brightness, 95)].mean(0), 1)


def beyond_frame(pixels: np.ndarray) -> np.ndarray:
    return cv2.inRange(pixels, np.zeros(3), np.full(3, 7.0)) > 0


def outline_cell(crop: np.ndarray, um_per_px: float) -> Outline:
    density = -np.log((crop + np.float32(4)) / (background_colour(crop).astype(np.float32) + 4))
    density[beyond_frame(crop)] = 0
    red, green, blue = cv2.split(cv2.GaussianBlur(density, (0, 0), 0.3 / um_per_px))
    violet = red - blue
    middle = np.s_[len(crop) // 3 : -len(crop) // 3]
    nucleus = (green > 0.6 * green[middle, middle].max()) & (
        violet > 0.35 * violet[middle, middle].max()
    )
    # Eosinophil granules have the colour of red cells, but red cells are smooth.
    detail = density[..., 1] - cv2.GaussianBlur(density[..., 1], (0, 0), 0.2 / um_per_px)
    rough = (np.abs(detail * 2550) >= 39).astype(np.float32)
    grainy = cv2.blur(rough, (11, 11), borderType=cv2.BORDER_REPLICATE) > 0.5
    red_cells = (green > 0.15) & ~nucleus
    red_cells[middle, middle] = False
    red_cell_violet = np.percentile(violet[red_cells], 30) if red_cells.any() else 0
    cytoplasm = (violet > max(red_cell_violet, -0.05) + 0.07) & (green > 0.1)
    evidence = np.where(nucleus | cytoplasm | grainy, 1, np.where(green > 0.1, -0.6, -3))

    centre = np.full(2, len(crop) / 2)
    for _ in range(2):
        corners = trace(evidence.astype(np.float32), centre, round(LARGEST_RADIUS_UM / um_per_px))
        centre = (corners.min(0) + corners.max(0)) / 2
    mask = np.zeros(crop.shape[:2], np.uint8)
    cv2.fillPoly(mask, [corners.round().astype(np.int32)], (255,))

    radii = np.linalg.norm(corners - centre, axis=1)
    other_nuclei = (nucleus & (mask == 0)).sum() * um_per_px**2 > NUCLEUS_AREA_UM2
    if other_nuclei:
        others = cv2.blur((nucleus | cytoplasm).astype(np.float32), (9, 9)) > 0.5
        mask[others] = 255
    return Outline(mask, alone=bool(radii.max() < 1.55 * radii.min() and not other_nuclei))


def trace(evidence: np.ndarray, centre: np.ndarray, radius: int) -> np.ndarray:
    """Along each ray, stop where the evidence gathered so far is greatest."""
    flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
    rays = cv2.warpPolar(evidence, (radius, RAYS), tuple(centre), radius, flags)
    radii = (rays * np.arange(radius)).cumsum(1).argmax(1).astype(float)
    radii = np.minimum(median_filter(radii, 7, mode="wrap"), 1.4 * np.median(radii))
    radii = gaussian_filter1d(radii, 1, mode="wrap")
    angles = np.linspace(0, 2 * np.pi, RAYS, endpoint=False)
    return centre + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
