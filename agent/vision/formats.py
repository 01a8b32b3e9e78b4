"""Each file format: its size from the header, and strict decoding to 8-bit RGB."""

import logging
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import cv2
import numpy as np
import simplejpeg
from PIL import BmpImagePlugin, Image, JpegImagePlugin, PngImagePlugin

from agent.errors import UnreadableImage

MAX_PIXELS = 100_000_000
EXIF_ORIENTATION = 0x0112
GREYSCALE = "the image is greyscale; cells are told apart by their stain, so save it in colour"

# It logs each flaw of a half-written file, and then raises.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class IncompleteImage(UnreadableImage):
    """A file that would look like this if a camera were still writing it."""


def unsupported(what: str) -> UnreadableImage:
    return UnreadableImage(f"unsupported format: {what}; export it as JPEG, PNG, BMP or TIFF")


class Format(ABC):
    """`width` and `height` are as stored, before `orientation` (EXIF's 1 to 8) is applied."""

    name: str
    width: int
    height: int
    orientation = 1
    reductions: tuple[int, ...] = (1,)
    # Whether the decoder itself notices bytes that were allocated but never written.
    notices_gaps = True

    @abstractmethod
    def read_header(self, stream: BinaryIO) -> None: ...

    @abstractmethod
    def decode(self, stream: BinaryIO, reduction: int) -> np.ndarray: ...

    @contextmanager
    def blaming_the_file(self) -> Iterator[None]:
        """Parsers raise almost any exception on damaged bytes."""
        try:
            yield
        except (UnreadableImage, ImportError, MemoryError):
            raise
        except Exception as error:
            raise IncompleteImage(
                f"the {self.name} is truncated (cut off) or damaged: {error}"
            ) from error

    def _take_header(self, image: Image.Image) -> None:
        self.width, self.height = image.size
        if "exif" in image.info:
            exif = Image.Exif()
            try:
                exif.load(image.info["exif"])
                self.orientation = exif.get(EXIF_ORIENTATION, 1)
            except (SyntaxError, struct.error):
                pass  # viewers, too, show such a picture as it is stored


class Pixels(Format):
    """A picture that a program has decoded already."""

    name = "array"

    def __init__(self, pixels: np.ndarray) -> None:
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise UnreadableImage(
                "expected RGB pixels as uint8 of shape (height, width, 3), "
                f"but got {pixels.dtype} of shape {pixels.shape}"
            )
        self.height, self.width, _ = pixels.shape
        if self.width * self.height > MAX_PIXELS:
            raise UnreadableImage(
                f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels"
            )
        self._pixels = pixels

    def read_header(self, stream: BinaryIO) -> None:
        pass

    def decode(self, stream: BinaryIO, reduction: int) -> np.ndarray:
        return self._pixels


class Jpeg(Format):
    name = "JPEG"
    reductions = (1, 2, 4, 8)
    _PADDING = re.compile(r"\b\d{1,2} extraneous bytes before marker|unknown JFIF|Invalid SOS")

    def read_header(self, stream: BinaryIO) -> None:
        self._take_header(JpegImagePlugin.JpegImageFile(stream))

    def decode(self, stream: BinaryIO, reduction: int) -> np.ndarray:
        content = stream.read()
        size = {
            "min_width": -(-self.width // reduction),
            "min_height": -(-self.height // reduction),
        }
        try:
            return simplejpeg.decode_jpeg(content, strict=True, **size)
        except ValueError as error:
            # Some cameras write these harmless oddities into every whole file.
            if self._PADDING.search(str(error)) and _jpeg_has_ended(content):
                return simplejpeg.decode_jpeg(content, strict=False, **size)
            raise


def _jpeg_has_ended(content: bytes) -> bool:
    return content.rfind(b"\xff\xd9") > content.rfind(b"\xff\xda")


class Png(Format):
    name = "PNG"

    def read_header(self, stream: BinaryIO) -> None:
        self._take_header(PngImagePlugin.PngImageFile(stream))

    def decode(self, stream: BinaryIO, reduction: int) -> np.ndarray:
        pixels = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise ValueError("its pixels do not decode")
        if pixels.ndim == 2:
            raise UnreadableImage(GREYSCALE)
        return _to_8_bits(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


class Bmp(Png):
    name = "BMP"
    notices_gaps = False

    def read_header(self, stream: BinaryIO) -> None:
        self._take_header(BmpImagePlugin.BmpImageFile(stream))


class Tiff(Format):
    name = "TIFF"
    notices_gaps = False

    def read_header(self, stream: BinaryIO) -> None:
        import tifffile

        with tifffile.TiffFile(stream) as file:
            series = file.series[0]
            sizes = dict(zip(series.axes, series.shape, strict=True))
            self.orientation = series.keyframe.tags.valueof(EXIF_ORIENTATION, 1)
        self.width, self.height = sizes.pop("X"), sizes.pop("Y")
        colours = sizes.pop("S", None) or sizes.pop("C", 1)
        if (pictures := np.prod(list(sizes.values()))) > 1 or colours > 4:
            raise IncompleteImage(
                f"the TIFF is a stack of {max(pictures, colours):.0f} images; save one field a file"
            )

    def decode(self, stream: BinaryIO, reduction: int) -> np.ndarray:
        import tifffile

        with tifffile.TiffFile(stream) as file:
            series = file.series[0]
            pixels = series.asarray(maxworkers=1)
            if series.keyframe.photometric == tifffile.PHOTOMETRIC.PALETTE:
                pixels = np.asarray(series.keyframe.colormap)[:, pixels]
            elif series.axes.endswith("YXS"):
                pixels = np.moveaxis(pixels, -1, 0)
        if pixels.ndim == 2 or len(pixels) < 3:
            raise IncompleteImage(GREYSCALE)  # its other colours may be pages still to come
        return _to_8_bits(np.moveaxis(pixels[:3], 0, -1))


def _to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """A bright field fills its sensor's range, so its background shows the depth in use.

    Headers do not: 12-bit data is declared as 16 bits, and sits at either end of the word.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype != np.uint16:
        # A half-written header can also read like this.
        raise IncompleteImage(str(unsupported(f"{pixels.dtype} samples")))
    background = np.percentile(pixels[::8, ::8], 99)
    bits = next(bits for bits in (8, 10, 12, 14, 16) if background < 2**bits)
    return np.minimum(pixels >> (bits - 8), 255).astype(np.uint8)


_SIGNATURES: dict[tuple[bytes, ...], type[Format]] = {
    (b"\xff\xd8",): Jpeg,
    (b"\x89PNG",): Png,
    (b"BM",): Bmp,
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): Tiff,
}


def identify(stream: BinaryIO) -> Format:
    """The format by content, whatever the file's name says. Reads only the header."""
    start = stream.read(8)
    stream.seek(0)
    for signatures, kind in _SIGNATURES.items():
        if start.startswith(signatures):
            found = kind()
            with found.blaming_the_file():
                found.read_header(stream)
            if found.width * found.height > MAX_PIXELS:
                raise UnreadableImage(
                    f"the image is too large: {found.width}×{found.height} pixels, "
                    f"over the limit of {MAX_PIXELS // 10**6} megapixels"
                )
            return found
    if not start:
        raise IncompleteImage("the file is empty")
    if len(start.rstrip(b"\0")) < 4:
        raise IncompleteImage("the file is truncated (cut off): it has no image header")
    raise UnreadableImage("the file is not an image in JPEG, PNG, BMP or TIFF format")
