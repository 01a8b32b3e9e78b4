"""Image files to upright RGB pixels."""

from pathlib import Path

import cv2
import numpy as np

from agent.errors import UnreadableImage


class Frame:
    """One picture. `width` and `height` are those of the upright, full-size frame."""

    def __init__(self, content: bytes) -> None:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
        if pixels is None:
            raise UnreadableImage("not an image")
        self._pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        self.height, self.width = pixels.shape[:2]

    @classmethod
    def read(cls, path: Path) -> "Frame":
        return cls(path.read_bytes())

    def pixels(self, zoom: float = 1.0) -> np.ndarray:
        """uint8 (H, W, 3) RGB of the whole frame, at `zoom` times full size or larger."""
        return self._pixels
