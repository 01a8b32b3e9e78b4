"""Finding the cases that a state folder holds, as a station's or as a dashboard's."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial

from agent.cases.naming import Namer, as_text
from agent.config import Config
from agent.dashboard.database import DashboardDatabase, dashboard_folder
from agent.dashboard.views import Views
from agent.errors import UserError
from agent.export.record import CaseRecord
from agent.messages import CaptureMessage, CaseMessage, CellMessage
from agent.store.database import Database
from agent.store.journal import Journal


@contextmanager
def stored_cases(
    config: Config,
    *,
    case_id: str | None = None,
    station: str | None = None,
    since: datetime | None = None,
    signed: bool = False,
    central: bool = False,
) -> Iterator[Iterator[CaseRecord]]:
    """The station's own cases, unless `central` is asked for or the folder has only those."""
    folder = dashboard_folder(config.state)
    has_central = (folder / DashboardDatabase.file).exists()
    central = central or (has_central and not (config.state / Database.file).exists())
    case_id = case_id and as_text(case_id)
    names = (case_id, case_id and Namer(config.cases).public(case_id))

    def is_wanted(record: CaseRecord) -> bool:
        case = record.case
        changed = datetime.fromisoformat(case.time.replace("Z", "+00:00"))
        return (
            station in (None, case.station, f"{case.site}/{case.station}")
            and (since is None or changed >= since.astimezone())
            and (case.is_final or not signed)
        )

    database = DashboardDatabase.existing(folder) if central else Database.existing(config.state)
    with closing(database):
        database.execute("BEGIN")  # one snapshot, so that a case and its cells agree
        records = filter(is_wanted, (_central if central else _own)(database, names))
        if case_id is None:
            yield records
            return
        found = list(records)
        if not found:
            raise UserError(f"there is no case {case_id!r} here, or the other options exclude it")
        if len(places := {f"{each.case.site}/{each.case.station}" for each in found}) > 1:
            raise UserError(
                f"several stations have a case {case_id!r}; choose with --station: "
                + ", ".join(map(repr, sorted(places)))
            )
        yield iter(found)


def _own(database: Database, names: tuple[str | None, ...]) -> Iterator[CaseRecord]:
    journal = Journal(database)
    rows = database.execute(
        "SELECT payload FROM messages WHERE kind = 'case' AND (?1 IS NULL OR key IN (?1, ?2))"
        " ORDER BY key",
        names,
    )
    for (payload,) in rows:
        case = CaseMessage.model_validate_json(payload)
        yield CaseRecord(
            case,
            partial(journal.in_case, CellMessage, case.case_id),
            partial(journal.in_case, CaptureMessage, case.case_id),
            lambda cell: journal.image(cell.id),
        )


def _central(database: Database, names: tuple[str | None, ...]) -> Iterator[CaseRecord]:
    rows = database.execute(
        "SELECT number FROM cases WHERE ?1 IS NULL OR case_id IN (?1, ?2) ORDER BY case_id", names
    )
    views = Views(database)
    return (views.record(number) for (number,) in rows)
