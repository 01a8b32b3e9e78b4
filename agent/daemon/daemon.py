"""Starting, supervising and stopping the threads of a station.

watcher → intake → analysts (one a core) → recorder (group commits) → outbox → publisher
"""

import itertools
import logging
import os
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from agent.capture.intake import Intake
from agent.capture.watcher import Watcher
from agent.cases.book import Casebook, Completion
from agent.cases.naming import Namer
from agent.config import Config
from agent.daemon.analyst import Analyst, Finding
from agent.daemon.commands import Commands
from agent.daemon.recorder import Recorder
from agent.daemon.reporting import Reporter
from agent.daemon.strikes import InHand, count_strikes
from agent.daemon.supervision import Crew, join_all, notify_systemd
from agent.errors import UserError
from agent.mqtt.link import Dialler
from agent.mqtt.settings import Address, MqttSettings
from agent.parallel import core_count
from agent.pipeline import Pipeline, open_pipeline
from agent.store.database import Database, claim_state
from agent.store.journal import Journal
from agent.store.ledger import Ledger
from agent.store.outbox import Outbox
from agent.store.retention import forget_files, prune

log = logging.getLogger(__name__)

GROUP_SIZE = 64
GROUP_S = 0.1
TICK_S = 0.5
HOUR_S = 3600
# Longer than any healthy step, including a connection attempt that times out.
SLOW_S = 60


class Daemon:
    """Made by `open_daemon`. Call `start`, then `serve` or `drain`."""

    def __init__(
        self, config: Config, folder: Path, database: Database, pipeline: Pipeline, dialler: Dialler
    ) -> None:
        self.address = dialler.address
        self._config = config
        self._database = database
        self._pipeline = pipeline
        journal, ledger, outbox = Journal(database), Ledger(database), Outbox(database)
        self._casebook = casebook = Casebook(database, journal, config)
        self._strikes = count_strikes(database, pipeline)
        self._intake = Intake(ledger.signatures(), self._strikes)
        self._watcher = Watcher(folder, self._intake, config.captures)
        self._refreshing = threading.Lock()
        self._analyst = Analyst(
            root=folder,
            config=config,
            pipeline=pipeline,
            intake=self._intake,
            ledger=ledger,
            casebook=casebook,
            namer=Namer(config.cases),
            strikes=self._strikes,
            refreshing=self._refreshing,
        )
        self._recorder = Recorder(config, pipeline, ledger, journal, casebook)
        commands = Commands(config, journal, outbox, casebook)
        self.reporter = Reporter(
            config, database, pipeline, self._intake, self._watcher, commands, dialler
        )
        self._publisher = self.reporter.publisher
        self._findings: queue.Queue[Finding | None] = queue.Queue(GROUP_SIZE)
        self._hands = [InHand(config.state, n) for n in range(_analyst_count(config))]
        self._crew = Crew()
        self._threads: dict[str, list[threading.Thread]] = {}
        self._stop_work, self._stop_publishing = threading.Event(), threading.Event()
        self._stop_asked = False
        self._recorded_at = self._pinged_at = time.monotonic()

    def start(self, *, watch: bool = True) -> None:
        start = self._crew.start
        self._threads["publish"] = [
            start("publisher", partial(self._publisher.run, self._stop_publishing))
        ]
        self._threads["record"] = [start("recorder", self._record)]
        self._threads["analyse"] = [
            start("analyst", partial(self._analyst.work, hand, self._hand_over))
            for hand in self._hands
        ]
        if watch:
            self._watcher.listen()
            self._threads["watch"] = [
                start("watcher", partial(self._watcher.watch, self._stop_work)),
                start("retention", self._keep_tidy),
            ]
        notify_systemd("READY=1")

    def serve(self) -> None:
        """Until `stop`. Raises what any thread has died of."""
        while not self._pause(TICK_S):
            pass

    def drain(self) -> None:
        """Analyse all that is in the folder, complete its cases, and wait for the broker."""
        self._watcher.sweep()
        while len(self._intake):
            if self._pause(0.01):
                return
        self._complete(self._casebook.open_cases(), "drain")
        self._publisher.flush(self._pause)
        if "watch" not in self._threads:
            self._prune()
        if self._watcher.problem:
            raise UserError(self._watcher.problem)

    def stop(self) -> None:
        """Makes `serve` or `drain` return. Safe in a signal handler, and from any thread."""
        self._stop_asked = True

    def close(self) -> None:
        """Finish the captures in hand, store them, deliver what can be, and go offline."""
        notify_systemd("STOPPING=1")
        self._stop_work.set()
        self._intake.close()
        patience = 10 if self._crew.alarm.is_set() else self._config.captures.stall_s
        ended = join_all(self._threads.get("analyse", []), min(patience, SLOW_S))
        self._hand_over(None)
        ended &= join_all(self._threads.get("record", []), SLOW_S)
        self._stop_publishing.set()
        self._publisher.wake()
        join_all([*self._threads.get("publish", []), *self._threads.get("watch", [])], 8)
        if not ended:
            # A thread that is stuck in native code cannot be stopped, nor its back end closed.
            log.error("the analysis of a capture is stuck; ending, to be restarted")
            os._exit(1)
        with suppress(UserError):
            self.reporter.save()
        for hand in self._hands:
            hand.close()
        self._publisher.close()
        self._crew.check()

    def _pause(self, seconds: float) -> bool:
        """Supervise for a moment. True when the daemon has been asked to stop."""
        self._crew.alarm.wait(seconds)
        self._crew.check()
        now = time.monotonic()
        longest = now - min(hand.since or now for hand in self._hands)
        if longest > self._config.captures.stall_s:
            raise UserError(f"one capture has been in hand for {longest:.0f} s (captures.stall_s)")
        oldest = min(now - longest, self._recorded_at, self._publisher.heartbeat)
        if now - self._pinged_at >= TICK_S and now - oldest < SLOW_S:
            self._pinged_at = now
            notify_systemd("WATCHDOG=1")
        return self._stop_asked

    def _hand_over(self, finding: Finding | None) -> None:
        while any(thread.is_alive() for thread in self._threads.get("record", [])):
            with suppress(queue.Full):
                return self._findings.put(finding, timeout=TICK_S)
        return None

    def _record(self) -> None:
        ticked = 0.0
        self._recorder.warm_up()
        for group in self._groups():
            if group:
                messages = self._recorder.record(group)
                self._publisher.wake()
                self.reporter.tell(messages)
                for finding in group:
                    self._strikes.pop(finding.ticket.path, None)
                    self._intake.finish(finding.ticket, finding.signature)
            self._recorded_at = time.monotonic()
            if self._recorded_at - ticked >= TICK_S:
                ticked = self._recorded_at
                self._tick()

    def _groups(self) -> Iterator[list[Finding]]:
        """Waits for a group to fill only while more files are queued, so a lone one never waits."""
        while True:
            group: list[Finding] = []
            patience, deadline = TICK_S, None
            with suppress(queue.Empty):
                while len(group) < GROUP_SIZE:
                    finding = self._findings.get(timeout=patience)
                    if finding is None:
                        yield group
                        return
                    group.append(finding)
                    deadline = deadline or time.monotonic() + GROUP_S
                    patience = max(0, deadline - time.monotonic()) * self._intake.has_queue
            yield group

    def _tick(self) -> None:
        with self._refreshing:
            self._pipeline.refresh()
        # A case is not idle while its captures may be in the queue.
        if self._watcher.has_swept and not self._intake.has_queue:
            idle = self._casebook.open_cases(time.time() - self._config.cases.idle_s)
            self._complete(idle, "idle")
        self.reporter.save()

    def _complete(self, case_ids: list[str], by: Completion) -> None:
        if case_ids:
            with self._casebook.revising() as cases:
                for case_id in case_ids:
                    self._casebook.edit(case_id).complete(by)
            self._publisher.wake()
            self.reporter.tell(cases)

    def _keep_tidy(self) -> None:
        self._prune()
        for hour in itertools.count():
            if self._stop_work.wait(HOUR_S):
                return
            self._prune()
            if hour % 24 == 0 and (present := self._watcher.census()):
                gone = forget_files(self._database, present, self._config.retention, time.time())
                self._intake.forget(gone)

    def _prune(self) -> None:
        settings = self._config.retention
        for _ in prune(self._database, settings, time.time()):
            if self._stop_work.is_set():
                return
        if self._database.used_mb() > settings.max_mb:
            log.warning("the store is over retention.max_mb: the rest is undelivered or unreviewed")


def _analyst_count(config: Config) -> int:
    return config.captures.workers or core_count()


@contextmanager
def open_daemon(config: Config, folder: Path) -> Iterator[Daemon]:
    """The broker is listening at `daemon.address` before `start`, for early subscribers."""
    if not folder.is_dir():
        raise UserError(f"the capture folder {folder} does not exist, or is not a folder")
    with ExitStack() as stack:
        stack.enter_context(claim_state(config.state))
        if config.broker is not None:
            dialler = Dialler(Address.parse(config.broker), config.mqtt)
        else:
            dialler = stack.enter_context(_embedded(config.mqtt))
        database = stack.enter_context(closing(Database(config.state)))
        pipeline = stack.enter_context(open_pipeline(config))
        yield stack.enter_context(
            closing(Daemon(config, folder.absolute(), database, pipeline, dialler))
        )


@contextmanager
def _embedded(settings: MqttSettings) -> Iterator[Dialler]:
    from agent.mqtt.embedded import embedded_broker

    with embedded_broker(settings.embedded_port) as address:
        log.info("no broker given: the embedded one listens at %s", address)
        yield Dialler(address, settings.model_copy(update={"protocol": "3.1.1"}), anonymous=True)
