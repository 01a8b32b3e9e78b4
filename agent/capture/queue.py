"""The files that wait to be analysed, and the order in which they go."""

import heapq
import os
import threading
import time
from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from agent.capture.reading import signature

# This many of the newest arrivals go first, in their order. The rest are backlog.
FRESH_KEPT = 8


@dataclass(eq=False)
class QueuedFile:
    path: str
    at_start: bool = False  # it was there when the daemon started
    announced: bool = False  # by a close or a rename
    state: Literal["queued", "taken", "deferred"] = "queued"
    in_backlog: bool = False  # when it was taken
    again: bool = False  # it was announced while taken
    due: float = 0.0
    signature: str = ""
    since: float = 0.0  # when that signature was first seen
    age: float = 0.0  # how old the file system then said the change was

    def note_status(self, status: os.stat_result) -> None:
        if signature(status) != self.signature:
            if self.signature:
                self.at_start = self.announced = False
            self.age = 0 if self.signature else max(0, time.time() - status.st_ctime)
            self.signature, self.since = signature(status), time.monotonic()

    def quiet_for(self) -> float:
        return time.monotonic() - self.since + self.age

    def stuck_for(self) -> float:
        """As `quiet_for`, but without trusting a share's clock about a file that has just come."""
        return self.quiet_for() - (0 if self.at_start else self.age)


class CaptureQueue:
    """A path is with one worker at a time, until `finish` or `defer`."""

    def __init__(self, recorded: dict[str, str], suspects: Container[str] = ()) -> None:
        self._recorded = recorded
        self._suspects = suspects
        self._queued_files: dict[str, QueuedFile] = {}
        self._fresh: deque[QueuedFile] = deque()
        self._backlog: deque[QueuedFile] = deque()
        self._timers: list[tuple[float, str]] = []
        self._taken: set[str] = set()
        self._closed = False
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._queued_files)

    @property
    def has_queue(self) -> bool:
        return bool(self._fresh or self._backlog)

    def has_recorded(self, path: str) -> bool:
        return path in self._recorded

    def sighted(self, path: str, current: str | None = None, *, at_start: bool = False) -> None:
        """A file exists, with the signature `current` if that is known."""
        if current is not None and self._recorded.get(path) == current:
            return
        with self._changed:
            if path not in self._queued_files:
                self._enqueue(QueuedFile(path, at_start))

    def announced(self, path: str) -> None:
        """A file was closed or renamed into place, so it needs no quiet period."""
        with self._changed:
            queued = self._queued_files.get(path)
            if queued is None or queued.state == "deferred":
                self._enqueue(QueuedFile(path, announced=True))
            elif queued.state == "taken":
                queued.again = True
            else:
                queued.announced, queued.signature = True, ""

    def take(self) -> QueuedFile | None:
        """Waits for the next file. None once the queue is closed."""
        with self._changed:
            while not self._closed:
                self._release_due()
                queue = self._fresh or self._backlog
                if queue and self._may_start(queue[0].path):
                    return self._take_from(queue)
                self._changed.wait(self._timers[0][0] - time.monotonic() if self._timers else None)
            return None

    def take_with(self, first: QueuedFile) -> QueuedFile | None:
        """More of the backlog, to share a batch with `first`. A new capture waits for none."""
        with self._changed:
            if self._closed or self._fresh or not (first.in_backlog and self._backlog):
                return None
            alone = not self._may_start(self._backlog[0].path)
            return None if alone else self._take_from(self._backlog)

    def defer(self, queued: QueuedFile, delay_s: float) -> None:
        with self._changed:
            if not self._release(queued):
                queued.state, queued.due = "deferred", time.monotonic() + delay_s
                heapq.heappush(self._timers, (queued.due, queued.path))

    def finish(self, queued: QueuedFile, recorded: str | None = None) -> None:
        """`recorded` is the signature in the file index, or None for a file that has gone."""
        with self._changed:
            if recorded is not None:
                self._recorded[queued.path] = recorded
            if not self._release(queued):
                del self._queued_files[queued.path]

    def forget(self, paths: list[str]) -> None:
        for path in paths:
            self._recorded.pop(path, None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _take_from(self, queue: deque[QueuedFile]) -> QueuedFile:
        queued = queue.popleft()
        queued.state, queued.in_backlog = "taken", queue is self._backlog
        self._taken.add(queued.path)
        return queued

    def _may_start(self, path: str) -> bool:
        """A file that was in flight at a crash runs alone, so that no other shares the blame."""
        if not self._suspects or not self._taken:
            return True
        return not any(other in self._suspects for other in (path, *self._taken))

    def _release(self, queued: QueuedFile) -> bool:
        self._taken.remove(queued.path)
        if queued.again:
            self._enqueue(QueuedFile(queued.path, announced=True))
        self._changed.notify_all()
        return queued.again

    def _enqueue(self, queued: QueuedFile) -> None:
        queued.state = "queued"
        self._queued_files[queued.path] = queued
        (self._backlog if queued.at_start else self._fresh).append(queued)
        if len(self._fresh) > FRESH_KEPT:
            self._backlog.appendleft(self._fresh.popleft())
        self._changed.notify()

    def _release_due(self) -> None:
        while self._timers and self._timers[0][0] <= time.monotonic():
            due, path = heapq.heappop(self._timers)
            queued = self._queued_files.get(path)
            if queued and queued.state == "deferred" and queued.due == due:
                self._enqueue(queued)
