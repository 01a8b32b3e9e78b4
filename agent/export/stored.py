"""Choosing among the cases that a database holds."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial

from agent.cases.naming import CaseNamer
from agent.config import Config
from agent.errors import UserError
from agent.export.record import CaseRecord
from agent.messages.schema import CaptureMessage, CaseMessage, CellMessage
from agent.store.database import Database
from agent.store.messages import MessageStore
from agent.vision.filenames import as_text


@contextmanager
def stored_cases(
    config: Config,
    database: Database,
    read: Callable[[Database, tuple[str | None, ...]], Iterator[CaseRecord]],
    *,
    case_id: str | None = None,
    station: str | None = None,
    since: datetime | None = None,
    signed: bool = False,
) -> Iterator[Iterator[CaseRecord]]:
    """`read` gives the cases with one of some ids, or all for None. `database` is then closed."""
    case_id = case_id and as_text(case_id)
    names = (case_id, case_id and CaseNamer(config.cases).public(case_id))

    def is_wanted(record: CaseRecord) -> bool:
        case = record.case
        changed = datetime.fromisoformat(case.time.replace("Z", "+00:00"))
        return (
            station in (None, case.station, f"{case.site}/{case.station}")
            and (since is None or changed >= since.astimezone())
            and (case.is_final or not signed)
        )

    with closing(database):
        database.execute("BEGIN")  # one snapshot, so that a case and its cells agree
        records = filter(is_wanted, read(database, names))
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


def station_records(database: Database, names: tuple[str | None, ...]) -> Iterator[CaseRecord]:
    message_store = MessageStore(database)
    rows = database.execute(
        "SELECT payload FROM messages WHERE kind = 'case' AND (?1 IS NULL OR key IN (?1, ?2))"
        " ORDER BY key",
        names,
    )
    for (payload,) in rows:
        case = CaseMessage.model_validate_json(payload)
        yield CaseRecord(
            case,
            partial(message_store.in_case, CellMessage, case.case_id),
            partial(message_store.in_case, CaptureMessage, case.case_id),
            lambda cell: message_store.image(cell.id),
        )
