"""Optical density against a picture's own background, which is what a stain adds up in."""

import numpy as np

SAMPLED_PIXELS = 1024
STAINED_DENSITY = 0.1  # in green


class Density:
    """Of a thin sample of a picture, so that it costs the same at any size."""

    def __init__(self, picture: np.ndarray) -> None:
        step = max(1, round((picture[..., 0].size / SAMPLED_PIXELS) ** 0.5))
        sample = picture[::step, ::step].reshape(-1, 3)
        self._background = np.sort(sample, axis=0)[len(sample) * 19 // 20] + np.float32(4)
        lit = self.of(sample[sample.max(1) > self._background.max() / 5])  # no eyepiece's surround
        self.stained = lit[lit[:, 1] > STAINED_DENSITY]
        self.stained_area = len(self.stained) * step**2  # in the picture's pixels

    def of(self, pixels: np.ndarray) -> np.ndarray:
        """A row of red, green and blue for each pixel."""
        return np.log(self._background / (pixels.reshape(-1, 3) + np.float32(4)))
