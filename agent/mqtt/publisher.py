"""Staying connected: the outbox, status and statistics go out, and commands come in."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from agent.errors import UserError
from agent.messages.schema import Message, StationId, StatsMessage, StatusMessage
from agent.mqtt.client import ReconnectingClient
from agent.mqtt.connection import BrokerUnavailable, Connector, MqttConnection
from agent.mqtt.sender import OutboxSender
from agent.store.outbox import Outbox

log = logging.getLogger(__name__)

GOODBYE_S = 3.0


class Station(Protocol):
    """What the publisher needs of a running daemon."""

    origin: StationId

    def status(self, online: bool) -> StatusMessage: ...
    def stats(self) -> StatsMessage: ...
    def handle(self, payload: bytes) -> None: ...


class Publisher(ReconnectingClient):
    """Without a `station` it only delivers the outbox."""

    during_outage = "results wait in the outbox"

    def __init__(
        self, connector: Connector, outbox: Outbox, client_id: str, station: Station | None = None
    ) -> None:
        super().__init__()
        self.sender = OutboxSender(outbox)
        self.connected = False
        self._connector = connector
        self._outbox = outbox
        self._client_id = client_id
        self._station = station
        self._said: dict[str, object] = {}
        self._stats_due = self._status_due = 0.0

    @property
    def delivered(self) -> int:
        return self.sender.delivered

    def run(self, stop: threading.Event) -> None:
        self._outbox.retry_refused()
        super().run(stop)

    def cause(self) -> str:
        """Why messages are waiting, if anything is wrong."""
        return self.problem or self._outbox.backlog().cause

    def flush(self, pause: Callable[[float], bool]) -> None:
        """Wait, on another thread, for an empty outbox, or until `pause` returns True."""
        self.wake()
        delivered, since = self.sender.delivered, time.monotonic()
        while not self._outbox.is_empty() and not pause(0.01):
            if self.sender.delivered > delivered:
                delivered, since = self.sender.delivered, time.monotonic()
            elif time.monotonic() - since > self._connector.settings.drain_s:
                raise UserError(
                    f"{self._outbox.backlog().messages} messages are not delivered and stay in "
                    f"the outbox for the next run: {self.cause() or 'the broker does not answer'}"
                )

    def _session(self, stop: threading.Event) -> None:
        station = self._station
        will = (station.origin.topic("status"), station.status(False).encode()) if station else None
        connection = self._connector.connect(
            self._client_id, will=will, persistent=station is not None
        )
        try:
            log.info("connected to %s", self._connector.address)
            self._begin(connection)
            while not stop.is_set():
                self._announce(connection)
                self._exchange(connection, 1.0)
            self._say_goodbye(connection)
        except BrokerUnavailable as error:
            self.sender.connection_lost(connection, str(error))
            raise
        finally:
            self.connected = False
            connection.drop()

    def _begin(self, connection: MqttConnection) -> None:
        self.connected, self.problem, self._said = True, "", {}
        self._stats_due = self._status_due = 0.0
        # MQTT 3.1.1 acknowledges a denied message like any other; only its return proves it.
        self.sender.wants_echo = (
            not connection.version_5 and self._connector.settings.protocol == "auto"
        )
        if self.sender.wants_echo:
            for topic in self._outbox.stations():
                connection.subscribe(f"{topic}/#")
        if self._station and (self.sender.wants_echo or self._connector.settings.commands):
            connection.subscribe(
                self._station.origin.topic("#" if self.sender.wants_echo else "command")
            )

    def _exchange(self, connection: MqttConnection, patience_s: float) -> None:
        more = self.sender.send(connection)
        self._poll(connection, 0 if more else patience_s)
        for message in connection.received:
            station, payload = self._station, bytes(message.payload)
            self.sender.echoed(message.topic, payload)
            # A retained command would be carried out again at every connection.
            if station and message.topic == station.origin.topic("command") and not message.retain:
                station.handle(payload)
            connection.acknowledge(message)
        connection.received.clear()
        self.sender.settle(connection)
        self.sender.require_acknowledgements()

    def _announce(self, connection: MqttConnection) -> None:
        now = time.monotonic()
        if self._station is None or now < min(self._status_due, self._stats_due):
            return
        self._status_due = now + 1
        status = self._station.status(True)
        if (said := status.model_dump(exclude={"id", "time"})) != self._said:
            self._said = said
            self._tell(connection, status)
        if now >= self._stats_due:
            self._stats_due = now + self._connector.settings.stats_s
            self._tell(connection, self._station.stats())

    def _tell(self, connection: MqttConnection, message: Message) -> int | None:
        """Send news that is not worth storing, because the next will replace it."""
        topic, payload = (
            StationId(message.site, message.station).topic(message.kind),
            message.encode(),
        )
        if connection.too_large(topic, payload):
            return None
        return connection.publish(topic, payload, retain=isinstance(message, StatusMessage))

    def _say_goodbye(self, connection: MqttConnection) -> None:
        deadline = time.monotonic() + GOODBYE_S
        while not self._outbox.is_empty() and time.monotonic() < deadline:
            self._exchange(connection, 0.05)
        if self._station:
            self._tell(connection, self._station.stats())
            last = self._tell(connection, self._station.status(False))
            deadline = time.monotonic() + GOODBYE_S
            while last not in (None, *(mid for mid, _ in connection.acks)):
                if time.monotonic() > deadline:
                    return  # the will says it instead
                connection.poll(0.05)
        self.sender.settle(connection)
        connection.close()
