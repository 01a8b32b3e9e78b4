"""Everything that is learnt of a frame before classification."""

from dataclasses import dataclass, field

import numpy as np

from agent.models.backend import Backend
from agent.models.bundle import Bundle
from agent.vision.crop import cut_square
from agent.vision.finder import Finder
from agent.vision.frame import Frame
from agent.vision.quality import Fault, crop_faults, overlaps, why_no_smear
from agent.vision.scale import find_scale, first_guess

TYPICAL_CELL_UM = 12
GUESS_MARGIN = 1.5
SURE_SCORE = 0.45


@dataclass(frozen=True)
class Detection:
    """One cell, in pixels of the upright, full-size frame."""

    x: float
    y: float
    diameter: float
    crop: np.ndarray = field(repr=False)
    faults: tuple[Fault, ...] = ()


@dataclass(frozen=True)
class FrameDetections:
    um_per_px: float  # the scale at which the crops were cut
    measured_um_per_px: float | None  # from this frame's red cells; None where they say too little
    overview: np.ndarray = field(repr=False)  # the whole frame, RGB, at about 0.6 µm a pixel
    detections: tuple[Detection, ...] = ()
    problem: str | None = None  # why this is no blood smear


class CellDetector:
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self._finder = Finder(bundle, backend)
        self._crop_um, self._input_px = bundle.manifest.crop_um, bundle.manifest.input_px
        self._crop_um_per_px = self._crop_um / self._input_px

    def __call__(
        self,
        frame: Frame,
        *,
        um_per_px: float | None = None,
        usual_um_per_px: float | None = None,
        centres: list[tuple[float, float]] | None = None,
    ) -> FrameDetections:
        """`um_per_px` is always obeyed; `usual_um_per_px` unless the frame contradicts it."""
        expected = um_per_px or usual_um_per_px
        # Decoding first for the crops lets the finder's smaller picture come from the same pixels.
        frame.pixels((expected or GUESS_MARGIN * first_guess(frame)) / self._crop_um_per_px)
        scaled = find_scale(frame, self._finder, expected)
        changed = expected is not None and scaled.assumed != expected
        scale = um_per_px or (expected if expected and not changed else scaled.measured)
        if not scaled.is_smear:
            return FrameDetections(
                scale, None, scaled.overview, problem=why_no_smear(scaled.overview)
            )

        found = scaled.output.cells() / (*scaled.zoom, scaled.zoom.mean(), 1)
        found[:, :2] = found[:, :2].clip(0, (frame.width - 1, frame.height - 1))
        places = found[:, [0, 1, 3]].tolist() if centres is None else [(*c, 1) for c in centres]
        detections = []
        for x, y, score in places:
            doubts: dict[Fault, bool] = {"faint": score < SURE_SCORE, "magnification": changed}
            detections.append(self._sight(frame, x, y, scale, found, doubts))
        return FrameDetections(
            scale, scaled.measured if scaled.trusted else None, scaled.overview, tuple(detections)
        )

    def _sight(
        self,
        frame: Frame,
        x: float,
        y: float,
        scale: float,
        found: np.ndarray,
        doubts: dict[Fault, bool],
    ) -> Detection:
        distances = np.hypot(found[:, 0] - x, found[:, 1] - y)
        diameter = TYPICAL_CELL_UM / scale
        if (distances < found[:, 2] / 2).any():
            diameter = float(found[distances.argmin(), 2])
            found = np.delete(found, distances.argmin(), axis=0)

        crop = cut_cell(frame, x, y, self._crop_um / scale, self._input_px)
        faults = crop_faults(crop, diameter * scale / self._crop_um_per_px, self._crop_um_per_px)
        if overlaps(x, y, diameter, found[found[:, 3] >= SURE_SCORE]):
            faults.append("overlap")
        faults += [doubt for doubt, present in doubts.items() if present]
        return Detection(x, y, diameter, crop, tuple(faults))


def cut_cell(frame: Frame, x: float, y: float, side: float, size: int) -> np.ndarray:
    """`cut_square` in full-size pixels, from no more of a decode than it needs."""
    pixels = frame.pixels(size / side)
    zoom = pixels.shape[1] / frame.width
    return cut_square(pixels, x * zoom, y * zoom, side * zoom, size)
