"""Which of a station's numbered messages have not arrived. Writing needs an open transaction."""

from agent.store.database import Database

Range = tuple[int, int]


class Gaps:
    def __init__(self, database: Database) -> None:
        self._database = database

    def expect(self, source: int, last_seq: int) -> None:
        """The station has issued every number up to this one."""
        known = self._database.value("SELECT last_seq FROM sources WHERE id = ?", (source,))
        if last_seq > known:
            self._database.execute(
                "UPDATE sources SET last_seq = ? WHERE id = ?", (last_seq, source)
            )
            self._open(source, known + 1, last_seq)

    def close(self, source: int, first: int, last: int) -> None:
        rows = self._database.execute(
            "SELECT first, last FROM gaps WHERE source = ? AND last >= ? ORDER BY last LIMIT ?",
            (source, first, last - first + 1),
        )
        for start, end in rows.fetchall():
            if start > last:
                break
            self._database.execute("DELETE FROM gaps WHERE source = ? AND last = ?", (source, end))
            self._open(source, start, first - 1)
            self._open(source, last + 1, end)

    def give_up(self, source: int, first: int, last: int) -> None:
        """The station no longer holds these."""
        self.close(source, first, last)
        self._database.execute(
            "DELETE FROM awaited_images WHERE source = ? AND seq BETWEEN ? AND ?",
            (source, first, last),
        )

    def newest(self, source: int, limit: int) -> list[Range]:
        """At most `limit` numbers whose message or image is missing."""
        rows = self._database.execute(
            "SELECT first, last FROM gaps WHERE source = ?1"
            " UNION ALL SELECT seq, seq FROM awaited_images WHERE source = ?1"
            " ORDER BY 2 DESC LIMIT ?2",
            (source, limit),
        )
        ranges = []
        for first, last in rows.fetchall():
            if limit > 0:
                ranges.append((max(first, last - limit + 1), last))
                limit -= last - first + 1
        return ranges

    def count(self, source: int) -> int:
        return self._database.value(
            "SELECT (SELECT coalesce(sum(last - first + 1), 0) FROM gaps WHERE source = ?1)"
            " + (SELECT count(*) FROM awaited_images WHERE source = ?1)",
            (source,),
        )

    def _open(self, source: int, first: int, last: int) -> None:
        if first <= last:
            self._database.execute("INSERT INTO gaps VALUES (?, ?, ?)", (source, first, last))
