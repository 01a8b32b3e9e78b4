"""Threads that cannot die unnoticed, and telling systemd how the daemon fares."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress


class ThreadSupervisor:
    """The first exception of any thread sets `alarm`, and `check` raises it."""

    def __init__(self) -> None:
        self.alarm = threading.Event()
        self._failures: list[BaseException] = []

    def start(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._failures.append(error)
                self.alarm.set()

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread

    def check(self) -> None:
        if self._failures:
            raise self._failures[0]


def join_all(threads: Iterable[threading.Thread], patience_s: float) -> bool:
    deadline = time.monotonic() + patience_s
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
        if thread.is_alive():
            return False
    return True


def notify_systemd(news: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            abstract = address.startswith("@")
            sender.sendto(
                news.encode(), socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address
            )
