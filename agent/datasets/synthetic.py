"""The mark that keeps generated images out of every measurement, under any name or split."""

from pathlib import Path

SYNTHETIC = "synthetic"  # their split, and their site
SYNTHETIC_PX = 128
SYNTHETIC_UM = 24.0
_COMMENT = b"wbc-agent synthetic image"
_OPENING = b"\xff\xd8\xff\xfe" + (len(_COMMENT) + 2).to_bytes(2, "big") + _COMMENT


def marked(jpeg: bytes) -> bytes:
    """The JPEG, with a comment as its first segment."""
    return _OPENING + jpeg[2:]


def is_synthetic(path: Path) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            return file.read(len(_OPENING)) == _OPENING
    except OSError:
        return False  # whoever reads the image names the fault
