"""The one path from a frame to cell results. Every command goes through it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from agent.config import Config
from agent.models.backend import Backend
from agent.models.bundle import Bundle
from agent.models.classifier import Classifier
from agent.models.heads import Embedder
from agent.models.selection import open_backend
from agent.models.verdict import Verdict
from agent.vision.frame import Frame
from agent.vision.survey import Sighting, Survey, Surveyor


@dataclass(frozen=True)
class Cell:
    sighting: Sighting
    verdict: Verdict  # its review reasons include the sighting's faults


@dataclass(frozen=True)
class FrameResult:
    survey: Survey
    cells: tuple[Cell, ...] = ()
    features: dict[str, np.ndarray] = field(default_factory=dict, repr=False)  # a row a cell


class Pipeline:
    """Any number of threads may call `analyse` at once; one a core is fastest."""

    def __init__(self, config: Config, bundle: Bundle, backend: Backend) -> None:
        self.bundle = bundle
        self.backend = backend
        self.classifier = Classifier(bundle)
        self._um_per_px = config.um_per_px
        self._survey = Surveyor(bundle, backend)
        self._embed = Embedder(bundle, backend)

    def analyse(
        self,
        frame: Frame,
        *,
        centres: list[tuple[float, float]] | None = None,
        usual_um_per_px: float | None = None,
    ) -> FrameResult:
        """Classify the cells at `centres`, or else all that the finder sees.

        `usual_um_per_px` is the scale of the case's earlier frames. It is kept unless this
        frame is plainly at another magnification.
        """
        survey = self._survey(
            frame, um_per_px=self._um_per_px, usual_um_per_px=usual_um_per_px, centres=centres
        )
        if not survey.sightings:
            return FrameResult(survey)
        features = self._embed(np.stack([sighting.crop for sighting in survey.sightings]))
        cells = tuple(
            Cell(seen, replace(verdict, review_reasons=verdict.review_reasons + seen.faults))
            for seen, verdict in zip(survey.sightings, self.classifier(features), strict=True)
        )
        return FrameResult(survey, cells, features)

    def refresh(self) -> None:
        """Take up a new calibration, if there is one. The daemon calls this between captures."""

    def observe(self, result: FrameResult) -> None:
        """Watch for drift. The daemon calls this once for each capture that it stores."""

    def calibration_status(self) -> dict[str, str | bool | None]:
        return {"calibrated": False, "calibration_id": None, "calibration_problem": "uncalibrated"}

    @property
    def calibrated_classes(self) -> frozenset[str]:
        """The classes whose coverage the calibration in force supports."""
        return frozenset()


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
