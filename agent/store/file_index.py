"""Which files have been seen, and what became of each."""

import os
from dataclasses import dataclass

from agent.messages.schema import CaptureStatus
from agent.store.database import Database


@dataclass(frozen=True)
class CaptureEntry:
    id: str
    scope: str
    digest: str
    status: CaptureStatus
    reason: str
    revision: int
    cells: int  # how many cell ids this capture has ever issued
    bands: bytes


class FileIndex:
    """Paths are relative to the watched folder. Writing needs an open transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def signatures(self) -> dict[str, str]:
        rows = self._database.execute("SELECT path, signature FROM files")
        return {os.fsdecode(path): signature for path, signature in rows}

    def latest(self, path: str) -> CaptureEntry | None:
        rows = self._database.execute(
            "SELECT id, scope, digest, status, reason, revision, cells, bands"
            " FROM files JOIN captures ON id = capture_id WHERE files.path = ?",
            (os.fsencode(path),),
        ).fetchall()
        return CaptureEntry(*rows[0]) if rows else None

    def original(self, scope: str, digest: str) -> str | None:
        """The id of the capture that has already brought this content to this scope."""
        return self._database.value(
            "SELECT id FROM captures WHERE scope = ? AND digest = ? AND status = 'done' LIMIT 1",
            (scope, digest),
        )

    def enter(self, path: str, signature: str, entry: CaptureEntry) -> None:
        stored = os.fsencode(path)
        self._database.execute(
            "INSERT OR REPLACE INTO captures"
            " (path, id, scope, digest, status, reason, revision, cells, bands)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (stored, *vars(entry).values()),
        )
        self._database.execute(
            "INSERT OR REPLACE INTO files VALUES (?, ?, ?, NULL)", (stored, signature, entry.id)
        )
        self._database.execute("DELETE FROM strikes WHERE path = ?", (stored,))

    def record_crash(self, paths: list[str]) -> dict[str, int]:
        """These files were in flight when the process died. Returns every file's count."""
        self._database.execute_many(
            "INSERT INTO strikes VALUES (?, 1) ON CONFLICT (path) DO UPDATE SET count = count + 1",
            [(os.fsencode(path),) for path in paths],
        )
        rows = self._database.execute("SELECT path, count FROM strikes")
        return {os.fsdecode(path): count for path, count in rows}

    def keep_view(self, capture_id: str, scope: str, view: bytes) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO views VALUES (?, ?, ?)", (capture_id, scope, view)
        )

    def views(self, scope: str, limit: int) -> list[bytes]:
        """The latest views of a case, oldest first."""
        rows = self._database.execute(
            "SELECT view FROM views WHERE scope = ? ORDER BY rowid DESC LIMIT ?", (scope, limit)
        )
        return [view for (view,) in rows][::-1]
