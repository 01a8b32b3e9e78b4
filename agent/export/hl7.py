"""HL7 v2.5.1: one ORU^R01 a case."""

import re
from collections.abc import Iterable, Iterator

from agent.export.record import LOINC, PANEL, CaseRecord, Share
from agent.messages.wording import class_title, rounded

RESULT_STATUS = {"unverified": "R", "final": "F", "corrected": "C"}
ESCAPES = {"|": "F", "^": "S", "~": "R", "\\": "E", "&": "T"}


def write(records: Iterable[CaseRecord]) -> Iterator[bytes]:
    for record in records:
        yield "".join(f"{segment}\r" for segment in _segments(record)).encode()


def _segments(record: CaseRecord) -> Iterator[str]:
    case, status = record.case, RESULT_STATUS[record.status]
    time = _timestamp(case.time)
    header = {
        2: "^~\\&",
        3: "wbc-agent",
        4: _escape(case.site),
        7: time,
        9: "ORU^R01^ORU_R01",
        10: _escape(case.id[:20]),
        11: "P",
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    yield _segment("MSH", header, first=2)
    order = {
        1: "1",
        3: f"{_escape(case.case_id)}^{_escape(case.station)}",
        4: "{}^{}^LN".format(*PANEL),
        7: time,
        22: time,
        24: "HM",
        25: status,
    }
    yield _segment("OBR", order)
    for number, note in enumerate(record.notes, 1):
        yield _segment("NTE", {1: str(number), 2: "L", 3: _escape(note)})
    for number, share in enumerate(record.shares, 1):
        yield _segment("OBX", {1: str(number), **_result(record, share, status)})


def _result(record: CaseRecord, share: Share, status: str) -> dict[int, str]:
    case, known = record.case, LOINC.get(share.name)
    local = f"{_escape(share.name)}^{_escape(class_title(share.name))}/100 leukocytes^L"
    return {
        2: "NM",
        3: "{}^{}^LN".format(*known) if known else local,
        5: "" if share.value is None else f"{rounded(share.value, 2):g}",
        6: "%^percent^UCUM",
        7: "{:g}-{:g}".format(*share.reference) if share.reference else "",
        8: share.side,
        11: "X" if share.value is None else status,
        16: f"^{_escape(case.verified_by)}" if case.is_final else "",
        18: _escape(case.station),
    }


def _segment(name: str, fields: dict[int, str], first: int = 1) -> str:
    values = (fields.get(number, "") for number in range(first, max(fields) + 1))
    return "|".join([name, *values])


def _timestamp(time: str) -> str:
    return re.sub(r"\D", "", time)[:14] + "+0000"


def _escape(text: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        return f"\\{ESCAPES.get(found[0]) or f'X{ord(found[0]):02X}'}\\"

    return re.sub(r"[|^~\\&\x00-\x1f]", escaped, text)
