"""Moving the outbox over one connection. A message leaves it only when it has surely arrived."""

import time

from agent.mqtt.link import Link
from agent.store.outbox import Outbox, Parcel

WINDOW = 100
ECHO_S = 10
SUSPECTED_LIMIT_S = 30
NO_SUBSCRIBERS = 0x10


class Courier:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._in_flight: dict[int, Parcel] = {}
        self._unechoed: dict[tuple[str, bytes], tuple[Parcel, float]] = {}
        self._suspects: set[int] = set()
        self._delivered: list[int] = []
        self._refused: dict[int, str] = {}
        self._largest_accepted = 0
        self._suspected_limit = 0, 0.0, ""  # a size, until when, and why
        self.wants_echo = False
        self.delivered = 0
        self.unheard = 0

    def send(self, link: Link) -> bool:
        """Fill the window. True if there may be more to send without waiting for the broker."""
        # After a broken connection, messages go singly until the one that broke it is known.
        window = 1 if self._suspects else max(1, min(WINDOW, link.receive_maximum - 2))
        busy = {parcel.position for parcel in self._in_flight.values()}
        busy |= {parcel.position for parcel, _ in self._unechoed.values()}
        if len(busy) > window // 2:
            return False
        parcels = self._outbox.next(window - len(busy), busy)
        for parcel in parcels:
            if parcel.position not in self._suspects:
                self._suspects.clear()
            if cause := link.too_large(parcel.topic, parcel.payload) or self._risky(parcel):
                self._refused[parcel.position] = cause
                continue
            self._in_flight[link.publish(parcel.topic, parcel.payload)] = parcel
            if self.wants_echo:
                self._unechoed[parcel.topic, parcel.payload] = parcel, time.monotonic() + ECHO_S
        return bool(self._refused)

    def echoed(self, topic: str, payload: bytes) -> None:
        if waiting := self._unechoed.pop((topic, payload), None):
            self._delivered.append(waiting[0].position)

    def settle(self, link: Link) -> None:
        for mid, reason in link.acks:
            if parcel := self._in_flight.pop(mid, None):
                self._suspects.discard(parcel.position)
                self._largest_accepted = max(self._largest_accepted, len(parcel.payload))
                if reason.is_failure:
                    self._refused[parcel.position] = f"the broker refused a message: {reason}"
                elif not self.wants_echo:
                    self._delivered.append(parcel.position)
                    self.unheard += reason.value == NO_SUBSCRIBERS
        link.acks.clear()
        for key, (parcel, deadline) in list(self._unechoed.items()):
            if deadline < time.monotonic():
                del self._unechoed[key]
                self._refused[parcel.position] = (
                    "the MQTT 3.1.1 broker did not pass a message back, so it may have denied it"
                )
        self._outbox.settle(self._delivered, self._refused)
        self.delivered += len(self._delivered)
        self._delivered, self._refused = [], {}

    def connection_lost(self, link: Link, cause: str) -> None:
        self.settle(link)
        lost = {parcel.position for parcel in self._in_flight.values()}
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
        self._unechoed.clear()

    def _risky(self, parcel: Parcel) -> str:
        """Under a limit that the broker does not declare, each large message costs a connection."""
        size, until, cause = self._suspected_limit
        return cause if len(parcel.payload) >= size and time.monotonic() < until else ""
