"""Random parameters, one an image, shaped to broadcast over a batch."""

import math

import torch
from torch import Tensor


class Draws:
    def __init__(self, images: Tensor, strength: Tensor | float = 1.0) -> None:
        self._count, self._device = len(images), images.device
        self.strength = strength

    def uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        return torch.empty(self._count, channels, 1, 1, device=self._device).uniform_(low, high)

    def chance(self, probability: float) -> Tensor:
        """1 or 0."""
        return (self.uniform(0, 1) < probability).float()

    def amount(self, low: float, high: float, channels: int = 1) -> Tensor:
        """A uniform draw that shrinks to 0 with the image's strength."""
        return self.uniform(low, high, channels) * self.strength

    def factor(self, low: float, high: float, channels: int = 1) -> Tensor:
        """A log-uniform draw that shrinks to 1 with the image's strength."""
        return self.amount(math.log(low), math.log(high), channels).exp()
