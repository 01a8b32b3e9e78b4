"""One case, from a station's store or a dashboard's, and the results that every format gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from agent.cases.differential import percent_interval
from agent.cases.screening import FINDINGS
from agent.messages.schema import LEUKOCYTES, CaptureMessage, CaseMessage, CellMessage, StationId
from agent.messages.wording import flag_name, rounded
from agent.models.classes import NON_CELLS, reported_class

# LOINC's method-less codes, since a count that a model made is not a manual one.
PANEL = "69738-3", "Differential panel, method unspecified - Blood"
LOINC = {
    "neutrophil": ("26511-6", "Neutrophils/100 leukocytes in Blood"),
    "lymphocyte": ("26478-8", "Lymphocytes/100 leukocytes in Blood"),
    "reactive_lymphocyte": ("13046-8", "Variant lymphocytes/100 leukocytes in Blood"),
    "monocyte": ("26485-3", "Monocytes/100 leukocytes in Blood"),
    "eosinophil": ("26450-7", "Eosinophils/100 leukocytes in Blood"),
    "basophil": ("30180-4", "Basophils/100 leukocytes in Blood"),
    "immature_granulocyte": ("38518-7", "Immature granulocytes/100 leukocytes in Blood"),
    "blast": ("26446-5", "Blasts/100 leukocytes in Blood"),
    "erythroblast": ("19048-8", "Nucleated erythrocytes/100 leukocytes in Blood"),
    "smudge": ("34992-8", "Smudge cells/100 leukocytes in Blood"),
    "plasma_cell": ("13047-6", "Plasma cells/100 leukocytes in Blood"),
}


Side = Literal["L", "N", "H", ""]  # low, normal, high, or not assessed


@dataclass(frozen=True)
class Share:
    """One class, per 100 leukocytes. With no leukocyte there is no `value`. Nothing is rounded."""

    name: str
    count: int
    value: float | None
    interval: tuple[float, float] | None
    reference: tuple[float, float] | None
    side: Side

    @property
    def shown(self) -> str:
        return "–" if self.value is None else _tenths(self.value)

    @property
    def shown_interval(self) -> str:
        return "–".join(map(_tenths, self.interval or ()))


@dataclass(frozen=True)
class CaseRecord:
    """Cells and captures are read only by the formats that show them."""

    case: CaseMessage
    cells: Callable[[], Iterable[CellMessage]]
    captures: Callable[[], Iterable[CaptureMessage]]
    image: Callable[[CellMessage], bytes | None]

    @property
    def id(self) -> str:
        """The same for every revision, so that a receiver replaces the earlier one."""
        return StationId(self.case.site, self.case.station).make_id("report", self.case.case_id)

    @property
    def status(self) -> Literal["unverified", "final", "corrected"]:
        if not self.case.is_final:
            return "unverified"
        signatures = sum(change.action == "sign_off" for change in self.case.history)
        return "corrected" if signatures > 1 else "final"

    @property
    def shares(self) -> list[Share]:
        case = self.case
        counts = dict.fromkeys([*LEUKOCYTES, "erythroblast"], 0)
        for label, count in case.counts.items():
            if count and label not in NON_CELLS:
                counts[reported_class(label)] = counts.get(reported_class(label), 0) + count
        shares = []
        for name, count in counts.items():
            value = 100 * count / case.wbc_count if case.wbc_count else None
            interval = None
            if name in LEUKOCYTES and case.wbc_count:
                # The station's percentage says whether it counted smudge cells among these.
                stated = getattr(case, f"{name}_percent") * case.wbc_count / 100
                with_smudges = count + case.counts.get("smudge", 0)
                cells = min(count, with_smudges, key=lambda n: abs(n - stated))
                value, interval = (
                    100 * cells / case.wbc_count,
                    percent_interval(cells, case.wbc_count),
                )
            reference = case.reference_ranges.get(name)
            shares.append(Share(name, count, value, interval, reference, _side(case, name, value)))
        return shares

    @property
    def notes(self) -> list[str]:
        """What a reader must know beside the figures."""
        case = self.case
        notes = [
            f"Verified by {case.verified_by} at {case.verified_at}."
            if case.is_final
            else "UNVERIFIED: this revision has not been signed off.",
            f"{case.wbc_count} leukocytes counted, of a target of {case.target_count}.",
            case.pending_review and f"Cells that await review: {case.pending_review}.",
            case.held_cells and f"Cells that came after sign-off, not counted: {case.held_cells}.",
            case.rejected_captures and f"Captures rejected: {case.rejected_captures}.",
        ]
        for value in ("positive", "possible", "not_assessed"):
            if names := [flag_name(flag) for flag in case.flags if case.flags[flag] == value]:
                notes.append(f"Flags {value.replace('_', ' ')}: {', '.join(names)}.")
        notes += [case.comment and f"Comment: {case.comment}", case.intended_use]
        return [note for note in notes if isinstance(note, str) and note]


def _side(case: CaseMessage, name: str, value: float | None) -> Side:
    """The one rule for every format and the page. It never contradicts the case's flags."""
    high = [f"{name}_high", *(flag for flag, (its, _) in FINDINGS.items() if its == name)]
    flags = {flag: case.flags[flag] for flag in (*high, f"{name}_low") if flag in case.flags}
    if value is None or not flags:
        return ""
    raised = {flag for flag, said in flags.items() if said in ("positive", "possible")}
    lowest, highest = case.reference_ranges.get(name, (0, 0))
    if value > highest and raised.intersection(high):
        return "H"
    if value < lowest and f"{name}_low" in raised:
        return "L"
    return "N" if set(flags.values()) == {"negative"} else ""


def _tenths(value: float) -> str:
    return f"{rounded(value, 1):.1f}"
