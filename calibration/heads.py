"""Last layers under dropout. Several heads read the same features in one matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Features = Sequence[np.ndarray]  # (cells, width) for each member
BATCH = 32  # cells whose masked features are held at once


def softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis, keepdims=True))
    return odds / odds.sum(axis, keepdims=True)


def take(features: Features, cells: np.ndarray | slice) -> list[np.ndarray]:
    return [member[cells] for member in features]


@dataclass(frozen=True)
class Heads:
    weights: list[np.ndarray]  # (width, heads, outputs) for each member
    biases: list[np.ndarray]  # (heads, outputs) for each member

    @classmethod
    def join(cls, parts: Sequence["Heads"]) -> "Heads":
        members = range(len(parts[0].weights))
        return cls(
            [np.concatenate([part.weights[m] for part in parts], axis=1) for m in members],
            [np.concatenate([part.biases[m] for part in parts]) for m in members],
        )

    def __getitem__(self, head: int) -> "Heads":
        return Heads([w[:, [head]] for w in self.weights], [b[[head]] for b in self.biases])

    def __add__(self, other: "Heads") -> "Heads":
        return Heads(
            [a + b for a, b in zip(self.weights, other.weights, strict=True)],
            [a + b for a, b in zip(self.biases, other.biases, strict=True)],
        )

    def __mul__(self, factor: float) -> "Heads":
        scale = np.float32(factor)
        return Heads([w * scale for w in self.weights], [b * scale for b in self.biases])

    def __matmul__(self, mix: np.ndarray) -> "Heads":
        """Heads whose outputs are mixtures of these: `mix` is (outputs, new outputs)."""
        mix = mix.astype(np.float32)
        return Heads(
            [np.tensordot(w, mix, 1) for w in self.weights], [b @ mix for b in self.biases]
        )

    def logits(self, features: Features, masks: Sequence[np.ndarray]) -> np.ndarray:
        """(cells, members, passes, heads, outputs), from (passes, width) masks for each member."""
        shape = (len(masks[0]), *self.biases[0].shape)
        logits = np.empty((len(features[0]), len(masks), *shape), np.float32)
        for member, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            for start in range(0, len(logits), BATCH):
                cells = slice(start, start + BATCH)
                masked = features[member][cells, None] * masks[member]
                # One product a cell, so that a batch cannot change a result's last digits.
                product = masked @ weight.reshape(len(weight), -1)
                logits[cells, member] = product.reshape(-1, *shape) + bias
        return logits
