"""The latest revision of every result, kept as the very message that is published."""

import time
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeVar

from agent.messages.schema import CellMessage, Numbered, StationId
from agent.store.database import Database
from agent.store.outbox import FRESH

Stored = TypeVar("Stored", bound=Numbered)


def scope_of(case_id: str | None, loose_id: str) -> str:
    """What is kept or dropped as one: a case, or else something that belongs to none."""
    return f"case:{case_id}" if case_id is not None else f"loose:{loose_id}"


class MessageStore:
    """Writing needs an open transaction, which also puts the message in the outbox."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.stream: str = database.value("SELECT id FROM stream")

    @property
    def last_seq(self) -> int:
        return self._database.value("SELECT last_seq FROM stream")

    def append(
        self, message: Numbered, scope: str, *, image: bytes | None = None, due: float = FRESH
    ) -> None:
        """Drops the revision that this one supersedes, so that revisions can only rise."""
        message.stream, message.seq = self.stream, self.last_seq + 1
        self._database.execute("UPDATE stream SET last_seq = ?", (message.seq,))
        origin = StationId(message.site, message.station)
        pending = isinstance(message, CellMessage) and message.review
        parts = [(message.kind, origin.topic(message.kind), message.encode())]
        if image is not None:
            parts.append(("image", origin.topic(f"image/{message.id}"), image))
        for kind, topic, payload in parts:
            position = self._database.execute(
                "INSERT OR REPLACE INTO messages"
                " (seq, kind, key, scope, stored, pending, topic, payload)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    message.seq,
                    kind,
                    message.key,
                    scope,
                    time.time(),
                    pending and kind != "image",
                    topic,
                    payload,
                ),
            ).lastrowid
            self._database.execute(
                "INSERT INTO outbox (position, due) VALUES (?, ?)", (position, due)
            )

    def find(self, model: type[Stored], key: str) -> Stored | None:
        payload = self._payload(model.kind, key)
        return model.model_validate_json(payload) if payload else None

    def gone(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The runs of numbers, reaching into this range, whose messages are no longer held."""
        held = "SELECT seq FROM messages WHERE +kind != 'image' AND seq"
        last = min(last, self.last_seq)
        before = self._database.value(f"{held} < ? ORDER BY seq DESC LIMIT 1", (first,)) or 0
        rows = self._database.execute(f"{held} BETWEEN ? AND ? ORDER BY seq", (first, last))
        for start, end in pairwise([before, *(seq for (seq,) in rows), last + 1]):
            if end - start > 1:
                yield start + 1, end - 1

    def image(self, cell_id: str) -> bytes | None:
        return self._payload("image", cell_id)

    def in_case(self, model: type[Stored], case_id: str) -> Iterator[Stored]:
        rows = self._database.execute(
            "SELECT payload FROM messages WHERE scope = ? AND +kind = ? ORDER BY position",
            (scope_of(case_id, ""), model.kind),
        )
        return (model.model_validate_json(payload) for (payload,) in rows.fetchall())

    def _payload(self, kind: str, key: str) -> bytes | None:
        return self._database.value(
            "SELECT payload FROM messages WHERE kind = ? AND key = ?", (kind, key)
        )
