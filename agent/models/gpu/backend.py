"""The TensorRT back end: one thread owns the GPU, and the others queue for it."""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from agent.models.backend import Backend, BackendFault, NonFiniteOutput, require_finite
from agent.models.gpu.engines import EngineSet
from agent.models.gpu.libraries import GpuError
from agent.models.gpu.parity import ParityCheck
from agent.models.gpu.runner import Runner, open_runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    networks: tuple[str, ...]
    images: np.ndarray
    answer: Future[list[np.ndarray]] = field(default_factory=Future)


class TensorRTBackend(Backend):
    """Opens only if every engine is current, whole and agrees with FP32."""

    precision = "fp16"

    def __init__(self, engines: EngineSet) -> None:
        self.name = engines.tensorrt.name
        self.errors: dict[str, float] = {}  # of each engine's parity check
        self._engines = engines
        self._proofs: dict[str, ParityCheck] = {}
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._admission = threading.Lock()
        self._refusal: str | None = None
        ready: Future[None] = Future()
        self._owner = threading.Thread(target=self._own, args=(ready,), name="gpu", daemon=True)
        self._owner.start()
        try:
            ready.result()
        except BaseException:
            self.close()
            raise

    def run(self, networks: Sequence[str], images: np.ndarray) -> list[np.ndarray]:
        for network in networks:
            self._check_input(network, images)
        request = Request(tuple(networks), images)
        with self._admission:
            if self._refusal:
                raise BackendFault(self._refusal)
            self._requests.put(request)
        return request.answer.result()

    def close(self) -> None:
        self._requests.put(None)
        self._owner.join()

    def _check_input(self, network: str, images: np.ndarray) -> None:
        """A caller's mistake must not pass for a fault of the GPU."""
        limits = self._engines.bundle.manifest.networks[network]
        count, *sides, channels = images.shape
        fits = len(sides) == 2 and limits.min_px <= min(sides) <= max(sides) <= limits.max_px
        if not (count and fits and channels == 3 and images.dtype == np.uint8):
            raise ValueError(f"{network} cannot take {images.dtype} images shaped {images.shape}")

    def _own(self, ready: Future[None]) -> None:
        taken: list[Request] = []
        refusal = "the back end is closed"
        try:
            with open_runner(self._engines, self._read_plans()) as runner:
                for network in self._engines.networks:
                    self._proofs[network] = ParityCheck(self._engines, network)
                    self.errors[network] = self._proofs[network].check(runner)
                ready.set_result(None)
                while self._take(taken):
                    self._serve(runner, taken)
                    taken.clear()
        except Exception as error:
            refusal = f"the GPU failed: {error}"
            if not ready.done():
                ready.set_exception(error)
            elif not isinstance(error, GpuError):
                log.exception("the GPU's thread met a bug")
        with self._admission:
            self._refusal = refusal
        while not self._requests.empty():
            self._take(taken)
        for request in taken:
            if not request.answer.done():
                request.answer.set_exception(BackendFault(refusal))

    def _read_plans(self) -> dict[str, bytes]:
        plans = {}
        for network in self._engines.networks:
            if (plan := self._engines.engine(network).read()) is None:
                raise GpuError(f"the engine of {network} is missing, stale or damaged")
            plans[network] = plan
        return plans

    def _take(self, taken: list[Request]) -> bool:
        """Wait for one request, and add those already behind it. False means close."""
        while not taken or not self._requests.empty():
            if (request := self._requests.get()) is None:
                return False
            taken.append(request)
        return True

    def _serve(self, runner: Runner, requests: list[Request]) -> None:
        alike = defaultdict(list)
        for request in requests:
            alike[request.networks, request.images.shape[1:]].append(request)
        for (networks, _), group in alike.items():
            outputs = runner.run(networks, np.concatenate([request.images for request in group]))
            end = 0
            for request in group:
                start, end = end, end + len(request.images)
                share = [output[start:end] for output in outputs]
                try:
                    request.answer.set_result(require_finite(networks, share))
                except NonFiniteOutput as error:
                    # The image is to blame only if the engines still pass their parity check.
                    for network in networks:
                        self._proofs[network].check(runner)
                    request.answer.set_exception(error)
