"""The one interface through which networks run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np


class Backend(ABC):
    """Runs a bundle's networks. Any number of threads may call `run` at once."""

    name: str
    precision: Literal["fp32", "fp16"]

    @abstractmethod
    def run(self, networks: Sequence[str], images: np.ndarray) -> list[np.ndarray]:
        """Each network's float32 (N, C, h, w) output for the same uint8 (N, H, W, 3) images."""

    @abstractmethod
    def close(self) -> None: ...
