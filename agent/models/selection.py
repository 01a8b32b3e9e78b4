"""Choosing a back end."""

import logging
from pathlib import Path

from agent.config.inference import InferenceSettings
from agent.models.backend import Backend
from agent.models.bundle import Bundle
from agent.models.gpu.libraries import GpuError, gpu_expected

log = logging.getLogger(__name__)


def wants_gpu(settings: InferenceSettings) -> bool:
    return settings.backend == "tensorrt" or (settings.backend == "auto" and gpu_expected())


def open_backend(bundle: Bundle, settings: InferenceSettings, state: Path) -> Backend:
    # Every command loads this module with the configuration; few need a runtime.
    from agent.models.cpu import CpuBackend

    reason = None
    if wants_gpu(settings):
        from agent.models.gpu.start import start_tensorrt

        try:
            return start_tensorrt(bundle, settings, state)
        except GpuError as error:
            if settings.backend == "tensorrt":
                raise GpuError(f"{error}. To allow the CPU, set inference.backend: auto") from error
            reason = str(error)
            log.warning("using the CPU, because the GPU failed: %s", reason)
    backend = CpuBackend(bundle)
    backend.fallback_reason = reason
    return backend
