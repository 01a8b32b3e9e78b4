"""The calibration in force, and whether it still applies."""

import math
from dataclasses import replace
from itertools import compress

from agent.config import Config
from agent.inference.calibration_store import Calibration
from agent.inference.drift import DriftWatch, appearance, off_scale, same_scale
from agent.models.bundle import Bundle
from agent.models.classifier import UNCALIBRATED, Classifier
from agent.models.prediction import CellPrediction
from agent.vision.detector import FrameDetections

OFF_SCALE_FRAMES = 3  # in a row, before the status blames the objective


class CalibrationState:
    """Before any calibration, or where the stored one cannot be used."""

    calibration: Calibration | None = None
    um_per_px: float | None = None

    def __init__(self, classifier: Classifier, problem: str | None = UNCALIBRATED) -> None:
        self.classifier = classifier
        self._mismatch = problem

    @property
    def problem(self) -> str | None:
        """Why results do not claim `calibrated`."""
        return self._mismatch

    def mismatch_reasons(self, detected: FrameDetections) -> tuple[str, ...]:
        """Review reasons, beside `uncalibrated`, for the cells of this frame."""
        return ()

    def observe(self, detected: FrameDetections, predictions: list[CellPrediction]) -> None:
        pass


class Calibrated(CalibrationState):
    calibration: Calibration
    um_per_px: float

    def __init__(self, shipped: Classifier, calibration: Calibration) -> None:
        summary = calibration.summary
        model = shipped.model.with_arrays(calibration.arrays)
        fitted = replace(shipped, classes=summary.classes, model=model, calibration_id=summary.id)
        super().__init__(fitted, None)
        self.calibration = calibration
        self.um_per_px = summary.um_per_px
        self._drift = DriftWatch(summary.drift_limits)
        self._off_scale: list[float] = []
        self._labelled = set(compress(summary.classes, model.policy.labelled))

    @property
    def problem(self) -> str | None:
        if len(self._off_scale) == OFF_SCALE_FRAMES:
            return (
                f"magnification: recent frames are at {self._off_scale[-1]:.3g} µm a pixel, "
                f"but the calibration is for {self.um_per_px:.3g}"
            )
        return self._drift.problem

    def mismatch_reasons(self, detected: FrameDetections) -> tuple[str, ...]:
        if self._is_off_scale(detected):
            return ("magnification",)
        return ("drift",) if self._drift.problem else ()

    def observe(self, detected: FrameDetections, predictions: list[CellPrediction]) -> None:
        if self._is_off_scale(detected):
            scale = detected.measured_um_per_px or detected.um_per_px
            self._off_scale = [*self._off_scale, scale][-OFF_SCALE_FRAMES:]
            return
        self._off_scale = []
        for detection, prediction in zip(detected.detections, predictions, strict=True):
            known = prediction.label in self._labelled
            colours = appearance(detection.crop, detected.measured_um_per_px)
            self._drift.add(prediction.label, colours, prediction.novelty if known else math.nan)

    def _is_off_scale(self, detected: FrameDetections) -> bool:
        return off_scale(detected.um_per_px, detected.detections[0].faults, self.um_per_px)


def mismatch(
    calibration: Calibration, config: Config, bundle: Bundle, precision: str
) -> str | None:
    """Why the calibration is not for this set-up, if it is not."""
    summary = calibration.summary
    bundle_id = summary.bundle if bundle.honours(summary.bundle) else bundle.id
    scale = config.um_per_px
    if scale is None or same_scale(scale, summary.um_per_px):
        scale = summary.um_per_px
    differences = [
        f"{what} {then}, not {now}"
        for what, then, now in (
            ("the bundle", summary.bundle, bundle_id),
            ("the precision", summary.precision, precision),
            ("the class level", summary.class_level, config.class_level),
            ("a scale in µm a pixel of", f"{summary.um_per_px:.3g}", f"{scale:.3g}"),
        )
        if then != now
    ]
    if not differences:
        return None
    return f"mismatch: calibration {summary.id} is for {'; '.join(differences)}"
