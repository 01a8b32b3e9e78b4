"""The small layers that run on the host."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from agent.models.bundle import Bundle

ACTIVATIONS = {
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
}
SLOPES = {
    "hardswish": lambda x: np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0),
    "relu": lambda x: x > 0,
    "sigmoid": lambda x: (1 - np.tanh(x / 2) ** 2) / 4,
}


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray  # (inputs, outputs)
    bias: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return by_cell(inputs, self.weight) + self.bias


def by_cell(inputs: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """One product a cell, so that a batch cannot change a result's last digits."""
    return (inputs[..., None, :] @ weight)[..., 0, :]


def read_linear(arrays: Mapping[str, np.ndarray], name: str) -> Linear:
    return Linear(*(arrays[f"{name}.{part}"].astype(np.float32) for part in ("weight", "bias")))


def read_layers(bundle: Bundle, layer: str) -> dict[str, Linear]:
    """The `hidden` or `output` layer of each member that has one."""
    return {
        member: read_linear(bundle.heads, f"{member}.{layer}")
        for member in bundle.manifest.members
        if f"{member}.{layer}.weight" in bundle.heads
    }
