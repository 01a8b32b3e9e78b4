"""The CPU back end, on ONNX Runtime."""

from collections.abc import Sequence

import numpy as np
import onnxruntime

from agent.models.backend import Backend, require_finite
from agent.models.bundle import Bundle
from agent.system.parallel import ordered_map


def open_session(graph: bytes, batch: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    if batch:
        # With every shape known, the arithmetic on shapes is done once, here.
        options.add_free_dimension_override_by_name("batch", batch)
    # Callers bring one thread a core, which beats splitting such small networks across cores.
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class CpuBackend(Backend):
    name = "onnxruntime"
    precision = "fp32"

    def __init__(self, bundle: Bundle) -> None:
        networks = bundle.manifest.networks
        sessions = ordered_map(lambda network: open_session(bundle.graph(network), 1), networks)
        self._sessions = dict(zip(networks, sessions, strict=True))

    def run(self, networks: Sequence[str], images: np.ndarray) -> list[np.ndarray]:
        # One image at a time stays in cache, and memory does not grow with the batch.
        outputs = [
            np.concatenate(
                [self._sessions[network].run(None, {"image": image[None]})[0] for image in images]
            )
            for network in networks
        ]
        return require_finite(networks, outputs)

    def close(self) -> None:
        self._sessions.clear()
