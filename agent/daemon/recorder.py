"""Turning findings into stored results. Ledger, cells, cases and outbox change together."""

from collections import OrderedDict
from collections.abc import Sequence

from agent.capture.reading import continues
from agent.cases.book import Casebook
from agent.cases.differential import exact_interval
from agent.cases.repeats import ANCHORS_KEPT, Atlas, Repeats
from agent.config import Config
from agent.daemon.analyst import Finding
from agent.messages import CaptureMessage, CaseMessage, CellMessage, Origin
from agent.models.classes import reported_class
from agent.pipeline import Pipeline
from agent.results import cell_id, cell_message
from agent.store.journal import Journal
from agent.store.ledger import CaptureEntry, Ledger

ATLASES_KEPT = 8
PARTLY_BLANK = "part of the image is blank, so the file may be unfinished"


class Recorder:
    def __init__(
        self,
        config: Config,
        pipeline: Pipeline,
        ledger: Ledger,
        journal: Journal,
        casebook: Casebook,
    ) -> None:
        self._merge_repeats = config.cases.merge_repeats
        self._origin = Origin(config.site, config.station)
        self._pipeline = pipeline
        self._ledger = ledger
        self._journal = journal
        self._casebook = casebook
        self._atlases: OrderedDict[str, Atlas] = OrderedDict()
        knows_blasts = "blast" in map(reported_class, pipeline.bundle.manifest.classes)
        self._standing_reasons = () if knows_blasts else ("no_blast_class",)

    def warm_up(self) -> None:
        """Load what the start left out, so that the first capture does not wait for it."""
        exact_interval(1, 2)
        for message in (CellMessage, CaptureMessage, CaseMessage):
            message.model_rebuild()

    def record(self, findings: Sequence[Finding]) -> list[CaptureMessage | CaseMessage]:
        """One commit for them all. Returns the capture and case messages that it made."""
        with self._casebook.revising() as cases:
            captures = [self._record(finding) for finding in findings]
        for finding, capture in zip(findings, captures, strict=True):
            if finding.result and capture and capture.status == "done":
                self._pipeline.observe(finding.result)
        return [*filter(None, captures), *cases]

    def _record(self, finding: Finding) -> CaptureMessage | None:
        path, name = finding.ticket.path, finding.name
        latest = self._ledger.latest(path)
        if latest and _is_no_news(finding, latest):
            self._ledger.enter(path, finding.signature, latest)
            return None
        replaced = latest if latest and _replaces(finding, latest) else None
        identity = (name.capture, finding.digest, latest.id if latest else "")
        capture = CaptureMessage(
            **self._origin.envelope(replaced.id if replaced else self._origin.make_id(*identity)),
            revision=replaced.revision + 1 if replaced else 1,
            capture=name.capture,
            case_id=name.case_id,
            status="done",
            width=finding.size[0],
            height=finding.size[1],
        )
        if finding.rejection:
            capture.status, capture.reason = "rejected", finding.rejection
        elif original := self._ledger.original(finding.scope, finding.digest):
            first = self._journal.find(CaptureMessage, original)
            capture.status = "duplicate"
            capture.reason = f"a copy of {first.capture if first else 'an earlier capture'}"
        else:
            self._record_cells(finding, capture)
        issued = max(capture.cells, replaced.cells if replaced else 0)
        for index in range(capture.cells, issued):
            self._withdraw(cell_id(capture.id, index), finding.scope)
        self._count_capture(capture, replaced)
        self._journal.append(capture, finding.scope)
        entry = CaptureEntry(
            id=capture.id,
            scope=finding.scope,
            digest=finding.digest,
            status=capture.status,
            reason=capture.reason,
            revision=capture.revision,
            cells=issued,
            bands=finding.bands,
        )
        self._ledger.enter(path, finding.signature, entry)
        return capture

    def _record_cells(self, finding: Finding, capture: CaptureMessage) -> None:
        if finding.result is None:
            # What it copied has been replaced since. With no signature, it is looked at again.
            finding.signature = finding.digest = ""
            capture.status, capture.reason = "rejected", "a copy of an unfinished file"
            return
        survey, cells = finding.result.survey, finding.result.cells
        case = self._casebook.edit(capture.case_id) if capture.case_id is not None else None
        held = case is not None and case.state == "verified"
        reasons = self._standing_reasons + ("after_sign_off",) * held
        repeats, ids = self._identify(finding, capture.id)
        for index, cell in enumerate(cells):
            message = cell_message(
                cell,
                self._pipeline,
                self._origin,
                identity=ids[index],
                capture_id=capture.id,
                capture=capture.capture,
                case_id=capture.case_id,
                more_reasons=reasons,
            )
            message.standing = "held" if held else "counted"
            if index in repeats.earlier_ids:
                earlier = self._journal.find(CellMessage, message.id)
                if held or not earlier or not _is_better_view(message, earlier):
                    continue
            image = finding.images[index] if finding.images else None
            self._casebook.put_cell(message, finding.scope, image)
        capture.repeats = len(repeats.earlier_ids)
        capture.cells = len(cells) - capture.repeats
        capture.um_per_px = survey.um_per_px
        notes = [survey.problem, finding.partly_blank and PARTLY_BLANK, finding.name.note]
        if repeats.same_picture:
            capture.status, notes = "duplicate", ["the same field as an earlier capture"]
        capture.reason = "; ".join(note for note in notes if note)
        if case:
            case.note_scale(survey.measured_um_per_px)
            if cells:
                case.note_calibration(finding.calibrated)

    def _identify(self, finding: Finding, capture_id: str) -> tuple[Repeats, list[str]]:
        """Each cell's id: that of its first sighting if it is a repeat, else a new one."""
        assert finding.result is not None
        count = len(finding.result.cells)
        if not (count and self._merge_repeats and finding.name.case_id is not None):
            return Repeats({}, False), [cell_id(capture_id, index) for index in range(count)]
        atlas = self._atlas(finding.scope)
        view = atlas.view_of(finding.result.survey, finding.size[0])
        repeats = atlas.repeats(view)
        new_ids = (cell_id(capture_id, index) for index in range(count))
        view.ids = [repeats.earlier_ids.get(index) or next(new_ids) for index in range(count)]
        # Nothing may merge into cells that the finished file could withdraw.
        if not finding.partly_blank and not repeats.same_picture:
            atlas.add(view)
            self._ledger.keep_view(capture_id, finding.scope, view.pack())
        return repeats, view.ids

    def _atlas(self, scope: str) -> Atlas:
        atlas = self._atlases.pop(scope, None) or Atlas(self._ledger.views(scope, ANCHORS_KEPT))
        self._atlases[scope] = atlas
        if len(self._atlases) > ATLASES_KEPT:
            self._atlases.popitem(last=False)
        return atlas

    def _withdraw(self, identity: str, scope: str) -> None:
        cell = self._journal.find(CellMessage, identity)
        # One that a person has excluded is revised too, so that it cannot be brought back.
        if cell and (cell.standing != "withdrawn" or cell.reviewed_by):
            change = {
                "standing": "withdrawn",
                "review": False,
                "review_reasons": (),
                "reviewed_by": None,
            }
            revised = cell.model_copy(update=change | self._origin.envelope(identity))
            self._casebook.put_cell(revised, scope)

    def _count_capture(self, capture: CaptureMessage, replaced: CaptureEntry | None) -> None:
        if capture.case_id is not None:
            case = self._casebook.edit(capture.case_id)
            before = replaced.status if replaced else None
            case.captures += (capture.status == "done") - (before == "done")
            case.rejected_captures += (capture.status == "rejected") - (before == "rejected")


def _is_no_news(finding: Finding, latest: CaptureEntry) -> bool:
    if latest.status == "rejected":
        return finding.rejection == latest.reason
    # Some cameras append metadata to a picture that was already whole.
    was_whole = PARTLY_BLANK not in latest.reason
    return finding.digest == latest.digest or (was_whole and continues(latest.bands, finding.bands))


def _replaces(finding: Finding, latest: CaptureEntry) -> bool:
    """Whether this is the same capture, further on, and not another under a reused name."""
    if latest.scope != finding.scope:
        return False
    return latest.status == "rejected" or continues(latest.bands, finding.bands)


def _is_better_view(new: CellMessage, earlier: CellMessage) -> bool:
    """A second look never hides a blast, nor overrules a person."""

    def rank(cell: CellMessage) -> tuple[bool, ...]:
        classes = [reported_class(name) for name in (cell.label, *cell.prediction_set)]
        reasons = cell.review_reasons
        return classes[0] == "blast", "blast" in classes, "edge" not in reasons, not reasons

    return earlier.reviewed_by is None and rank(new) > rank(earlier)
