"""The dashboard's cases, for export."""

from collections.abc import Iterator

from agent.dashboard.views import Views
from agent.export.record import CaseRecord
from agent.store.database import Database


def dashboard_records(database: Database, names: tuple[str | None, ...]) -> Iterator[CaseRecord]:
    rows = database.execute(
        "SELECT number FROM cases WHERE ?1 IS NULL OR case_id IN (?1, ?2) ORDER BY case_id", names
    )
    views = Views(database)
    return (views.record(number) for (number,) in rows)
