"""Each file format: its size from the header, and strict decoding to 8-bit RGB."""

import io
import logging
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO
from xml.etree import ElementTree

import cv2
import numpy as np
import simplejpeg
from PIL import BmpImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from agent.errors import UnreadableImage
from agent.vision.samples import to_8_bits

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
    profile: bytes | None = None  # ICC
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
        self.profile = image.info.get("icc_profile")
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
            if not _is_whole_jpeg(content, str(error)):
                raise
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
        image.draft("RGB", (self.width // reduction or 1, self.height // reduction or 1))
        return np.asarray(image.convert("RGB"))


def _is_whole_jpeg(content: bytes, warning: str) -> bool:
    """Some cameras write harmless oddities into every file."""
    end = content.rfind(b"\xff\xd9")
    if end < content.rfind(b"\xff\xda"):
        return False
    extra = re.search(r"(\d+) extraneous bytes before marker 0x(\w\w)", warning)
    if not extra:
        return "unknown JFIF" in warning or "Invalid SOS" in warning
    count, in_the_scan = int(extra[1]), "d0" <= extra[2] <= "d9"
    # A hole in the scan also leaves bytes over, but those are picture data, and filler is uniform.
    return not in_the_scan or count < 100 or len(set(content[end - count : end])) == 1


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
        return _as_bytes(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


class Bmp(Png):
    name = "BMP"
    notices_gaps = False

    def read_header(self, stream: BinaryIO) -> None:
        self._take_header(BmpImagePlugin.BmpImageFile(stream))


class Webp(Format):
    name = "WebP"

    def read_header(self, stream: BinaryIO) -> None:
        self._take_header(self._open(stream))

    def decode(self, stream: BinaryIO, reduction: int) -> np.ndarray:
        # Its decoder takes bytes that were allocated but never written for picture data.
        if stream.read().endswith(bytes(64)):
            raise ValueError("it ends in zeros")
        stream.seek(0)
        return np.asarray(self._open(stream).convert("RGB"))

    def _open(self, stream: BinaryIO) -> Image.Image:
        return WebPImagePlugin.WebPImageFile(stream)


class Heic(Webp):
    name = "HEIC"

    def _open(self, stream: BinaryIO) -> Image.Image:
        from pi_heif import HeifImageFile

        return HeifImageFile(stream)


class Tiff(Format):
    name = "TIFF"
    notices_gaps = False

    def read_header(self, stream: BinaryIO) -> None:
        import tifffile

        with tifffile.TiffFile(stream) as file:
            # Smaller series are previews.
            areas = [each.keyframe.imagewidth * each.keyframe.imagelength for each in file.series]
            self._series = areas.index(max(areas))
            series = file.series[self._series]
            sizes = dict(zip(series.axes, series.shape, strict=True))
            self.orientation = series.keyframe.tags.valueof(EXIF_ORIENTATION, 1)
            self.profile = series.keyframe.iccprofile
        self.width, self.height = sizes.pop("X"), sizes.pop("Y")
        colours = sizes.pop("S", None) or sizes.pop("C", 1)
        if (pictures := np.prod(list(sizes.values())) * areas.count(max(areas))) > 1 or colours > 4:
            raise IncompleteImage(
                f"the TIFF is a stack of {max(pictures, colours):.0f} images; save one field a file"
            )

    def decode(self, stream: BinaryIO, reduction: int) -> np.ndarray:
        import tifffile

        with tifffile.TiffFile(stream) as file:
            series = file.series[self._series]
            pixels, page = series.asarray(maxworkers=1), series.keyframe
            if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
                pixels = np.asarray(page.colormap)[:, pixels]
            elif series.axes.endswith("YXS"):
                pixels = np.moveaxis(pixels, -1, 0)
            if pixels.ndim == 2 or len(pixels) < 3:
                raise IncompleteImage(GREYSCALE)  # its other colours may be pages still to come
            if series.axes == "CYX" and file.ome_metadata:
                pixels = pixels[_channel_order(file.ome_metadata)]
        pixels = _as_bytes(np.moveaxis(pixels, 0, -1))
        if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            return _converted(pixels, "CMYK")
        # A JPEG inside a TIFF is decoded to RGB already.
        is_jpeg = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
        if page.photometric == tifffile.PHOTOMETRIC.YCBCR and not is_jpeg:
            return _converted(pixels, "YCbCr")
        return pixels[..., :3]


def _converted(pixels: np.ndarray, mode: str) -> np.ndarray:
    content = pixels[..., : Image.getmodebands(mode)].tobytes()
    return np.asarray(Image.frombytes(mode, pixels.shape[1::-1], content).convert("RGB"))


def _channel_order(ome: str) -> list[int]:
    """Where red, green and blue are, by the channels' names or else their display colours."""
    channels = ElementTree.fromstring(ome).findall("{*}Image/{*}Pixels/{*}Channel")
    named = [each.get("Name", "").strip().casefold() for each in channels]
    shown = [int(each.get("Color", 0)) >> 8 & 0xFFFFFF for each in channels]
    declarations: tuple[tuple[list, tuple], ...] = (
        (named, ("red", "green", "blue")),
        (named, ("r", "g", "b")),
        (shown, (0xFF0000, 0x00FF00, 0x0000FF)),
    )
    for declared, wanted in declarations:
        if set(wanted) <= set(declared):
            return [declared.index(colour) for colour in wanted]
    return [0, 1, 2]


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype not in (np.uint8, np.uint16):
        # A half-written header can also read like this.
        raise IncompleteImage(str(unsupported(f"{pixels.dtype} samples")))
    return pixels if pixels.dtype == np.uint8 else to_8_bits(pixels)


_SIGNATURES: dict[bytes, type[Format]] = {
    rb"\xff\xd8": Jpeg,
    rb"\x89PNG": Png,
    rb"BM": Bmp,
    rb"II[*+]\0|MM\0[*+]": Tiff,
    rb"RIFF....WEBP": Webp,
    rb"....ftyp(hei[cxms]|mif1)": Heic,
}


def identify(stream: BinaryIO) -> Format:
    """The format by content, whatever the file's name says. Reads only the header."""
    start = stream.read(12)
    stream.seek(0)
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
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
    if len(start.rstrip(b"\0")) < (12 if start.startswith((b"RIFF", b"\0")) else 4):
        raise IncompleteImage("the file is truncated (cut off): it has no image header")
    raise UnreadableImage("the file is not an image in JPEG, PNG, BMP, TIFF, WebP or HEIC format")
