"""The dashboard's connection: results come in; reviews and requests for replay go out."""

import logging
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass

from agent.dashboard.archive import Archive
from agent.dashboard.gaps import Gaps, Range
from agent.messages import Message, Origin, Replay, ReplyMessage, StatsMessage
from agent.mqtt.link import Dialler, Link, LinkDown
from agent.store.database import Database

log = logging.getLogger(__name__)

BATCH = 200
# With their images, this many fit in the 1,000 messages that Mosquitto queues by default.
REPLAYED_AT_ONCE = 400
FIRST_WAIT_S = 2.0
LONGEST_WAIT_S = 600.0
LONGEST_RETRY_S = 5.0


@dataclass
class _Asked:
    id: str
    ranges: list[Range]
    wait_s: float
    time: float


class Listener:
    def __init__(self, dialler: Dialler, database: Database) -> None:
        self.broker = str(dialler.address)
        self.problem = "connecting"
        self.subscribed = threading.Event()
        self.heartbeat = time.monotonic()
        self._dialler = dialler
        self._database = database
        self._archive, self._gaps = Archive(database), Gaps(database)
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._asked: dict[int, _Asked] = {}
        self._sent = 0  # the position of the latest request that went out

    def wake(self) -> None:
        """There is a new request to send, or it is time to stop."""
        with suppress(BlockingIOError):
            self._bell_push.send(b"!")

    def run(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            self.heartbeat = began = time.monotonic()
            try:
                self._session(stop)
            except LinkDown as error:
                if str(error) != self.problem:
                    log.warning("%s; trying again", error)
                self.problem = str(error)
            lasted = time.monotonic() - began > LONGEST_RETRY_S
            pause = 0.1 if lasted else min(2 * pause + 0.1, LONGEST_RETRY_S)

    def close(self) -> None:
        self._bell.close()
        self._bell_push.close()

    def _session(self, stop: threading.Event) -> None:
        client_id = self._database.value("SELECT client_id FROM identity")
        link = self._dialler.connect(client_id, persistent=True)
        try:
            with self._database.transaction(durable=False):
                self._archive.forget_who_is_online()
            link.subscribe("wbc/v1/#")
            self.problem, self._sent, self._asked = "", 0, {}
            while not stop.is_set():
                self.heartbeat = time.monotonic()
                self._send_requests(link)
                link.poll(1.0, self._bell)
                with suppress(BlockingIOError):
                    self._bell.recv(4096, socket.MSG_DONTWAIT)
                self._receive(link)
                if any(answer.is_failure for answer in link.subscriptions):
                    raise LinkDown(f"{self.broker} does not let the dashboard read wbc/v1/#")
                if link.subscriptions:
                    self.subscribed.set()
                for _, reason in link.acks:
                    if reason.is_failure:
                        log.warning("the broker refused a command: %s", reason)
                link.acks.clear()
        finally:
            link.close()

    def _receive(self, link: Link) -> None:
        count = 0
        while count < len(link.received) < BATCH:
            count = len(link.received)
            link.poll(0)
        if not link.received:
            return
        # What a power cut undoes shows as a gap, and is replayed.
        with self._database.transaction(durable=False):
            filed = [self._archive.file(each.topic, bytes(each.payload)) for each in link.received]
        for each in link.received:
            link.acknowledge(each)
        link.received.clear()
        for source, message in filter(None, filed):
            self._react(link, source, message)

    def _react(self, link: Link, source: int, message: Message) -> None:
        origin, asked = Origin(message.site, message.station), self._asked.get(source)
        if isinstance(message, StatsMessage):
            self._send_requests(link, again_to=origin.topic("command"))
        # While the station has a backlog, what is missing may be on its way.
        caught_up = isinstance(message, StatsMessage) and message.backlog <= message.refused
        answered = isinstance(message, ReplyMessage) and asked and asked.id == message.command_id
        if caught_up or answered:
            self._ask_for_replay(link, source, origin, message.stream, answered=bool(answered))

    def _ask_for_replay(
        self, link: Link, source: int, origin: Origin, stream: str, *, answered: bool
    ) -> None:
        """One batch at a time, and less and less often while asking brings nothing."""
        ranges, asked = self._gaps.newest(source, REPLAYED_AT_ONCE), self._asked.get(source)
        if not ranges:
            self._asked.pop(source, None)
            return
        in_vain = asked is not None and asked.ranges == ranges
        if asked and (in_vain or not answered) and time.monotonic() - asked.time < asked.wait_s:
            return
        wait_s = min(2 * asked.wait_s, LONGEST_WAIT_S) if asked and in_vain else FIRST_WAIT_S
        replay = Replay(id=uuid.uuid4().hex, command="replay", stream=stream, ranges=ranges)
        self._asked[source] = _Asked(replay.id, ranges, wait_s, time.monotonic())
        link.publish(origin.topic("command"), replay.model_dump_json().encode())

    def _send_requests(self, link: Link, again_to: str = "") -> None:
        """Only a station's reply settles a request, so each sign of life brings it again."""
        rows = self._database.execute(
            "SELECT position, topic, payload FROM requests"
            " WHERE ok IS NULL AND (position > ? OR topic = ?) ORDER BY position",
            (self._sent, again_to),
        )
        for position, topic, payload in rows.fetchall():
            self._sent = max(self._sent, position)
            link.publish(topic, payload.encode())
