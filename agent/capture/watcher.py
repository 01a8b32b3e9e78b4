"""Finding captures. Events make it quick; sweeps of the folder make it sure."""

import logging
import os
import sys
import threading
import time
from pathlib import Path, PurePath

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from agent.capture.intake import Intake
from agent.capture.reading import signature
from agent.capture.settings import CaptureSettings
from agent.vision.filenames import is_picture, is_picture_name, is_side_folder

log = logging.getLogger(__name__)

# Each of the two kinds of sweep may use this share of a core, however large the folder grows.
SWEEP_SHARE = 0.003
# Some file systems keep times to two seconds, so a folder's latest change can hide another.
TIME_GRAIN_S = 2.5


class _Events(events.FileSystemEventHandler):
    def __init__(self, root: Path, intake: Intake) -> None:
        self._prefix = f"{root}/".replace("//", "/")
        self._intake = intake

    def dispatch(self, event: events.FileSystemEvent) -> None:
        moved = isinstance(event, events.FileMovedEvent)
        full = os.fsdecode(event.dest_path if moved else event.src_path)
        path = full.removeprefix(self._prefix)
        if event.is_directory or path == full or not is_picture(PurePath(path)):
            return
        if moved or isinstance(event, events.FileClosedEvent):
            self._intake.announced(path)
        else:
            self._intake.sighted(path)


class Watcher:
    def __init__(self, root: Path, intake: Intake, settings: CaptureSettings) -> None:
        self._root = root
        self._intake = intake
        self._settings = settings
        self._listed: dict[str, tuple[str, float]] = {}  # each folder's signature, and since when
        self._children: dict[str, list[str]] = {}
        self._observer: BaseObserver | None = None
        self._observed: tuple[int, int] | None = None
        self._sweeping = threading.Lock()
        self.has_swept = False
        self.problem = ""

    def watch(self, stop: threading.Event) -> None:
        """Quick sweeps look only in folders that changed; thorough ones look at every file."""
        due = {True: 0.0, False: 0.0}
        try:
            while not stop.wait(max(0, min(due.values()) - time.monotonic())):
                thorough = due[True] <= time.monotonic()
                self.listen()
                began = time.thread_time()
                self.sweep(thorough)
                rest = max(self._settings.poll_s, (time.thread_time() - began) / SWEEP_SHARE)
                due[thorough] = time.monotonic() + rest
                due[False] = max(due[False], time.monotonic() + self._settings.poll_s)
        finally:
            self._stop_listening()

    def sweep(self, thorough: bool = True, present: set[str] | None = None) -> None:
        """Adds every picture that it meets to `present`."""
        with self._sweeping:
            problem = ""
            folders, reached = [""], set()
            while folders:
                folder = folders.pop()
                try:
                    if self._may_have_changed(folder) or thorough:
                        self._list(folder, thorough, present)
                except OSError as error:
                    if not folder:
                        problem = f"the capture folder cannot be read: {error.strerror}"
                    elif not isinstance(error, FileNotFoundError):
                        problem = f"a folder of captures cannot be read: {error.strerror}"
                else:
                    reached.add(folder)
                    folders += self._children[folder]
            for folder in self._listed.keys() - reached:
                del self._listed[folder]
                self._children.pop(folder, None)
            if problem != self.problem:
                log.warning(problem or "the capture folder can be read again")
            self.problem, self.has_swept = problem, True

    def listen(self) -> None:
        """Ask for events, and ask again when the folder has been mounted or made anew."""
        try:
            status = self._root.stat()
            identity = (status.st_dev, status.st_ino)
        except OSError:
            identity = None
        lapsed = self._observer and not all(e.is_alive() for e in self._observer.emitters)
        if not self._settings.events or (identity == self._observed and not lapsed):
            return
        self._stop_listening()
        self._observed = identity
        if identity is None:
            return
        # Full events tell a file moved in from outside from one that is still being written.
        options = {"generate_full_events": True} if sys.platform == "linux" else {}
        wanted = [events.FileCreatedEvent, events.FileClosedEvent, events.FileMovedEvent]
        handler = _Events(self._root, self._intake)
        try:
            observer = Observer(**options)
            observer.schedule(handler, str(self._root), recursive=True, event_filter=wanted)
            observer.start()
            self._observer = observer
        except OSError as error:
            log.warning("no file events (%s); the folder is polled instead", error.strerror)

    def _stop_listening(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer.join()
            self._observer = None

    def _may_have_changed(self, folder: str) -> bool:
        current = signature(os.stat(f"{self._root}/{folder}"))  # noqa: PTH116 (a hot loop)
        known, since = self._listed.get(folder, ("", 0.0))
        if current != known:
            self._listed[folder] = current, time.monotonic()
        elif since and time.monotonic() - since > TIME_GRAIN_S:
            self._listed[folder] = current, 0.0
        return current != known or since > 0

    def _list(self, folder: str, thorough: bool, present: set[str] | None) -> None:
        with os.scandir(f"{self._root}/{folder}") as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        children = []
        for entry in entries:
            path = folder + entry.name
            if entry.is_dir(follow_symlinks=False):
                if not is_side_folder(entry.name):
                    children.append(f"{path}/")
                continue
            recorded = self._intake.has_recorded(path)
            if thorough if recorded else is_picture_name(entry.name):
                try:
                    current = signature(entry.stat(follow_symlinks=False))
                except FileNotFoundError:
                    continue
                self._intake.sighted(path, current, at_start=not self.has_swept)
                if present is not None:
                    present.add(path)
        self._children[folder] = children[::-1]
