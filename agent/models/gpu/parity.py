"""Holding engines against the FP32 graphs that they were built from."""

import cv2
import numpy as np

from agent.models.cpu import open_session
from agent.models.gpu.engines import INPUT, EngineSet, Shape
from agent.models.gpu.libraries import GpuError
from agent.models.gpu.runner import Runner

# The length of an image's error, over the length of its reference output.
TOLERANCE = 0.05
DISTINCT_PROBES = 3


def draw_probes(shape: Shape) -> np.ndarray:
    """Red cells round a white one, so that activations have their working size."""
    count, height, width, _ = shape
    random = np.random.default_rng(0)
    probes = np.full(shape, 240, np.uint8)
    for index in range(count):
        for x, y in random.integers(0, (width, height), (1 + height * width // 2500, 2)).tolist():
            cv2.circle(probes[index], (x, y), 18, (220, 165, 170), -1)
        centre = np.array([width // 2, height // 2])
        cv2.circle(probes[index], centre.tolist(), 32, (205, 175 + 10 * index, 215), -1)
        for lobe in centre + random.integers(-14, 15, (1 + index, 2)):
            cv2.circle(probes[index], lobe.tolist(), 22 - 5 * index, (95, 45, 145), -1)
        textured = probes[index] + random.normal(0, 10, (height, width, 1)).astype(np.float32)
        probes[index] = cv2.GaussianBlur(textured, (0, 0), 1).clip(0, 255)
    return probes


class ParityCheck:
    """FP32 outputs of one network, at each corner of its engine's profile."""

    def __init__(self, engines: EngineSet, network: str) -> None:
        self._network = network
        session = open_session(engines.bundle.graph(network))
        profile = engines.profile(network)
        self._cases = []
        drawn = {}
        for count, height, width, _ in (profile.largest, profile.usual, profile.smallest):
            if (height, width) not in drawn:
                probes = draw_probes((min(count, DISTINCT_PROBES), height, width, 3))
                drawn[height, width] = probes, session.run(None, {INPUT: probes})[0]
            self._cases.append((count, *drawn[height, width]))

    def check(self, runner: Runner) -> float:
        """The worst relative error, or GpuError if the engine must not be used."""
        worst = 0.0
        for count, probes, references in self._cases:
            order = np.arange(count) % len(probes)
            expected = references[order]
            (found,) = runner.run([self._network], probes[order])
            if found.shape != expected.shape:
                raise self._failure(f"gave the shape {found.shape}, not {expected.shape}")
            if not np.isfinite(found).all():
                raise self._failure("gave a non-finite value")
            errors = _lengths(found - expected) / np.maximum(_lengths(expected), 1e-6)
            worst = max(worst, float(errors.max()))
            if not errors.max() <= TOLERANCE:
                raise self._failure(
                    f"differs from FP32 by {errors.max():.1%} ({TOLERANCE:.0%} is allowed)"
                )
        return worst

    def _failure(self, fault: str) -> GpuError:
        return GpuError(f"the engine of {self._network} failed its parity check: it {fault}")


def _lengths(outputs: np.ndarray) -> np.ndarray:
    return np.linalg.norm(outputs.reshape(len(outputs), -1), axis=1)
