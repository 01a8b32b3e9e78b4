"""Wide, white-balanced crops with outlines: the material that augmentation works on."""

from dataclasses import dataclass, fields
from pathlib import Path

import cv2
import numpy as np

from training.outline import background_colour, beyond_frame, outline_cell

SOURCE_UM = 30.0
SOURCE_PX = 192
SOURCE_UM_PER_PX = SOURCE_UM / SOURCE_PX
WHITE = 230


@dataclass(frozen=True)
class Sources:
    pixels: np.ndarray  # uint8 (N, side, side, 4): RGB, and 255 inside the cell
    alone: np.ndarray  # whether the cell can be cut out and pasted
    labels: np.ndarray
    sites: np.ndarray
    splits: np.ndarray

    def save(self, folder: Path) -> None:
        partial = folder.with_name(f"{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        for field in fields(self):
            np.save(partial / f"{field.name}.npy", getattr(self, field.name))
        partial.replace(folder)

    @classmethod
    def load(cls, folder: Path) -> "Sources":
        return cls(*(np.load(folder / f"{field.name}.npy", mmap_mode="c") for field in fields(cls)))

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)


def balance(pixels: np.ndarray) -> np.ndarray:
    """White-balanced, and with background where the frame had ended."""
    balanced = cv2.transform(pixels, np.diag(WHITE / background_colour(pixels)))
    balanced[beyond_frame(pixels)] = WHITE
    return balanced


def make_source(crop: np.ndarray, label: str) -> tuple[np.ndarray, bool]:
    """One row of `Sources.pixels` and `Sources.alone`, from a crop of `SOURCE_UM`."""
    if label == "artefact":
        return np.dstack([balance(crop), np.zeros_like(crop[..., 0])]), False
    outline = outline_cell(crop, SOURCE_UM_PER_PX)
    return np.dstack([balance(crop), outline.mask]), outline.alone
