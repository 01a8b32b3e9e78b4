"""Cases in the order in which a person should look at them."""

import json
from typing import Any

from agent.messages.schema import CaseMessage
from agent.messages.wording import flag_name
from agent.store.database import Database

PAGE = 25
SIGNED = 9
SHELVES = {"todo": (0, SIGNED - 1), "signed": (SIGNED, SIGNED), "all": (0, SIGNED)}
_SUMMARY = {
    *("case_id", "site", "station", "time", "state", "verified_by", "wbc_count", "target_count"),
    *("pending_review", "held_cells", "rejected_captures"),
}


def urgency(case: CaseMessage) -> int:
    """Lower comes first: blasts, other flags, cells for review, the rest, and signed cases."""
    if case.is_final:
        return SIGNED
    flags = case.flags
    tests = [
        flags.get("blast_excess") == "positive",
        flags.get("any_blast") == "positive",
        flags.get("blast_excess") == "possible",
        "positive" in flags.values(),
        flags.get("any_blast") == "possible",
        "possible" in flags.values(),
        case.pending_review > 0,
        True,
    ]
    return tests.index(True)


def listing(case: CaseMessage) -> tuple[int, str, str]:
    """A case's urgency, the words that find it, and its row."""
    raised = {name: flag for name, flag in case.flags.items() if flag in ("positive", "possible")}
    words = [case.case_id, case.site, case.station, case.verified_by, *map(flag_name, raised)]
    row = case.model_dump(include=_SUMMARY) | {"flags": raised}
    return urgency(case), " ".join(words).casefold(), json.dumps(row)


def worklist(database: Database, shelf: str, search: str, page: int) -> dict[str, Any]:
    words = search.casefold().split()[:10]
    rows = database.execute(
        "SELECT number, summary FROM cases WHERE urgency BETWEEN ? AND ?"
        + " AND instr(words, ?)" * len(words)
        + " ORDER BY urgency, time DESC LIMIT ? OFFSET ?",
        (*SHELVES[shelf], *words, PAGE + 1, page * PAGE),
    ).fetchall()
    cases = [json.loads(summary) | {"number": number} for number, summary in rows[:PAGE]]
    return {"cases": cases, "more": len(rows) > PAGE}
