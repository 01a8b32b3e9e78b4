import io
import struct
import zlib
from pathlib import PurePath

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from agent.errors import UnreadableImage
from agent.vision.filenames import is_picture
from agent.vision.formats import IncompleteImage
from agent.vision.frame import Frame
from harness.builders import decoded, saved

NOISE = np.random.default_rng(0).integers(60, 256, (12, 16, 3), np.uint8)
RGB = cv2.resize(NOISE, (131, 97), interpolation=cv2.INTER_CUBIC)
WIDE = RGB.astype(np.uint16)
PLANES = np.moveaxis(RGB, -1, 0)


def tiff(pixels, photometric="rgb", **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, photometric=photometric, **options)
    return buffer.getvalue()


def ome_channels(**channel):
    return tiff(PLANES[::-1], "minisblack", ome=True, metadata={"axes": "CYX", "Channel": channel})


def tiff_series(*pictures):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, ome=True) as writer:
        for pixels in pictures:
            writer.write(pixels, photometric="rgb")
    return buffer.getvalue()


LOSSLESS = {
    "png": saved(RGB, "PNG"),
    "png with alpha": saved(np.dstack([RGB, np.full(RGB.shape[:2], 200, np.uint8)]), "PNG"),
    "png, 12 bits in 16": cv2.imencode(".png", WIDE[..., ::-1] << 4)[1].tobytes(),
    "bmp": saved(RGB, "BMP"),
    "bmp, 32 bits": saved(Image.fromarray(RGB).convert("RGBA"), "BMP"),
    "webp": saved(RGB, "WEBP", lossless=True),
    "tiff": tiff(RGB),
    "tiff, cmyk": saved(Image.fromarray(RGB).convert("CMYK"), "TIFF", compression="tiff_lzw"),
    "ome, named channels": ome_channels(Name=["Blue", "Green", "Red"]),
    "ome, coloured channels": ome_channels(Color=[65535, 16711935, -16776961]),
    "tiff, lzw": saved(RGB, "TIFF", compression="tiff_lzw"),
    "tiff with alpha": saved(Image.fromarray(RGB).convert("RGBA"), "TIFF"),
    "tiff, 16 bits": tiff(WIDE * 257, compression="lzw", byteorder=">"),
    "tiff, 12 bits in 16": tiff(np.rint(RGB * (4095 / 255)).astype(np.uint16)),
    "tiff, 10 bits in 16": tiff(WIDE << 2),
    "tiff, planar": tiff(np.moveaxis(WIDE << 8, -1, 0), planarconfig="separate", bigtiff=True),
    "ome": tiff(RGB, ome=True, tile=(32, 32), compression="zlib"),
    "ome, a page a colour": tiff(PLANES, "minisblack", ome=True, metadata={"axes": "CYX"}),
}
WHOLE = LOSSLESS | {"jpeg": saved(RGB, "JPEG"), "progressive": saved(RGB, "JPEG", progressive=True)}


@pytest.mark.parametrize("form", LOSSLESS)
def test_lossless_forms_give_the_same_pixels(form):
    frame = Frame(LOSSLESS[form])
    assert (frame.height, frame.width) == RGB.shape[:2]
    assert np.array_equal(frame.pixels(), RGB)
    assert not frame.blank_rows.any()


def test_a_preview_is_passed_over():
    assert np.array_equal(Frame(tiff_series(RGB[::4, ::4], RGB)).pixels(), RGB)


def test_the_content_decides_whatever_the_ending(tmp_path):
    for name in ("a.heic", "a.webp", "a.dib"):
        (tmp_path / name).write_bytes(LOSSLESS["png"])
        assert is_picture(PurePath(name))
        assert np.array_equal(Frame.read(tmp_path / name).pixels(), RGB)


@pytest.mark.parametrize("colour", [(65535,) * 3, (65535, 65535, 0), (50000,) * 3])
def test_a_burnt_in_bar_does_not_set_the_depth(colour):
    pixels = WIDE << 4
    pixels[80:] = colour
    assert np.array_equal(Frame(tiff(pixels)).pixels()[:80], RGB[:80])


def heic(pixels, **options):
    import pillow_heif

    buffer = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(buffer, quality=95, chroma=444, **options)
    return buffer.getvalue()


def test_lossy_colour_models_give_the_same_picture():
    for content in (
        saved(Image.fromarray(RGB).convert("YCbCr"), "TIFF", compression="tiff_lzw"),
        tiff(RGB, compression="jpeg", compressionargs={"level": 98}, subsampling=(1, 1)),
        saved(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=98),
        heic(RGB),
    ):
        assert np.abs(Frame(content).pixels().astype(int) - RGB).mean() < 3


def test_a_heic_is_turned_once_and_waited_for():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = heic(RGB, exif=exif.tobytes())
    assert np.abs(Frame(content).pixels().astype(int) - np.rot90(RGB, -1)).mean() < 3
    for length in (6, 40, len(content) - 500):
        for cut in (content[:length], content[:length].ljust(len(content), b"\0")):
            with pytest.raises(IncompleteImage):
                Frame(cut).pixels()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_a_colour_profile_is_applied(kind):
    primaries = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
    linear = imagecodecs.cms_profile(
        "rgb", whitepoint=(0.3127, 0.329), primaries=primaries, gamma=1.0
    )
    stored = np.rint(255 * ((RGB / 255 + 0.055) / 1.055) ** 2.4).astype(np.uint8)
    content = saved(stored, kind, icc_profile=linear, lossless=True)
    assert np.abs(Frame(content).pixels().astype(int) - RGB).mean() < 1
    damaged = saved(RGB, kind, icc_profile=b"no profile", lossless=True)
    assert np.array_equal(Frame(damaged).pixels(), RGB)


def test_palette_images_keep_their_colours():
    image = Image.fromarray(RGB).quantize(200)
    for kind in ("PNG", "BMP", "TIFF"):
        assert np.array_equal(Frame(saved(image, kind)).pixels(), image.convert("RGB"))


def test_progressive_and_padded_jpegs_equal_the_plain_one():
    plain = saved(RGB, "JPEG")
    for content in (
        saved(RGB, "JPEG", progressive=True),
        plain + bytes(500),
        plain + b"a phone's trailer",
        plain[:-2] + bytes(20) + plain[-2:],
        plain[:-2] + bytes(600) + plain[-2:],
        plain.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    ):
        assert np.array_equal(Frame(content).pixels(), decoded(plain))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_frames_are_upright(kind, orientation):
    stored = Image.fromarray(decoded(saved(RGB, kind)))
    exif = stored.getexif()
    exif[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    frame = Frame(saved(RGB, kind, exif=exif))
    assert (frame.width, frame.height) == upright.size
    assert np.array_equal(frame.pixels(), upright)


def test_jpegs_decode_no_larger_than_needed_and_only_once():
    content = saved(RGB, "JPEG")
    widths = [Frame(content).pixels(zoom).shape[1] for zoom in (2, 0.6, 0.5, 0.2, 0.01)]
    assert widths == [131, 131, 66, 33, 17]
    frame = Frame(content)
    assert frame.pixels(0.5) is frame.pixels(0.1)
    assert frame.pixels().shape == RGB.shape


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(sorted(WHOLE)),
    st.floats(0, 0.95),
    st.booleans(),
)
def test_an_unfinished_file_never_passes_for_a_different_whole_one(form, share, preallocated):
    content = WHOLE[form]
    cut = content[: int(len(content) * share)]
    try:
        frame = Frame(cut.ljust(len(content), b"\0") if preallocated else cut)
        pixels = frame.pixels()
    except IncompleteImage:
        return
    assert frame.blank_rows.any() or np.array_equal(pixels, Frame(content).pixels())


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\1IDAT"


REFUSED = {
    "empty.jpg": (b"", "empty"),
    "half.jpg": (saved(RGB, "JPEG")[:1500], "cut off"),
    "text.jpg": (b"hello, world", "not an image"),
    "grey.jpg": (saved(RGB[..., 0], "JPEG"), "greyscale"),
    "grey.png": (saved(RGB[..., 0], "PNG"), "greyscale"),
    "grey.tif": (tiff(WIDE[..., 0], "minisblack"), "greyscale"),
    "grey-as-colour.bmp": (saved(RGB[..., [0, 0, 0]], "BMP"), "greyscale"),
    "stack.tif": (tiff(np.stack([RGB] * 5)), "stack of 5"),
    "positions.ome.tif": (tiff_series(RGB, RGB, RGB), "stack of 3"),
    "float.tif": (tiff(RGB.astype(np.float32)), "float32"),
    "huge.png": (png_header(20_000, 20_000), "100 megapixels"),
    "a.czi": (b"ZISRAWFILE", "CZI"),
    "a.LIF": (b"p\0\0\0", "LIF"),
    "a.vsi": (tiff(RGB), "VSI"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_cause(name, tmp_path):
    content, cause = REFUSED[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnreadableImage, match=cause):
        Frame.read(tmp_path / name).pixels()


def test_sidecars_are_told_from_pictures():
    pictures = [
        "a.JPG",
        "x/b.ome.tif",
        "Tom Thumb/1.png",
        "a.lif_Image003.tif",
        "c.czi",
        "temp.jpg",
    ]
    others = ["a.jpg_metadata.xml", "Thumbs.db", "._a.jpg", "a.jpg.tmp", "a.tmp.jpg", "~a.jpg"]
    others += ["a_thumb.jpg", ".cache/a.jpg", "MetaData/lut.png", "x/@eaDir/a.jpg", "jpg"]
    assert [name for name in pictures + others if is_picture(PurePath(name))] == pictures
