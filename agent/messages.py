"""Everything that travels over MQTT. docs/mqtt.md explains each field."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model

from agent.models.classes import REPORTED, UNCOUNTED

LEUKOCYTES = tuple(name for name in REPORTED if name not in (*UNCOUNTED, "erythroblast"))

CaptureStatus = Literal["done", "duplicate", "rejected"]
CaseState = Literal["open", "complete", "verified"]
Flag = Literal["positive", "possible", "negative", "not_assessed"]


@dataclass(frozen=True)
class Origin:
    site: str
    station: str

    def topic(self, kind: str) -> str:
        return f"wbc/v1/{_topic_level(self.site)}/{_topic_level(self.station)}/{kind}"

    def make_id(self, *parts: str) -> str:
        """The same for the same parts, and different at every station."""
        named = json.dumps([self.site, self.station, *parts])
        return hashlib.sha256(named.encode()).hexdigest()[:24]

    def envelope(self, message_id: str) -> dict[str, Any]:
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return {"id": message_id, "time": now, "site": self.site, "station": self.station}


def _topic_level(name: str) -> str:
    return re.sub(r"[/+#%\x00-\x1f\x7f-\x9f]", lambda found: quote(found[0], safe=""), name)


class Message(BaseModel):
    # Fields that a later release adds pass through an earlier one.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)
    kind: ClassVar[str]

    schema_version: Literal[1] = Field(default=1, alias="schema")
    id: str
    time: str
    site: str
    station: str

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True).encode()


class Numbered(Message):
    """A stored message. The journal numbers it, so that a consumer can notice a gap."""

    stream: str = ""
    seq: int = 0
    revision: int = 1

    @property
    def key(self) -> str:
        """A message supersedes the earlier one with the same key."""
        return self.id


class CellMessage(Numbered):
    kind = "cell"

    case_id: str | None
    capture: str
    capture_id: str
    x: float
    y: float
    diameter: float
    label: str
    confidence: float
    probabilities: dict[str, float]
    prediction_set: tuple[str, ...]
    review: bool
    review_reasons: tuple[str, ...]
    entropy: float
    aleatoric: float
    epistemic: float
    calibrated: bool
    calibration_id: str | None
    disagreement: float
    pass_variance: float
    novelty: float
    model_id: str
    backend: str
    precision: str
    standing: Literal["counted", "held", "withdrawn"] = "counted"
    reviewed_by: str | None = None


class CaptureMessage(Numbered):
    kind = "capture"

    capture: str
    case_id: str | None
    status: CaptureStatus
    reason: str = ""
    cells: int = 0
    repeats: int = 0
    width: int = 0
    height: int = 0
    um_per_px: float | None = None


class _CaseCounts(Numbered):
    kind = "case"

    case_id: str
    state: CaseState
    completed_by: Literal["", "target", "idle", "request", "drain"]
    target_count: int
    wbc_count: int
    pending_review: int
    held_cells: int
    captures: int
    rejected_captures: int
    counts: dict[str, int]
    erythroblasts_per_100_wbc: float
    flags: dict[str, Flag]
    reference_ranges: dict[str, tuple[float, float]]
    intended_use: str = "For research use only. Flags screen; they never diagnose."

    @property
    def key(self) -> str:
        return self.case_id


if TYPE_CHECKING:
    CaseMessage = _CaseCounts
else:
    # Percentages are top-level fields because dashboards plot only those.
    CaseMessage = create_model(
        "CaseMessage",
        __base__=_CaseCounts,
        **{
            f"{name}_percent{end}": (float, ...)
            for name in LEUKOCYTES
            for end in ("", "_low", "_high")
        },
    )


class ReplyMessage(Numbered):
    kind = "reply"

    command_id: str
    command: str
    ok: bool
    reason: str = ""


class StatusMessage(Message):
    kind = "status"

    state: Literal["online", "offline"]
    stream: str
    version: str = ""
    backend: str = ""
    precision: str = ""
    backend_problem: str = ""
    model_id: str = ""
    calibrated: bool = False
    calibration_id: str | None = None
    calibration_problem: str | None = None
    folder_problem: str = ""
    commands: tuple[str, ...] = ()


class StatsMessage(Message):
    kind = "stats"

    stream: str
    last_seq: int
    backlog: int
    refused: int
    backlog_cause: str
    unheard: int
    captures_waiting: int = 0
    captures: int = 0
    rejected_captures: int = 0
    cells: int = 0
    uptime_s: float = 0.0
    store_mb: float = 0.0


class _Command(BaseModel):
    model_config = ConfigDict(defer_build=True)

    id: str = Field(min_length=1, max_length=200)


Seq = Annotated[int, Field(ge=1, lt=2**63)]


class Replay(_Command):
    command: Literal["replay"]
    stream: str | None = None
    ranges: list[tuple[Seq, Seq]] = Field(max_length=1000)


class CompleteCase(_Command):
    command: Literal["complete_case"]
    case_id: str


Command = Replay | CompleteCase


def parse_command(payload: bytes) -> Command:
    adapter: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="command")])
    return adapter.validate_json(payload)
