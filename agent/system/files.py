"""Writing a file, or a folder of files, so that a crash leaves the old one or the new one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yields a hidden path beside `target`, at which to make the file or the folder."""
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        for path in (*(partial.rglob("*") if partial.is_dir() else ()), partial):
            _sync(path)
        partial.replace(target)
        _sync(target.parent)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def write_atomic(target: Path, content: bytes, mode: int = 0o666) -> None:
    with atomic(target) as partial:
        partial.touch(mode)
        partial.write_bytes(content)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
