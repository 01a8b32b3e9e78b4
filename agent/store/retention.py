"""Bounding the store without dropping anything undelivered or unreviewed."""

import os
from collections.abc import Container, Iterator

from agent.config.retention import RetentionSettings
from agent.store.database import Database

DAY_S = 86_400

_DROPPABLE = """
    SELECT scope, max(stored) AS latest FROM messages {only} GROUP BY scope
    HAVING max(pending) = 0 AND max(position IN (SELECT position FROM outbox)) = 0
        AND scope NOT IN (SELECT 'case:' || case_id FROM cases WHERE state = 'open')
    ORDER BY latest
"""


def prune(database: Database, settings: RetentionSettings, now: float) -> Iterator[str]:
    """Drop whole cases, oldest first, yielding after each so that the caller can stop.

    A case's own row stays: a late capture must still raise its revision and add to its count.
    """

    def may_stay(stored: float) -> bool:
        return stored > now - settings.days * DAY_S and database.used_mb() <= settings.max_mb

    if may_stay(database.value("SELECT stored FROM messages ORDER BY position LIMIT 1") or now):
        return
    for scope, latest in database.execute(_DROPPABLE.format(only="")).fetchall():
        if may_stay(latest):
            break
        with database.transaction(durable=False):
            # Asked again, because a capture or a replay may have come since the list was made.
            still = database.execute(_DROPPABLE.format(only="WHERE scope = ?"), (scope,))
            if still.fetchall() == [(scope, latest)]:
                database.execute("DELETE FROM messages WHERE scope = ?", (scope,))
                database.execute("DELETE FROM views WHERE scope = ?", (scope,))
                database.execute("DELETE FROM scales WHERE scope = ?", (scope,))
                if scope.startswith("case:"):
                    case_id = scope.removeprefix("case:")
                    database.execute("DELETE FROM verified_labels WHERE case_id = ?", (case_id,))
                database.execute("PRAGMA incremental_vacuum").fetchall()
        yield scope


def forget_files(
    database: Database, present: Container[str], settings: RetentionSettings, now: float
) -> list[str]:
    """Forget files that have been gone for the whole retention period, and return them.

    Any sooner, and a share that came back would have its captures counted again.
    """
    rows = database.execute("SELECT path, missing_since IS NULL FROM files")
    changed = [
        (now if was_there else None, path)
        for path, was_there in rows
        if was_there != (os.fsdecode(path) in present)
    ]
    with database.transaction(durable=False):
        database.execute_many("UPDATE files SET missing_since = ? WHERE path = ?", changed)
        gone = database.execute(
            "SELECT path FROM files WHERE missing_since < ?", (now - settings.days * DAY_S,)
        ).fetchall()
        database.execute_many("DELETE FROM files WHERE path = ?", gone)
        if gone:
            database.execute(
                "DELETE FROM captures WHERE path NOT IN (SELECT path FROM files)"
                " AND id NOT IN (SELECT key FROM messages WHERE kind = 'capture')"
            )
    return [os.fsdecode(path) for (path,) in gone]
