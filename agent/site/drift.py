"""Noticing that incoming cells no longer look like those that the site calibrated on."""

from collections import deque
from collections.abc import Collection, Mapping

import numpy as np

# Each signal says little of a cell's class, so that an unusual patient is not taken for drift.
SIGNALS = {
    "nucleus_red": "the colour of nuclei",
    "nucleus_blue": "the colour of nuclei",
    "nucleus_density": "the depth of the stain",
    "surround_red": "the colour of red cells",
    "surround_blue": "the colour of red cells",
    "scale": "the size of red cells",
    "novelty": "what the networks see in the cells",
}
WINDOW = 30  # cells; drift is half of them beyond the same limit
TAIL = 0.01  # of calibration cells lie beyond each limit, before the margin
MARGIN = 0.1  # of the range between the limits
SCALE_TOLERANCE = 1.15
RED_CELL_TOLERANCE = 1.2  # wider, because anaemia changes their size

Limits = Mapping[str, tuple[float, float]]
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 257)


def same_scale(first: float, second: float) -> bool:
    return 1 / SCALE_TOLERANCE <= first / second <= SCALE_TOLERANCE


def off_scale(um_per_px: float, faults: Collection[str], calibrated: float) -> bool:
    """Whether a cell was cut at another scale, or its red cells say that it should have been."""
    return "magnification" in faults or not same_scale(um_per_px, calibrated)


def appearance(crop: np.ndarray, measured_um_per_px: float | None) -> np.ndarray:
    """All signals but the last."""
    step = max(1, len(crop) // 32)
    density = _DENSITY[crop[::step, ::step]]
    edge = len(density) // 6
    middle = density[edge : -edge or None, edge : -edge or None].reshape(-1, 3)
    nucleus = middle[np.argsort(middle[:, 1])[-max(1, len(middle) // 16) :]].mean(0)
    surround = density.sum((0, 1)) - middle.sum(0) + 1e-6
    nucleus_hue, surround_hue = nucleus / nucleus.sum(), surround / surround.sum()
    depth, scale = np.log(nucleus.sum()), measured_um_per_px or np.nan
    return np.array([*nucleus_hue[::2], depth, *surround_hue[::2], scale])


def fit_limits(appearances: np.ndarray, novelty: np.ndarray) -> dict[str, tuple[float, float]]:
    *colours, scales = appearances.T
    limits = {}
    for name, values in zip(SIGNALS, colours, strict=False):
        low, high = np.quantile(values, [TAIL, 1 - TAIL]).tolist()
        limits[name] = (low - MARGIN * (high - low), high + MARGIN * (high - low))
    if np.isfinite(scales).any():
        usual = float(np.nanmedian(scales))
        limits["scale"] = (usual / RED_CELL_TOLERANCE, usual * RED_CELL_TOLERANCE)
    if len(novelty):
        limits["novelty"] = (-1.0, float(np.quantile(novelty, 0.95)))
    return limits


class DriftWatch:
    def __init__(self, limits: Limits) -> None:
        self._low, self._high = np.array([limits.get(name, (np.nan,) * 2) for name in SIGNALS]).T
        self._recent: deque[np.ndarray] = deque(maxlen=WINDOW)
        self.problem: str | None = None

    def add(self, looks: np.ndarray, novelty: float) -> None:
        """One cell's `appearance` and novelty; the latter is NaN where it says nothing."""
        signals = np.append(looks, novelty)
        self._recent.append(np.array([signals < self._low, signals > self._high]))
        beyond = np.sum(self._recent, axis=0).max(0)
        # Ending takes more than starting, so that the claim does not flicker.
        moved = beyond >= (WINDOW // 4 if self.problem else WINDOW // 2)
        causes = dict.fromkeys(np.array(list(SIGNALS.values()))[moved].tolist())
        self.problem = (
            f"drift: recent cells differ from the calibration's in {' and '.join(causes)}; "
            "check the stain and the optics, or calibrate again"
            if causes
            else None
        )
