"""FHIR R4: a DiagnosticReport that contains its Observations, one report a line."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from agent.export.record import LOINC, PANEL, CaseRecord, Share
from agent.messages.wording import class_title, rounded

TERMINOLOGY = "http://terminology.hl7.org/CodeSystem"
# A report that is `preliminary` has been verified; an observation has no `partial`.
REPORT_STATUS = {"unverified": "partial"}
OBSERVATION_STATUS = {"unverified": "preliminary"}

Json = dict[str, Any]


def write(records: Iterable[CaseRecord]) -> Iterator[bytes]:
    for record in records:
        yield json.dumps(diagnostic_report(record), ensure_ascii=False).encode() + b"\n"


def diagnostic_report(record: CaseRecord) -> Json:
    case = record.case
    observations = [_observation(record, share, n) for n, share in enumerate(record.shares, 1)]
    report = {
        "resourceType": "DiagnosticReport",
        "id": record.id,
        "contained": observations,
        "identifier": [{"value": record.id}],
        "status": REPORT_STATUS.get(record.status, record.status),
        "category": [_concept(f"{TERMINOLOGY}/v2-0074", "HM")],
        "code": _loinc(*PANEL),
        "issued": case.time,
        "performer": [{"display": _text(f"{case.site} / {case.station}")}],
        "specimen": [{"identifier": {"value": _text(case.case_id)}}],
        "result": [{"reference": f"#{observation['id']}"} for observation in observations],
        "conclusion": _text("\n".join(record.notes)),
    }
    if case.is_final:
        report["resultsInterpreter"] = [{"display": _text(case.verified_by)}]
    return report


def _observation(record: CaseRecord, share: Share, number: int) -> Json:
    known = LOINC.get(share.name)
    observation: Json = {
        "resourceType": "Observation",
        "id": f"result-{number}",
        "status": OBSERVATION_STATUS.get(record.status, record.status),
        "category": [_concept(f"{TERMINOLOGY}/observation-category", "laboratory")],
        "code": _loinc(*known) if known else {"text": f"{class_title(share.name)}/100 leukocytes"},
    }
    if share.value is None:
        observation["dataAbsentReason"] = _concept(f"{TERMINOLOGY}/data-absent-reason", "unknown")
    else:
        observation["valueQuantity"] = _percent(rounded(share.value, 2))
    if share.side:
        system = f"{TERMINOLOGY}/v3-ObservationInterpretation"
        observation["interpretation"] = [_concept(system, share.side)]
    if share.interval:
        ends = " to ".join(f"{rounded(end, 2):g}" for end in share.interval)
        observation["note"] = [{"text": f"95% interval: {ends}%"}]
    if share.reference:
        low, high = map(_percent, share.reference)
        observation["referenceRange"] = [{"low": low, "high": high}]
    return observation


def _concept(system: str, code: str) -> Json:
    return {"coding": [{"system": system, "code": code}]}


def _loinc(code: str, name: str) -> Json:
    return _concept("http://loinc.org", code) | {"text": name}


def _percent(value: float) -> Json:
    return {"value": value, "unit": "%", "system": "http://unitsofmeasure.org", "code": "%"}


def _text(text: str) -> str:
    """FHIR's strings may hold no control character but tabs and line ends."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "\ufffd", text)
