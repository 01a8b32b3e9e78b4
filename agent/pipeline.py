"""The one path from a frame to cell results. Every command goes through it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import compress, repeat

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from agent.config import Config
from agent.errors import UnreadableImage, UserError
from agent.models.backend import Backend
from agent.models.bundle import Bundle
from agent.models.classifier import UNCALIBRATED, Classifier
from agent.models.gradcam import Attention, GradCam
from agent.models.heads import Embedder
from agent.models.maturity import MATURITY
from agent.models.selection import open_backend
from agent.models.verdict import Verdict
from agent.site.standing import Calibrated, Standing, mismatch
from agent.site.store import CalibrationStore
from agent.vision.frame import Frame
from agent.vision.survey import Sighting, Survey, Surveyor

BATCH_CELLS = 8  # for `judge`; more gain little, and make a new capture wait
_RETRY = "/"  # equals no calibration's id


@dataclass(frozen=True)
class Cell:
    sighting: Sighting
    verdict: Verdict  # its review reasons include the sighting's faults
    attention: Attention


@dataclass(frozen=True)
class FrameResult:
    survey: Survey
    cells: tuple[Cell, ...] = ()
    features: dict[str, np.ndarray] = field(default_factory=dict, repr=False)  # a row a cell


class Pipeline:
    """Any number of threads may call `analyse` at once; one a core is fastest."""

    def __init__(self, config: Config, bundle: Bundle, backend: Backend) -> None:
        self.config = config
        self.bundle = bundle
        self.backend = backend
        self.calibrations = CalibrationStore(config.state)
        self.shipped = Classifier.shipped(bundle, config.class_level)
        self.standing = Standing(self.shipped)
        self.survey = Surveyor(bundle, backend)
        self.embed = Embedder(bundle, backend)
        self._grad_cam = GradCam(self.shipped)
        self._loaded: str | None = None
        self.refresh()

    @property
    def classifier(self) -> Classifier:
        return self.standing.classifier

    def analyse(
        self,
        frame: Frame,
        *,
        centres: list[tuple[float, float]] | None = None,
        usual_um_per_px: float | None = None,
    ) -> FrameResult:
        """Classify the cells at `centres`, or else all that the finder sees.

        `usual_um_per_px` is the scale of the case's earlier frames; a calibration's scale takes its
        place. It is kept unless this frame is plainly at another magnification.
        """
        return self.judge([self.look(frame, centres, usual_um_per_px)])[0]

    def look(
        self,
        frame: Frame,
        centres: list[tuple[float, float]] | None = None,
        usual_um_per_px: float | None = None,
    ) -> Survey:
        """The first half of `analyse`: the frame's crops."""
        return self.survey(
            frame,
            um_per_px=self.config.um_per_px,
            usual_um_per_px=self.standing.um_per_px or usual_um_per_px,
            centres=centres,
        )

    def judge(self, surveys: Sequence[Survey]) -> list[FrameResult]:
        """The second half. Several frames cost less together, and their results are the same."""
        standing = self.standing  # read once: another thread may be taking up a new calibration
        crops = [sighting.crop for survey in surveys for sighting in survey.sightings]
        if not crops:
            return list(map(FrameResult, surveys))
        embedding = self.embed.trace(np.stack(crops))
        verdicts = standing.classifier(embedding.features)
        if bags := self.embed.bags:
            immature = bags(embedding.features[MATURITY]).tolist()
            verdicts = [
                replace(verdict, immature_probability=probability)
                for verdict, probability in zip(verdicts, immature, strict=True)
            ]
        grad_cam = self._grad_cam
        if grad_cam.classifier is not standing.classifier:
            grad_cam = self._grad_cam = GradCam(standing.classifier)
        attention = grad_cam(embedding, [verdict.label for verdict in verdicts])
        results, end = [], 0
        for survey in surveys:
            own = slice(end, end := end + len(survey.sightings))
            distrust = repeat(standing.distrust(survey) if survey.sightings else ())
            cells = tuple(map(_cell, survey.sightings, verdicts[own], attention[own], distrust))
            features = {name: rows[own] for name, rows in embedding.features.items() if cells}
            results.append(_without_phantoms(FrameResult(survey, cells, features)))
        return results

    def judge_each(self, surveys: Sequence[Survey]) -> Sequence[FrameResult | UnreadableImage]:
        """As `judge`, but a frame on which a network fails takes no other with it."""
        try:
            return self.judge(surveys)
        except UnreadableImage as error:
            return [self.judge_each([one])[0] for one in surveys] if surveys[1:] else [error]

    def uncalibrated(self) -> "Pipeline":
        """The same networks as they ship, for fitting a new calibration."""
        other = copy(self)
        other.standing = Standing(self.shipped)
        return other

    def refresh(self) -> None:
        """Take up a new calibration, if there is one. The daemon calls this between captures."""
        try:
            current = self.calibrations.current_id()
            if current != self._loaded:
                self.standing, self._loaded = self._standing_for(current), current
        except UserError as error:
            self.standing, self._loaded = Standing(self.shipped, f"unreadable: {error}"), _RETRY

    def observe(self, result: FrameResult) -> None:
        """Watch for drift. The daemon calls this once for each capture that it stores."""
        standing, verdicts = self.standing, [cell.verdict for cell in result.cells]
        if verdicts and verdicts[0].calibration_id == standing.classifier.calibration_id:
            standing.observe(result.survey, verdicts)

    def calibration_status(self) -> dict[str, str | bool | None]:
        standing = self.standing
        return {
            "calibrated": standing.problem is None,
            "calibration_id": standing.classifier.calibration_id,
            "calibration_problem": standing.problem,
        }

    @property
    def calibrated_classes(self) -> frozenset[str]:
        """The classes whose coverage the calibration in force supports."""
        standing = self.standing
        if standing.calibration is None or standing.problem:
            return frozenset()
        return frozenset(standing.calibration.summary.covered)

    def _standing_for(self, name: str | None) -> Standing:
        if name is None:
            return Standing(self.shipped)
        calibration = self.calibrations.load(name)
        problem = mismatch(calibration, self.config, self.bundle, self.backend.precision)
        return Standing(self.shipped, problem) if problem else Calibrated(self.shipped, calibration)


def _cell(
    sighting: Sighting, verdict: Verdict, attention: Attention, distrust: tuple[str, ...]
) -> Cell:
    """`distrust` holds any reasons why the calibration does not apply to the cell."""
    if distrust:
        reasons = dict.fromkeys((UNCALIBRATED, *distrust, *verdict.review_reasons))
        verdict = replace(verdict, review_reasons=tuple(reasons), calibrated=False)
    if sighting.faults:
        reasons = dict.fromkeys(verdict.review_reasons + sighting.faults)
        verdict = replace(verdict, review_reasons=tuple(reasons))
    return Cell(sighting, verdict, attention)


def _without_phantoms(result: FrameResult) -> FrameResult:
    """Where the finder is in doubt and the classifier sees no cell either, there is none."""
    real = ["faint" not in c.sighting.faults or c.verdict.label != "artefact" for c in result.cells]
    if all(real):
        return result
    cells = tuple(compress(result.cells, real))
    survey = replace(result.survey, sightings=tuple(cell.sighting for cell in cells))
    return FrameResult(survey, cells, {name: rows[real] for name, rows in result.features.items()})


@contextmanager
def open_pipeline(config: Config) -> Iterator[Pipeline]:
    bundle = Bundle.open(config.bundle)
    # Frames run in parallel; libraries that also spread over the cores only get in the way.
    cv2.setNumThreads(0)
    with (
        threadpool_limits(1),
        closing(open_backend(bundle, config.inference, config.state)) as backend,
    ):
        yield Pipeline(config, bundle, backend)
