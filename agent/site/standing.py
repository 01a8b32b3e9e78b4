"""The calibration in force, and whether it still applies."""

import math
from dataclasses import replace
from itertools import compress

from agent.config import Config
from agent.models.bundle import Bundle
from agent.models.classifier import UNCALIBRATED, Classifier
from agent.models.verdict import Verdict
from agent.site.drift import DriftWatch, appearance, off_scale, same_scale
from agent.site.store import Calibration
from agent.vision.survey import Survey

OFF_SCALE_FRAMES = 3  # in a row, before the status blames the objective


class Standing:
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

    def distrust(self, survey: Survey) -> tuple[str, ...]:
        """Review reasons, beside `uncalibrated`, for the cells of this frame."""
        return ()

    def observe(self, survey: Survey, verdicts: list[Verdict]) -> None:
        pass


class Calibrated(Standing):
    calibration: Calibration
    um_per_px: float

    def __init__(self, shipped: Classifier, calibration: Calibration) -> None:
        summary = calibration.summary
        fitted = replace(
            shipped, classes=summary.classes, model=calibration.model, calibration_id=summary.id
        )
        super().__init__(fitted, None)
        self.calibration = calibration
        self.um_per_px = summary.um_per_px
        self._drift = DriftWatch(summary.drift_limits)
        self._off_scale: list[float] = []
        self._labelled = set(compress(summary.classes, calibration.model.labelled))

    @property
    def problem(self) -> str | None:
        if len(self._off_scale) == OFF_SCALE_FRAMES:
            return (
                f"magnification: recent frames are at {self._off_scale[-1]:.3g} µm a pixel, "
                f"but the calibration is for {self.um_per_px:.3g}"
            )
        return self._drift.problem

    def distrust(self, survey: Survey) -> tuple[str, ...]:
        if self._is_off_scale(survey):
            return ("magnification",)
        return ("drift",) if self._drift.problem else ()

    def observe(self, survey: Survey, verdicts: list[Verdict]) -> None:
        if self._is_off_scale(survey):
            scale = survey.measured_um_per_px or survey.um_per_px
            self._off_scale = [*self._off_scale, scale][-OFF_SCALE_FRAMES:]
            return
        self._off_scale = []
        for sighting, verdict in zip(survey.sightings, verdicts, strict=True):
            known = verdict.label in self._labelled
            looks = appearance(sighting.crop, survey.measured_um_per_px)
            self._drift.add(verdict.label, looks, verdict.novelty if known else math.nan)

    def _is_off_scale(self, survey: Survey) -> bool:
        return off_scale(survey.um_per_px, survey.sightings[0].faults, self.um_per_px)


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
