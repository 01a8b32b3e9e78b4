"""The one path from a frame to cell results. Every command goes through it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import compress, repeat

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from agent.config import Config
from agent.errors import UnreadableImage, UserError
from agent.inference.calibration_state import Calibrated, CalibrationState, mismatch
from agent.inference.calibration_store import CalibrationStore
from agent.models.backend import Backend
from agent.models.bundle import Bundle
from agent.models.classifier import UNCALIBRATED, Classifier
from agent.models.gradcam import Attention, GradCam
from agent.models.heads import Embedder
from agent.models.outputs import NetworkOutputs
from agent.models.prediction import CellPrediction
from agent.models.selection import open_backend
from agent.vision.detector import CellDetector, Detection, Fallback, FrameDetections
from agent.vision.frame import Frame

_RETRY = "/"  # equals no calibration's id


@dataclass(frozen=True)
class Cell:
    detection: Detection
    prediction: CellPrediction  # its review reasons include the detection's faults
    attention: Attention


@dataclass(frozen=True)
class FrameResult:
    detected: FrameDetections
    cells: tuple[Cell, ...] = ()
    outputs: NetworkOutputs = field(default_factory=NetworkOutputs, repr=False)


class Pipeline:
    """Any number of threads may call `analyse` at once; one a core is fastest."""

    def __init__(self, config: Config, bundle: Bundle, backend: Backend) -> None:
        self.config = config
        self.bundle = bundle
        self.backend = backend
        self.calibrations = CalibrationStore(config.state)
        self.shipped = Classifier.shipped(bundle, config.class_level)
        self.calibration_state = CalibrationState(self.shipped)
        self.detector = CellDetector(bundle, backend)
        self.embed = Embedder(bundle, backend, self.shipped.post_processors)
        self._grad_cam = GradCam(self.shipped)
        self._loaded: str | None = None
        self.refresh()

    @classmethod
    def open(cls, config: Config) -> "Pipeline":
        bundle = Bundle.open(config.bundle)
        with ExitStack() as stack:
            backend = stack.enter_context(
                closing(open_backend(bundle, config.inference, config.state))
            )
            pipeline = cls(config, bundle, backend)
            stack.pop_all()
        return pipeline

    def close(self) -> None:
        self.backend.close()

    @property
    def classifier(self) -> Classifier:
        return self.calibration_state.classifier

    def analyse(
        self,
        frame: Frame,
        *,
        centres: list[tuple[float, float]] | None = None,
        usual_um_per_px: float | None = None,
    ) -> FrameResult:
        """Classify the cells at `centres`, or else all that the finder sees.

        `usual_um_per_px` stands in for a calibration's scale, where none is in force. It is kept
        unless this frame is plainly at another magnification.
        """
        return self.classify([self.detect(frame, centres, usual_um_per_px)])[0]

    def detect(
        self,
        frame: Frame,
        centres: list[tuple[float, float]] | None = None,
        usual_um_per_px: float | None = None,
        fallback: Fallback | None = None,
    ) -> FrameDetections:
        """The first half of `analyse`: the frame's crops."""
        return self.detector(
            frame,
            um_per_px=self.config.um_per_px,
            usual_um_per_px=self.calibration_state.um_per_px or usual_um_per_px,
            fallback=fallback,
            centres=centres,
        )

    def classify(self, detected_frames: Sequence[FrameDetections]) -> list[FrameResult]:
        """The second half. Several frames cost less together, and their results are the same."""
        # Read once: another thread may be taking up a new calibration.
        state = self.calibration_state
        crops = [
            detection.crop for detected in detected_frames for detection in detected.detections
        ]
        if not crops:
            return list(map(FrameResult, detected_frames))
        embedding = self.embed.trace(np.stack(crops))
        predictions = state.classifier(embedding.outputs)
        grad_cam = self._grad_cam
        if grad_cam.classifier is not state.classifier:
            grad_cam = self._grad_cam = GradCam(state.classifier)
        attention = grad_cam(embedding, [prediction.label for prediction in predictions])
        results, end = [], 0
        for detected in detected_frames:
            own = slice(end, end := end + len(detected.detections))
            mismatch_reasons = repeat(
                state.mismatch_reasons(detected) if detected.detections else ()
            )
            cells = tuple(
                map(_cell, detected.detections, predictions[own], attention[own], mismatch_reasons)
            )
            results.append(
                _without_false_detections(FrameResult(detected, cells, embedding.outputs[own]))
            )
        return results

    def classify_each(
        self, detected_frames: Sequence[FrameDetections]
    ) -> Sequence[FrameResult | UnreadableImage]:
        """As `classify`, but a frame on which a network fails takes no other with it."""
        try:
            return self.classify(detected_frames)
        except UnreadableImage as error:
            return (
                [self.classify_each([one])[0] for one in detected_frames]
                if detected_frames[1:]
                else [error]
            )

    def uncalibrated(self) -> "Pipeline":
        """The same networks as they ship, for fitting a new calibration."""
        other = copy(self)
        other.calibration_state = CalibrationState(self.shipped)
        return other

    def refresh(self) -> None:
        """Take up a new calibration, if there is one. The daemon calls this between captures."""
        try:
            current = self.calibrations.current_id()
            if current != self._loaded:
                self.calibration_state, self._loaded = self._state_for(current), current
        except UserError as error:
            self.calibration_state, self._loaded = (
                CalibrationState(self.shipped, f"unreadable: {error}"),
                _RETRY,
            )

    def observe(self, result: FrameResult) -> None:
        """Watch for drift. The daemon calls this once for each capture that it stores."""
        state, predictions = self.calibration_state, [cell.prediction for cell in result.cells]
        if predictions and predictions[0].calibration_id == state.classifier.calibration_id:
            state.observe(result.detected, predictions)

    def calibration_status(self) -> dict[str, str | bool | None]:
        state = self.calibration_state
        return {
            "calibrated": state.problem is None,
            "calibration_id": state.classifier.calibration_id,
            "calibration_problem": state.problem,
        }

    @property
    def calibrated_classes(self) -> frozenset[str]:
        """The classes whose coverage the calibration in force supports."""
        state = self.calibration_state
        if state.calibration is None or state.problem:
            return frozenset()
        return frozenset(state.calibration.summary.covered)

    def _state_for(self, name: str | None) -> CalibrationState:
        if name is None:
            return CalibrationState(self.shipped)
        calibration = self.calibrations.load(name)
        problem = mismatch(calibration, self.config, self.bundle, self.backend.precision)
        return (
            CalibrationState(self.shipped, problem)
            if problem
            else Calibrated(self.shipped, calibration)
        )


def _cell(
    detection: Detection,
    prediction: CellPrediction,
    attention: Attention,
    mismatch_reasons: tuple[str, ...],
) -> Cell:
    """`mismatch_reasons` holds any reasons why the calibration does not apply to the cell."""
    if mismatch_reasons:
        reasons = dict.fromkeys((UNCALIBRATED, *mismatch_reasons, *prediction.review_reasons))
        prediction = replace(prediction, review_reasons=tuple(reasons), calibrated=False)
    if detection.faults:
        reasons = dict.fromkeys(prediction.review_reasons + detection.faults)
        prediction = replace(prediction, review_reasons=tuple(reasons))
    return Cell(detection, prediction, attention)


def _without_false_detections(result: FrameResult) -> FrameResult:
    """Where the finder is in doubt and the classifier sees no cell either, there is none."""
    real = [
        "faint" not in c.detection.faults or c.prediction.label != "artefact" for c in result.cells
    ]
    # A frame that may be cut again at another scale keeps its cells, whatever they are called.
    if all(real) or result.detected.scale_is_provisional:
        return result
    cells = tuple(compress(result.cells, real))
    detected = replace(result.detected, detections=tuple(cell.detection for cell in cells))
    return FrameResult(detected, cells, result.outputs[real])


@contextmanager
def open_pipeline(config: Config) -> Iterator[Pipeline]:
    """For our own programs. They run a frame on each core, so libraries get one thread each."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        with threadpool_limits(1), closing(Pipeline.open(config)) as pipeline:
            yield pipeline
    finally:
        cv2.setNumThreads(threads)
