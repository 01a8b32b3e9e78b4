"""Staying connected to a broker: the one loop that station and dashboard share."""

import logging
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress

from agent.mqtt.connection import BrokerUnavailable, MqttConnection

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.1
LONGEST_RETRY_S = 5.0


class ReconnectingClient(ABC):
    """`run` is one thread's whole work. Any other thread may call `wake`."""

    during_outage = "trying again"  # for the log

    def __init__(self) -> None:
        self.problem = ""
        self.heartbeat = time.monotonic()
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)

    def wake(self) -> None:
        """There is something to send, or it is time to stop."""
        with suppress(BlockingIOError):
            self._waker.send(b"!")

    def run(self, stop: threading.Event) -> None:
        """Reconnects with exponential backoff, which a session that lasted or delivered resets."""
        pause = 0.0
        while not stop.wait(pause):
            self.heartbeat = began = time.monotonic()
            delivered = self.delivered
            try:
                self._session(stop)
            except BrokerUnavailable as error:
                if str(error) != self.problem:
                    log.warning("%s; %s", error, self.during_outage)
                self.problem = str(error)
            useful = self.delivered > delivered or time.monotonic() - began > LONGEST_RETRY_S
            pause = FIRST_RETRY_S if useful else min(2 * pause + FIRST_RETRY_S, LONGEST_RETRY_S)

    def close(self) -> None:
        self._wakeup.close()
        self._waker.close()

    @property
    def delivered(self) -> int:
        return 0

    @abstractmethod
    def _session(self, stop: threading.Event) -> None:
        """Connect, and work until `stop` or `BrokerUnavailable`."""

    def _poll(self, connection: MqttConnection, timeout_s: float) -> None:
        self.heartbeat = time.monotonic()
        connection.poll(timeout_s, self._wakeup)
        with suppress(BlockingIOError):
            self._wakeup.recv(4096, socket.MSG_DONTWAIT)
