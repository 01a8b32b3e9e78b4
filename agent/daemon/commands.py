"""Obeying requests from the `command` topic. Each gets one reply, and is obeyed at most once."""

import logging

from pydantic import ValidationError

from agent.cases.book import Casebook
from agent.config import Config
from agent.errors import UserError
from agent.messages import Command, CompleteCase, Origin, Replay, ReplyMessage, parse_command
from agent.store.journal import Journal, scope_of
from agent.store.outbox import AGAIN, FRESH, Outbox
from agent.strict import explain

log = logging.getLogger(__name__)

MAX_COMMAND_BYTES = 1_000_000


class Commands:
    def __init__(
        self, config: Config, journal: Journal, outbox: Outbox, casebook: Casebook
    ) -> None:
        self._allowed = config.mqtt.commands
        self._origin = Origin(config.site, config.station)
        self._journal = journal
        self._outbox = outbox
        self._casebook = casebook

    def obey(self, payload: bytes) -> None:
        try:
            command = parse_command(payload[:MAX_COMMAND_BYTES])
        except ValidationError as error:
            log.warning("ignored a command: %r", explain(error)[:300])
            return
        reply_id = self._origin.make_id("reply", command.id)
        with self._casebook.revising():
            if earlier := self._journal.find(ReplyMessage, reply_id):
                self._outbox.requeue(earlier.seq, earlier.seq)
                return
            refusal = ""
            try:
                self._carry_out(command)
            except UserError as error:
                refusal = str(error)
            reply = ReplyMessage(
                **self._origin.envelope(reply_id),
                command_id=command.id,
                command=command.command,
                ok=not refusal,
                reason=refusal,
            )
            # A replay's reply follows the messages that it brings.
            due = AGAIN if isinstance(command, Replay) else FRESH
            self._journal.append(reply, scope_of(None, reply_id), due=due)

    def _carry_out(self, command: Command) -> None:
        """Raises `UserError` to refuse, and only before it has changed anything."""
        if command.command not in self._allowed:
            raise UserError(f"{command.command} is not among this station's mqtt.commands")
        match command:
            case Replay():
                self._replay(command)
            case CompleteCase():
                self._complete(command)

    def _replay(self, command: Replay) -> None:
        if command.stream not in (None, self._journal.stream):
            raise UserError("that stream is gone: the station has a new state folder")
        reached = 0
        for first, last in sorted(command.ranges):
            self._outbox.requeue(max(first, reached), last)
            reached = max(reached, last)

    def _complete(self, command: CompleteCase) -> None:
        case = self._casebook.find(command.case_id)
        if case is None:
            raise UserError("this station has no such case")
        if case.state == "open":
            self._casebook.edit(case.case_id).complete("request")
