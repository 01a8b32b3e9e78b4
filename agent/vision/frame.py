"""Image files to upright RGB pixels."""

import hashlib
import io
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from agent.errors import UnreadableImage
from agent.vision.filenames import UNSUPPORTED, extension
from agent.vision.formats import GREYSCALE, IncompleteImage, Pixels, identify, unsupported
from agent.vision.samples import to_srgb

MAX_FILE_BYTES = 1 << 30
_WORTH_A_LOOK_FIRST = 1 << 24

_UPRIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}


def read_picture(stream: BinaryIO, name: str) -> bytes:
    """A file's content, unless its name, header or size already rules it out."""
    if extension(name) in UNSUPPORTED:
        raise unsupported(UNSUPPORTED[extension(name)])
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    if size > _WORTH_A_LOOK_FIRST:
        identify(stream)
        stream.seek(0)
    if size > MAX_FILE_BYTES:
        raise IncompleteImage("the file is too large: over the limit of 1 GiB")
    return stream.read()


def digest(content: bytes) -> str:
    """Zeros at the end are left out: trimming a preallocated file does not make it new."""
    return hashlib.sha256(content.rstrip(b"\0")).hexdigest()[:32]


class Frame:
    """One picture. `width` and `height` are those of the upright, full-size frame."""

    def __init__(self, content: bytes | np.ndarray) -> None:
        """From a file's content, or from RGB pixels."""
        is_file = isinstance(content, bytes)
        self._content = content if isinstance(content, bytes) else b""
        self._format = (
            identify(io.BytesIO(self._content)) if is_file else Pixels(np.asarray(content))
        )
        self._decoded: dict[int, np.ndarray] = {}
        self.may_have_gaps = not self._format.notices_gaps
        self.width, self.height = self._format.width, self._format.height
        if self._format.orientation in (5, 6, 7, 8):
            self.width, self.height = self.height, self.width

    @classmethod
    def read(cls, path: Path) -> "Frame":
        try:
            with path.open("rb") as stream:
                return cls(read_picture(stream, path.name))
        except OSError as error:
            raise UnreadableImage(f"the file cannot be read: {error.strerror}") from error

    def pixels(self, zoom: float = 1.0) -> np.ndarray:
        """uint8 (H, W, 3) RGB of the whole frame, at `zoom` times full size or larger.

        The array is shared between calls: copy it before drawing on it.
        """
        allowed = [n for n in self._format.reductions if n == 1 or n * zoom <= 1]
        reduction = max([n for n in allowed if n in self._decoded] or allowed)
        if reduction not in self._decoded:
            self._decoded[reduction] = self._decode(reduction)
        return self._decoded[reduction]

    @property
    def centre(self) -> tuple[float, float]:
        return self.width / 2, self.height / 2

    @property
    def digest(self) -> str:
        return digest(self._content)

    @cached_property
    def blank_rows(self) -> np.ndarray:
        """Which rows may be allocated but not yet written: those with a channel of zeros."""
        if not self.may_have_gaps:
            return np.zeros(self.height, bool)
        pixels = self.pixels()
        blank = _lacks_a_channel(pixels[:, :: max(1, self.width // 16)])
        blank[blank] = _lacks_a_channel(pixels[blank])
        return blank

    def _decode(self, reduction: int) -> np.ndarray:
        with self._format.blaming_the_file():
            pixels = self._format.decode(io.BytesIO(self._content), reduction)
        pixels = to_srgb(pixels, self._format.profile)
        if self._format.orientation in _UPRIGHT:
            pixels = _UPRIGHT[self._format.orientation](pixels)
        if _is_grey(pixels[::16, ::16]) and _is_grey(pixels) and pixels.min() < pixels.max():
            unfilled = self.may_have_gaps and not pixels[-1].any()
            raise (IncompleteImage if unfilled else UnreadableImage)(GREYSCALE)
        return np.ascontiguousarray(pixels)


def _lacks_a_channel(rows: np.ndarray) -> np.ndarray:
    return rows.max(axis=1).min(axis=1) == 0


def _is_grey(pixels: np.ndarray) -> bool:
    return bool((pixels[..., 1:] == pixels[..., :1]).all())
