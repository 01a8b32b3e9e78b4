"""What runs on the host after the trunks: pooling, hidden layers and the dropout passes."""

from dataclasses import dataclass

import numpy as np

from agent.models.backend import Backend
from agent.models.bundle import HEADS, Bundle

SLOPES = {
    "hardswish": lambda x: np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0),
    "relu": lambda x: x > 0,
}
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


@dataclass(frozen=True)
class Embedding:
    """Each member's features, and the way back from them to its trunk's last feature map."""

    features: dict[str, np.ndarray]
    maps: dict[str, np.ndarray]
    hidden: dict[str, tuple[Linear, str, np.ndarray]]  # the layer, its activation, and its output

    def to_channels(self, member: str, gradient: np.ndarray) -> np.ndarray:
        """A gradient at the features, as one at the pooled channels of the map."""
        if member not in self.hidden:
            return gradient
        layer, activation, before = self.hidden[member]
        return (gradient * SLOPES[activation](before)) @ layer.weight.T


class Embedder:
    """Crops to each member's features, taken where its dropout sits."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self._members = bundle.manifest.members
        self._backend = backend
        self._hidden = read_layers(bundle, "hidden")

    def __call__(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        return self.trace(crops).features

    def trace(self, crops: np.ndarray) -> Embedding:
        trunks = list(dict.fromkeys(member.trunk for member in self._members.values()))
        maps = dict(zip(trunks, self._backend.run(trunks, crops), strict=True))
        features, hidden = {}, {}
        for name, member in self._members.items():
            features[name] = maps[member.trunk].mean(axis=(2, 3))
            if member.hidden_activation:
                before = self._hidden[name](features[name])
                hidden[name] = self._hidden[name], str(member.hidden_activation), before
                features[name] = ACTIVATIONS[member.hidden_activation](before)
        own_maps = {name: maps[member.trunk] for name, member in self._members.items()}
        return Embedding(features, own_maps, hidden)


def dropout_masks(seed: int, member: int, passes: int, width: int, rate: float) -> np.ndarray:
    """(passes, width) multipliers. All cells share them, so a batch cannot change a result."""
    # RandomState's stream is frozen across NumPy releases; stored calibrations depend on that.
    kept = np.random.RandomState([seed, member]).random_sample((passes, width)) >= rate
    return (kept / (1 - rate)).astype(np.float32)
