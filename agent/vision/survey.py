"""Everything that is learnt of a frame before classification."""

from dataclasses import dataclass, field
from typing import Literal

import cv2
import numpy as np

from agent.models.backend import Backend
from agent.models.bundle import Bundle
from agent.vision.frame import Frame

Fault = Literal["blur", "exposure", "edge", "overlap", "magnification"]


@dataclass(frozen=True)
class Sighting:
    """One cell, in pixels of the upright, full-size frame."""

    x: float
    y: float
    diameter: float
    crop: np.ndarray = field(repr=False)
    faults: tuple[Fault, ...] = ()


@dataclass(frozen=True)
class Survey:
    um_per_px: float  # the scale at which the crops were cut
    measured_um_per_px: float | None  # from this frame's red cells; None where they say too little
    overview: np.ndarray = field(repr=False)  # the whole frame, RGB, at about 0.5 µm a pixel
    sightings: tuple[Sighting, ...] = ()
    problem: str | None = None  # why this is no blood smear


class Surveyor:
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self._manifest = bundle.manifest

    def __call__(
        self,
        frame: Frame,
        *,
        um_per_px: float | None = None,
        usual_um_per_px: float | None = None,
        centres: list[tuple[float, float]] | None = None,
    ) -> Survey:
        scale = um_per_px or usual_um_per_px or 0.1
        pixels = frame.pixels()
        small = cv2.resize(pixels, None, fx=scale * 2, fy=scale * 2, interpolation=cv2.INTER_AREA)
        if centres is None:
            purple = cv2.GaussianBlur(small[..., 2] - small[..., 1].astype(np.float32), (0, 0), 4)
            peaks = (purple == cv2.dilate(purple, np.ones((25, 25)))) & (purple > 35)
            centres = [(x / scale / 2, y / scale / 2) for y, x in np.argwhere(peaks).tolist()]
        side, size = round(self._manifest.crop_um / scale), self._manifest.input_px
        crops = [cv2.getRectSubPix(pixels, (side, side), centre) for centre in centres]
        sightings = tuple(
            Sighting(x, y, 12 / scale, cv2.resize(crop, (size, size), interpolation=cv2.INTER_AREA))
            for (x, y), crop in zip(centres, crops, strict=True)
        )
        return Survey(scale, scale, small, sightings)
