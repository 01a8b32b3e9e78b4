"""Finding the file that kills the process, which no exception handler can do."""

import os
import time
from pathlib import Path

import numpy as np

from agent.inference.pipeline import Pipeline
from agent.store.database import Database, open_private, storage_errors
from agent.store.file_index import FileIndex

MAX_CRASHES = 4
FOLDER = "in-hand"  # of the markers, in every release
SEPARATOR = "//"  # in no path


class InFlightMarker:
    """A small file that names what one worker is working on. It outlives a kill."""

    def __init__(self, state: Path, worker: int) -> None:
        self._state = state
        self._descriptor = open_private(state / FOLDER / str(worker))
        self.since: float | None = None

    def mark(self, paths: list[str]) -> None:
        self.since = time.monotonic()
        self._write(os.fsencode(SEPARATOR.join(paths)))

    def clear(self) -> None:
        self.since = None
        self._write(b"")

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, path: bytes) -> None:
        with storage_errors(self._state):
            os.pwrite(self._descriptor, path + b"\0", 0)


def count_crashes(database: Database, pipeline: Pipeline) -> dict[str, int]:
    """How often each unfinished file has been in flight when the process died."""
    with database.transaction():
        paths = []
        for file in (database.state / FOLDER).glob("*"):
            paths += os.fsdecode(file.read_bytes().partition(b"\0")[0]).split(SEPARATOR)
            file.unlink()
        crash_counts = FileIndex(database).record_crash([path for path in paths if path])
    if crash_counts:
        # A broken back end fails here, with no file in flight, so no good capture is set aside.
        for name, network in pipeline.bundle.manifest.networks.items():
            pipeline.backend.run([name], np.zeros((1, network.min_px, network.min_px, 3), np.uint8))
    return crash_counts
