"""Decoded samples, of any depth and colour profile, to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

WHITE = np.iinfo(np.uint16).max


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """From uint16. A bright field fills its sensor's range, so it shows the depth in use.

    Headers do not: 12-bit data is declared as 16 bits, and sits at either end of the word.
    """
    sample = pixels[::8, ::8, :3]
    # A scale bar or a caption is drawn in grey or at full strength, whatever the camera's depth.
    drawn = (sample == sample[..., :1]).all(-1) | (sample == WHITE).any(-1)
    background = np.percentile(sample if drawn.all() else sample[~drawn], 99)
    bits = next(bits for bits in (8, 10, 12, 14, 16) if background < 2**bits)
    return np.minimum(pixels >> (bits - 8), 255).astype(np.uint8)


def to_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    transform = _transform(profile) if profile else None
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


@lru_cache(maxsize=4)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        if "sRGB" in ImageCms.getProfileDescription(io.BytesIO(profile)):
            return None
        srgb = ImageCms.createProfile("sRGB")
        shareable = ImageCms.Flags.NOCACHE  # between threads
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, "RGB", "RGB", flags=shareable)
    except ImageCms.PyCMSError:
        return None  # viewers, too, ignore a profile that is damaged or not for RGB
