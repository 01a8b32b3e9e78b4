"""Engines, buffers and streams. One thread creates, uses and closes a runner."""

import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from agent.models.gpu.engines import INPUT, OUTPUT, EngineSet
from agent.models.gpu.libraries import Gpu, GpuError


class Buffer:
    """Pinned host memory and its twin on the GPU."""

    def __init__(self, cuda: Any, size: int, dtype: type) -> None:
        self._host = cuda.pagelocked_empty(size, dtype)
        self.device = cuda.mem_alloc(self._host.nbytes)

    def host(self, shape: Sequence[int]) -> np.ndarray:
        """A C-ordered view of the start: PyCUDA copies bytes and ignores strides."""
        return self._host[: math.prod(shape)].reshape(shape)

    def free(self) -> None:
        self.device.free()
        del self._host


class Runner:
    def __init__(self, engines: EngineSet, gpu: Gpu) -> None:
        self._cuda = gpu.cuda
        self._tensorrt = engines.tensorrt
        self._profiles = {network: engines.profile(network) for network in engines.networks}
        self._runtime: Any = None
        self._uploaded: Any = None
        self._engines: dict[str, Any] = {}
        self._contexts: dict[str, Any] = {}
        # An output buffer and a stream for each network, and under None those for the upload.
        self._buffers: dict[str | None, Buffer] = {}
        self._streams: dict[str | None, Any] = {}

    def load(self, plans: Mapping[str, bytes]) -> None:
        """Allocate everything that `run` will ever need."""
        cuda, require = self._cuda, self._tensorrt.require
        self._runtime = self._tensorrt.create("Runtime")
        self._uploaded = cuda.Event(cuda.event_flags.DISABLE_TIMING)
        self._streams[None] = cuda.Stream()
        size = max(math.prod(self._profiles[network].largest) for network in plans)
        self._buffers[None] = Buffer(cuda, size, np.uint8)
        for network, plan in plans.items():
            self._engines[network] = require(
                self._runtime.deserialize_cuda_engine(plan), f"load the engine of {network}"
            )
            self._check_tensors(network)
            self._contexts[network] = require(
                self._engines[network].create_execution_context(), f"start {network}"
            )
            shape = self._set_shape(network, self._profiles[network].largest)
            self._buffers[network] = Buffer(cuda, math.prod(shape), np.float32)
            self._streams[network] = cuda.Stream()
            for tensor, owner in ((INPUT, None), (OUTPUT, network)):
                address = int(self._buffers[owner].device)
                require(
                    self._contexts[network].set_tensor_address(tensor, address),
                    f"bind {tensor} of {network}",
                )

    def run(self, networks: Sequence[str], images: np.ndarray) -> list[np.ndarray]:
        limit = min(self._profiles[network].largest[0] for network in networks)
        parts = [
            self._run_batch(networks, images[start : start + limit])
            for start in range(0, len(images), limit)
        ]
        if len(parts) == 1:
            return parts[0]
        return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def _run_batch(self, networks: Sequence[str], images: np.ndarray) -> list[np.ndarray]:
        cuda, upload = self._cuda, self._buffers[None]
        staged = upload.host(images.shape)
        staged[...] = images
        cuda.memcpy_htod_async(upload.device, staged, self._streams[None])
        self._uploaded.record(self._streams[None])
        outputs = {}
        for network in dict.fromkeys(networks):
            stream, download = self._streams[network], self._buffers[network]
            outputs[network] = download.host(self._set_shape(network, images.shape))
            stream.wait_for_event(self._uploaded)
            self._tensorrt.require(
                self._contexts[network].execute_async_v3(stream.handle), f"run {network}"
            )
            cuda.memcpy_dtoh_async(outputs[network], download.device, stream)
        for network in outputs:
            self._streams[network].synchronize()
        return [outputs[network].copy() for network in networks]

    def _set_shape(self, network: str, shape: Sequence[int]) -> tuple[int, ...]:
        """Announce an input's shape, and learn the output's."""
        context = self._contexts[network]
        self._tensorrt.require(
            context.set_input_shape(INPUT, tuple(shape)), f"give {network} the shape {shape}"
        )
        output = tuple(context.get_tensor_shape(OUTPUT))
        if min(output, default=0) <= 0:
            raise self._tensorrt.failure(f"size the output of {network}")
        return output

    def _check_tensors(self, network: str) -> None:
        """The buffers are sized for these two tensors; any other would be written out of bounds."""
        engine, types = self._engines[network], self._tensorrt.api.DataType
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        found = {name: engine.get_tensor_dtype(name) for name in names}
        if found != {INPUT: types.UINT8, OUTPUT: types.FLOAT}:
            raise GpuError(f"{network} has {found}, not uint8 {INPUT} and float32 {OUTPUT}")

    def close(self) -> None:
        """Release each thing before whatever it depends on, even after a fault."""
        for name in self._streams:
            with suppress(self._cuda.Error):
                self._streams[name].synchronize()
        self._contexts.clear()
        self._engines.clear()
        self._runtime = None
        while self._buffers:
            with suppress(self._cuda.Error):
                self._buffers.popitem()[1].free()
        self._uploaded = None
        self._streams.clear()


@contextmanager
def open_runner(engines: EngineSet, plans: Mapping[str, bytes]) -> Iterator[Runner]:
    assert engines.gpu is not None
    with engines.gpu.current():
        runner = Runner(engines, engines.gpu)
        try:
            runner.load(plans)
            yield runner
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            runner.close()


def forget_locals(error: BaseException | None) -> None:
    """A traceback's frames would keep GPU objects alive beyond their context and thread."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
