"""Staying connected: the outbox, status and statistics go out, and commands come in."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from agent.errors import UserError
from agent.messages import Message, Origin, StatsMessage, StatusMessage
from agent.mqtt.courier import Courier
from agent.mqtt.link import Dialler, Link, LinkDown
from agent.store.outbox import Outbox

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.1
LONGEST_RETRY_S = 5.0
GOODBYE_S = 3.0


class Station(Protocol):
    """What the publisher needs of a running daemon."""

    origin: Origin

    def status(self, online: bool) -> StatusMessage: ...
    def stats(self) -> StatsMessage: ...
    def obey(self, payload: bytes) -> None: ...


class Publisher:
    """Without a `station` it only delivers the outbox."""

    def __init__(
        self, dialler: Dialler, outbox: Outbox, client_id: str, station: Station | None = None
    ) -> None:
        self.courier = Courier(outbox)
        self.connected = False
        self.problem = ""
        self.heartbeat = time.monotonic()
        self._dialler = dialler
        self._outbox = outbox
        self._client_id = client_id
        self._station = station
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._said: dict[str, object] = {}
        self._stats_due = self._status_due = 0.0

    def wake(self) -> None:
        """Tell the publishing thread that the outbox has grown, or that it should stop."""
        with suppress(BlockingIOError):
            self._bell_push.send(b"!")

    def run(self, stop: threading.Event) -> None:
        self._outbox.forgive()
        pause = 0.0
        while not stop.wait(pause):
            self.heartbeat = began = time.monotonic()
            settled = self.courier.delivered
            try:
                self._session(stop)
            except LinkDown as error:
                if str(error) != self.problem:
                    log.warning("%s; results wait in the outbox", error)
                self.problem = str(error)
            useful = self.courier.delivered > settled or time.monotonic() - began > GOODBYE_S
            pause = FIRST_RETRY_S if useful else min(2 * pause + FIRST_RETRY_S, LONGEST_RETRY_S)

    def cause(self) -> str:
        """Why messages are waiting, if anything is wrong."""
        return self.problem or self._outbox.backlog().cause

    def flush(self, pause: Callable[[float], bool]) -> None:
        """Wait, on another thread, for an empty outbox, or until `pause` returns True."""
        self.wake()
        delivered, since = self.courier.delivered, time.monotonic()
        while not self._outbox.is_empty() and not pause(0.01):
            if self.courier.delivered > delivered:
                delivered, since = self.courier.delivered, time.monotonic()
            elif time.monotonic() - since > self._dialler.settings.drain_s:
                raise UserError(
                    f"{self._outbox.backlog().messages} messages are not delivered and stay in "
                    f"the outbox for the next run: {self.cause() or 'the broker does not answer'}"
                )

    def close(self) -> None:
        self._bell.close()
        self._bell_push.close()

    def _session(self, stop: threading.Event) -> None:
        station = self._station
        will = (station.origin.topic("status"), station.status(False).encode()) if station else None
        link = self._dialler.connect(self._client_id, will=will, persistent=station is not None)
        try:
            log.info("connected to %s", self._dialler.address)
            self._begin(link)
            while not stop.is_set():
                self._announce(link)
                self._exchange(link, 1.0)
            self._say_goodbye(link)
        except LinkDown as error:
            self.courier.connection_lost(link, str(error))
            raise
        finally:
            self.connected = False
            link.drop()

    def _begin(self, link: Link) -> None:
        self.connected, self.problem, self._said = True, "", {}
        self._stats_due = self._status_due = 0.0
        # MQTT 3.1.1 acknowledges a denied message like any other; only its return proves it.
        self.courier.wants_echo = not link.version_5 and self._dialler.settings.protocol == "auto"
        if self.courier.wants_echo:
            for topic in self._outbox.stations():
                link.subscribe(f"{topic}/#")
        if self._station and (self.courier.wants_echo or self._dialler.settings.commands):
            link.subscribe(
                self._station.origin.topic("#" if self.courier.wants_echo else "command")
            )

    def _exchange(self, link: Link, patience_s: float) -> None:
        self.heartbeat = time.monotonic()
        more = self.courier.send(link)
        link.poll(0 if more else patience_s, self._bell)
        with suppress(BlockingIOError):
            self._bell.recv(4096, socket.MSG_DONTWAIT)
        for message in link.received:
            station, payload = self._station, bytes(message.payload)
            self.courier.echoed(message.topic, payload)
            # A retained command would be obeyed again at every connection.
            if station and message.topic == station.origin.topic("command") and not message.retain:
                station.obey(payload)
            link.acknowledge(message)
        link.received.clear()
        self.courier.settle(link)

    def _announce(self, link: Link) -> None:
        now = time.monotonic()
        if self._station is None or now < min(self._status_due, self._stats_due):
            return
        self._status_due = now + 1
        status = self._station.status(True)
        if (said := status.model_dump(exclude={"id", "time"})) != self._said:
            self._said = said
            self._tell(link, status)
        if now >= self._stats_due:
            self._stats_due = now + self._dialler.settings.stats_s
            self._tell(link, self._station.stats())

    def _tell(self, link: Link, message: Message) -> int | None:
        """Send news that is not worth storing, because the next will replace it."""
        topic, payload = Origin(message.site, message.station).topic(message.kind), message.encode()
        if link.too_large(topic, payload):
            return None
        return link.publish(topic, payload, retain=isinstance(message, StatusMessage))

    def _say_goodbye(self, link: Link) -> None:
        deadline = time.monotonic() + GOODBYE_S
        while not self._outbox.is_empty() and time.monotonic() < deadline:
            self._exchange(link, 0.05)
        if self._station:
            self._tell(link, self._station.stats())
            last = self._tell(link, self._station.status(False))
            deadline = time.monotonic() + GOODBYE_S
            while last not in (None, *(mid for mid, _ in link.acks)):
                if time.monotonic() > deadline:
                    return  # the will says it instead
                link.poll(0.05)
        self.courier.settle(link)
        link.close()
