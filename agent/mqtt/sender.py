"""Moving the outbox over one connection. A message leaves it only when it has surely arrived."""

import time

from agent.mqtt.connection import BrokerUnavailable, MqttConnection
from agent.store.outbox import Outbox, OutboxMessage

WINDOW = 100
ECHO_S = 10
ACKNOWLEDGEMENT_S = 20
SUSPECTED_LIMIT_S = 30
NO_SUBSCRIBERS = 0x10


class OutboxSender:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._in_flight: dict[int, OutboxMessage] = {}
        self._sent_at: dict[int, float] = {}  # of those in flight, oldest first
        self._window = WINDOW
        self._unechoed: dict[tuple[str, bytes], tuple[OutboxMessage, float]] = {}
        self._suspects: set[int] = set()
        self._delivered: list[int] = []
        self._refused: dict[int, str] = {}
        self._largest_accepted = 0
        self._suspected_limit = 0, 0.0, ""  # a size, until when, and why
        self.wants_echo = False
        self.delivered = 0
        self.unheard = 0

    def send(self, connection: MqttConnection) -> bool:
        """Fill the window. True if there may be more to send without waiting for the broker."""
        # After a broken connection, messages go singly until the one that broke it is known.
        window = 1 if self._suspects else max(1, min(self._window, connection.receive_maximum - 2))
        busy = {message.position for message in self._in_flight.values()}
        busy |= {message.position for message, _ in self._unechoed.values()}
        if len(busy) > window // 2:
            return False
        messages = self._outbox.next(window - len(busy), busy)
        for message in messages:
            if message.position not in self._suspects:
                self._suspects.clear()
            if cause := connection.too_large(message.topic, message.payload) or self._risky(
                message
            ):
                self._refused[message.position] = cause
                continue
            mid = connection.publish(message.topic, message.payload)
            self._in_flight[mid], self._sent_at[mid] = message, time.monotonic()
            if self.wants_echo:
                self._unechoed[message.topic, message.payload] = message, time.monotonic() + ECHO_S
        return bool(self._refused)

    def echoed(self, topic: str, payload: bytes) -> None:
        if waiting := self._unechoed.pop((topic, payload), None):
            self._delivered.append(waiting[0].position)

    def settle(self, connection: MqttConnection) -> None:
        for mid, reason in connection.acks:
            if message := self._in_flight.pop(mid, None):
                del self._sent_at[mid]
                self._suspects.discard(message.position)
                self._largest_accepted = max(self._largest_accepted, len(message.payload))
                if reason.is_failure:
                    self._refused[message.position] = f"the broker refused a message: {reason}"
                elif not self.wants_echo:
                    self._delivered.append(message.position)
                    self.unheard += reason.value == NO_SUBSCRIBERS
        connection.acks.clear()
        for key, (message, deadline) in list(self._unechoed.items()):
            if deadline < time.monotonic():
                del self._unechoed[key]
                self._refused[message.position] = (
                    "the MQTT 3.1.1 broker did not pass a message back, so it may have denied it"
                )
        self._outbox.settle(self._delivered, self._refused)
        self.delivered += len(self._delivered)
        self._delivered, self._refused = [], {}

    def require_acknowledgements(self) -> None:
        """A broker that throttles may stay connected, and never acknowledge what it dropped."""
        oldest = next(iter(self._sent_at.values()), None)
        if oldest and time.monotonic() - oldest > ACKNOWLEDGEMENT_S:
            # These are not to blame, so they go again as they are, but fewer at a time.
            self._in_flight.clear()
            self._window = max(1, self._window // 2)
            raise BrokerUnavailable(
                f"the broker has not acknowledged a message in {ACKNOWLEDGEMENT_S} s; "
                "it may be limiting this station's rate"
            )

    def connection_lost(self, connection: MqttConnection, cause: str) -> None:
        self.settle(connection)
        lost = {message.position for message in self._in_flight.values()}
        if len(lost) == 1 and lost <= self._suspects:
            size = len(next(iter(self._in_flight.values())).payload)
            cause += f" (at a message of {size} bytes, which may be too large, or denied)"
            self._outbox.settle((), dict.fromkeys(lost, cause))
            self._suspects -= lost
            if size > self._largest_accepted:
                self._suspected_limit = size, time.monotonic() + SUSPECTED_LIMIT_S, cause
        else:
            self._suspects |= lost
        self._in_flight.clear()
        self._sent_at.clear()
        self._unechoed.clear()

    def _risky(self, message: OutboxMessage) -> str:
        """Under a limit that the broker does not declare, each large message costs a connection."""
        size, until, cause = self._suspected_limit
        return cause if len(message.payload) >= size and time.monotonic() < until else ""
