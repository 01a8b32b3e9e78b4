"""Drawings of blood cells. They resemble stained cells enough to exercise the pipeline, no more."""

from dataclasses import dataclass

import cv2
import numpy as np

UM_PER_PX = 0.125

Density = tuple[float, float, float]  # optical density for red, green and blue light


@dataclass(frozen=True)
class Morphology:
    diameter_um: float
    cytoplasm: Density
    nucleus: Density
    lobes: tuple[int, int]  # fewest and most
    lobe_radius: float  # as a share of the cell's radius, like `lobe_offset`
    lobe_offset: float
    lobe_turn: float = 0  # radians from one lobe to the next
    clumping: float = 0.2  # of the chromatin
    granules: Density = (0, 0, 0)
    granule_um: float = 0.12
    granules_cover_nucleus: bool = False
    nucleoli: int = 0
    unevenness: float = 0.03


DENSE, OPEN = (1.2, 1.6, 0.62), (0.8, 1.2, 0.42)
MORPHOLOGIES = {
    "neutrophil": Morphology(
        12.5, (0.17, 0.3, 0.14), DENSE, (3, 4), 0.27, 0.47, 1.3, granules=(0.18, 0.3, 0.13)
    ),
    "lymphocyte": Morphology(8.6, (0.5, 0.48, 0.12), (1.35, 1.8, 0.72), (1, 1), 0.8, 0.1),
    "reactive_lymphocyte": Morphology(
        14.5, (0.45, 0.42, 0.06), (1.0, 1.45, 0.55), (1, 1), 0.55, 0.25, unevenness=0.11
    ),
    "monocyte": Morphology(
        16, (0.4, 0.45, 0.17), OPEN, (3, 3), 0.38, 0.36, 1.15, 0.15, (0.1, 0.18, 0.08),
        unevenness=0.06,
    ),
    "eosinophil": Morphology(
        13, (0.2, 0.6, 0.42), DENSE, (2, 2), 0.34, 0.48, 1.9, 0.2, (0.12, 0.55, 0.55), 0.22
    ),
    "basophil": Morphology(
        11.5, (0.35, 0.6, 0.25), OPEN, (2, 3), 0.42, 0.35, 1.6, 0.2, (1.1, 1.3, 0.7), 0.25, True
    ),
    "immature_granulocyte": Morphology(
        15, (0.33, 0.52, 0.22), (0.95, 1.4, 0.55), (2, 2), 0.48, 0.4, 0.8, 0.17, (0.35, 0.6, 0.28)
    ),
    "blast": Morphology(
        14.5, (0.8, 0.8, 0.18), OPEN, (1, 1), 0.82, 0.09, clumping=0.07, nucleoli=3
    ),
    "erythroblast": Morphology(
        9, (0.38, 0.55, 0.36), (1.9, 2.2, 1.15), (1, 1), 0.62, 0.14, clumping=0.1
    ),
    "platelet": Morphology(2.6, (0.3, 0.42, 0.14), (0.55, 0.95, 0.4), (1, 1), 0.6, 0.1),
}  # fmt: skip


def _grain(rng: np.random.Generator, side: int, size_um: float) -> np.ndarray:
    noise = cv2.GaussianBlur(
        rng.standard_normal((side, side), np.float32), (0, 0), size_um / UM_PER_PX
    )
    return noise / noise.std()


def _plane(radius_px: float) -> np.ndarray:
    """Complex coordinates over a sprite, in units of the cell's radius."""
    axis = np.arange(-round(1.3 * radius_px), round(1.3 * radius_px) + 1) / radius_px
    return (axis + 1j * axis[:, None]).astype(np.complex64)


def _radial_position(rng: np.random.Generator, plane: np.ndarray, unevenness: float) -> np.ndarray:
    """Distance from the origin, which is 1 on a wavy outline."""
    angle = np.angle(plane)
    waves = sum(rng.normal() * np.cos(n * angle + rng.uniform(0, 7)) / (n - 1) for n in range(2, 6))
    return np.abs(plane) / np.clip(1 + unevenness * waves, 0.7, 1.25)


def _soft(inside: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(inside.astype(np.float32), (0, 0), 0.8)[..., None]


def draw_red_cell(rng: np.random.Generator) -> np.ndarray:
    """A sprite of optical densities."""
    radial = _radial_position(rng, _plane(rng.normal(3.6, 0.18) / UM_PER_PX), 0.035)
    pallor = 1 - rng.uniform(0.4, 0.75) * np.exp(-((radial / rng.uniform(0.35, 0.5)) ** 3))
    colour = np.array([0.24, 0.45, 0.3]) * rng.uniform(0.9, 1.1)
    return (_soft(radial < 1) * pallor[..., None] * colour).astype(np.float32)


def draw_cell(rng: np.random.Generator, label: str) -> np.ndarray:
    """A sprite of optical densities."""
    shape = MORPHOLOGIES[label]
    plane = _plane(shape.diameter_um * rng.normal(0.5, 0.02) / UM_PER_PX)
    side, radial = len(plane), _radial_position(rng, plane, shape.unevenness)

    turns = rng.uniform(0, 7) + shape.lobe_turn * np.arange(
        rng.integers(*shape.lobes, endpoint=True)
    )
    lobes = shape.lobe_offset * np.exp(1j * turns)
    inside = np.zeros(plane.shape, bool)
    for lobe, following in zip(lobes, [*lobes[1:], lobes[-1]], strict=True):
        inside |= _radial_position(rng, plane - lobe, 0.07) < shape.lobe_radius * rng.uniform(
            0.92, 1.08
        )
        for strand in np.linspace(lobe, following, 8):
            inside |= np.abs(plane - strand) < 0.3 * shape.lobe_radius
    chromatin = 1 + shape.clumping * (0.7 * _grain(rng, side, 0.3) + 0.5 * _grain(rng, side, 0.1))
    for _ in range(shape.nucleoli):
        spot = plane - lobes[0] - complex(*rng.uniform(-0.4, 0.4, 2))
        chromatin *= 1 - 0.3 * np.exp(-((np.abs(spot) / 0.13) ** 4))

    nucleus = _soft(inside & (radial < 0.96))
    rim = 0.8 + 0.35 * radial**4 + 0.07 * _grain(rng, side, 0.3)
    granules = np.clip(_grain(rng, side, shape.granule_um), 0, 1.5)[..., None] * shape.granules
    density = rim[..., None] * shape.cytoplasm * (1 - nucleus)
    density += chromatin[..., None] * shape.nucleus * nucleus
    density += granules * (1 - nucleus * (not shape.granules_cover_nucleus))
    return (density * _soft(radial < 1)).astype(np.float32)
