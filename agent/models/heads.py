"""What runs on the host after the trunks: pooling, hidden layers and the dropout passes."""

from dataclasses import dataclass

import numpy as np

from agent.models.backend import Backend
from agent.models.bundle import HEADS, Bundle

ACTIVATIONS = {
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "relu": lambda x: np.maximum(x, 0),
}


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray  # (inputs, outputs)
    bias: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.weight + self.bias


def read_layers(bundle: Bundle, layer: str) -> dict[str, Linear]:
    """The `hidden` or `output` layer of each member that has one."""
    arrays = bundle.arrays(HEADS)
    return {
        member: Linear(
            arrays[f"{member}.{layer}.weight"].astype(np.float32),
            arrays[f"{member}.{layer}.bias"].astype(np.float32),
        )
        for member in bundle.manifest.members
        if f"{member}.{layer}.weight" in arrays
    }


class Embedder:
    """Crops to each member's features, taken where its dropout sits."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self._members = bundle.manifest.members
        self._backend = backend
        self._hidden = read_layers(bundle, "hidden")

    def __call__(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        trunks = list(dict.fromkeys(member.trunk for member in self._members.values()))
        maps = dict(zip(trunks, self._backend.run(trunks, crops), strict=True))
        features = {}
        for name, member in self._members.items():
            features[name] = maps[member.trunk].mean(axis=(2, 3))
            if member.hidden_activation:
                activation = ACTIVATIONS[member.hidden_activation]
                features[name] = activation(self._hidden[name](features[name]))
        return features


def dropout_masks(seed: int, member: int, passes: int, width: int, rate: float) -> np.ndarray:
    """(passes, width) multipliers. All cells share them, so a batch cannot change a result."""
    # RandomState's stream is frozen across NumPy releases; stored calibrations depend on that.
    kept = np.random.RandomState([seed, member]).random_sample((passes, width)) >= rate
    return (kept / (1 - rate)).astype(np.float32)
