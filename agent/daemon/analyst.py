"""From a waiting file to a finding, once the file is whole. One analyst runs on each core."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import simplejpeg

from agent.capture.intake import Intake, Ticket
from agent.capture.reading import open_below, signature, written_bands
from agent.cases.book import Casebook
from agent.cases.naming import CaptureName, Namer
from agent.config import Config
from agent.daemon.strikes import MAX_STRIKES, InHand
from agent.errors import UnreadableImage, UserError
from agent.models.backend import BackendFault
from agent.pipeline import BATCH_CELLS, FrameResult, Pipeline
from agent.store.journal import scope_of
from agent.store.ledger import Ledger
from agent.vision.formats import IncompleteImage
from agent.vision.frame import Frame, digest, read_picture
from agent.vision.survey import Survey

# High, and with colour at full resolution: people judge these images, and calibration reads them.
JPEG_QUALITY = 95


@dataclass
class Finding:
    """With no `result` and no `rejection`, the ledger already knows this content."""

    ticket: Ticket
    name: CaptureName
    signature: str = ""
    digest: str = ""
    rejection: str = ""
    survey: Survey | None = None
    result: FrameResult | None = None
    size: tuple[int, int] = (0, 0)
    bands: bytes = b""
    partly_blank: bool = False
    images: list[bytes] = field(default_factory=list)
    calibrated: frozenset[str] = frozenset()

    @property
    def scope(self) -> str:
        return scope_of(self.name.case_id, self.name.capture)


class _NotYet(Exception):
    def __init__(self, delay_s: float) -> None:
        self.delay_s = delay_s


@dataclass
class Analyst:
    root: Path
    config: Config
    pipeline: Pipeline
    intake: Intake
    ledger: Ledger
    casebook: Casebook
    namer: Namer
    strikes: dict[str, int]
    refreshing: threading.Lock

    def work(self, in_hand: InHand, deliver: Callable[[Finding], None]) -> None:
        while ticket := self.intake.take():
            # Any other exception leaves the mark in place and ends the process.
            try:
                findings = list(self._gather(ticket, in_hand))
                in_hand.mark([finding.ticket.path for finding in findings])
                self._judge(findings)
            except BackendFault as fault:
                in_hand.clear()  # no file is to blame
                raise UserError(f"the back end failed: {fault}") from fault
            in_hand.clear()
            for finding in findings:
                deliver(finding)

    def _gather(self, first: Ticket, in_hand: InHand) -> Iterator[Finding]:
        """One file or, from a backlog, as many as fill a batch."""
        ticket: Ticket | None = first
        room = BATCH_CELLS
        with self.refreshing:
            self.pipeline.refresh()
        while ticket:
            in_hand.mark([ticket.path])
            room -= 1
            try:
                finding = self._examine(ticket)
            except _NotYet as wait:
                self.intake.defer(ticket, wait.delay_s)
            else:
                if finding:
                    room -= len(finding.survey.sightings[1:]) if finding.survey else 0
                    yield finding
                else:
                    self.intake.finish(ticket)
            ticket = self.intake.take_with(first) if room > 0 else None

    def _examine(self, ticket: Ticket) -> Finding | None:
        """None for a file that has gone."""
        finding = Finding(ticket, self.namer(ticket.path))
        try:
            content = self._read(finding)
            if content is None:
                return None
            finding.digest = digest(content)
            if not self._is_known(finding):
                self._survey(finding, Frame(content))
        except UnreadableImage as error:
            if isinstance(error, IncompleteImage):
                self._be_patient(ticket)
            finding.rejection = str(error)
        return finding

    def _read(self, finding: Finding) -> bytes | None:
        ticket, quiet_s = finding.ticket, self.config.captures.quiet_s
        try:
            ticket.look(os.lstat(self.root / ticket.path))
            finding.signature = ticket.signature
            if not ticket.announced and ticket.quiet_for() < quiet_s:
                raise _NotYet(quiet_s - ticket.quiet_for())
            if self.strikes.get(ticket.path, 0) >= MAX_STRIKES:
                raise UnreadableImage(
                    f"set aside: the agent crashed {MAX_STRIKES} times while analysing this file"
                )
            with open_below(self.root, ticket.path) as stream:
                content = read_picture(stream, ticket.path)
                if signature(os.fstat(stream.fileno())) != ticket.signature:
                    raise _NotYet(quiet_s)
            return content
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            finding.signature = ""  # the fault may pass with no change to the file, so try again
            ticket.since = ticket.since or time.monotonic()
            raise IncompleteImage(f"the file cannot be read: {error.strerror}") from error

    def _is_known(self, finding: Finding) -> bool:
        latest = self.ledger.latest(finding.ticket.path)
        if latest and latest.status != "rejected" and latest.digest == finding.digest:
            return True
        return self.ledger.original(finding.scope, finding.digest) is not None

    def _survey(self, finding: Finding, frame: Frame) -> None:
        finding.partly_blank = bool(frame.blank_rows.any())
        if finding.partly_blank:
            self._be_patient(finding.ticket)
            if not frame.pixels().any():
                raise UnreadableImage("the image is empty: all its pixels are zero")
        usual = self.casebook.usual_scale(finding.name.case_id)
        finding.survey = self.pipeline.look(frame, usual_um_per_px=usual)
        finding.size = frame.width, frame.height
        finding.bands = written_bands(frame)

    def _judge(self, findings: list[Finding]) -> None:
        surveyed = [(finding, finding.survey) for finding in findings if finding.survey]
        calibrated = self.pipeline.calibrated_classes
        results = self.pipeline.judge_each([survey for _, survey in surveyed])
        calibrated &= self.pipeline.calibrated_classes
        for (finding, _), result in zip(surveyed, results, strict=True):
            if isinstance(result, UnreadableImage):
                finding.rejection = str(result)
                continue
            finding.result, finding.calibrated = result, calibrated
            if self.config.mqtt.images:
                finding.images = [
                    simplejpeg.encode_jpeg(cell.sighting.crop.copy(), JPEG_QUALITY, "RGB", "444")
                    for cell in result.cells
                ]

    def _be_patient(self, ticket: Ticket) -> None:
        """Come back, less and less often, until the file has been unfinished for too long."""
        settings, stuck = self.config.captures, ticket.stuck_for()
        if stuck < settings.give_up_s:
            raise _NotYet(min(max(settings.quiet_s, stuck / 2), settings.give_up_s - stuck))
