"""A station's store and commands with no model, for cases whose cells a test must choose."""

import json
import uuid

import numpy as np
import simplejpeg

from agent.cases.store import CaseStore
from agent.config import Config
from agent.daemon.commands import Commands
from agent.messages.schema import CaseMessage, CellMessage, ReplyMessage, StationId
from agent.store.database import Database
from agent.store.messages import MessageStore, scope_of
from agent.store.outbox import Outbox
from harness.builders import cell


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
    return simplejpeg.encode_jpeg(pixels)


class Bench:
    def __init__(self, state, site="north", station="bench-1", **settings):
        self.config = Config(state=state, site=site, station=station, **settings)
        self.origin = StationId(site, station)
        self.database = Database(state)
        self.message_store, self.outbox = MessageStore(self.database), Outbox(self.database)
        self.case_store = CaseStore(self.database, self.message_store, self.config)
        self.commands = Commands(self.config, self.message_store, self.outbox, self.case_store)

    def add(self, case_id, labels, doubtful=0, **fields):
        """The first `doubtful` cells are for review. Returns the ids."""
        ids = []
        with self.case_store.revising():
            for index, label in enumerate(labels):
                number = self.message_store.last_seq
                ids.append(self.origin.make_id(str(number)))
                made = cell(ids[-1], label, case_id=case_id).model_copy(update=fields)
                made.site, made.station = self.origin.site, self.origin.station
                if index < doubtful:
                    made.review, made.review_reasons = True, ("ambiguous",)
                self.case_store.put_cell(made, scope_of(case_id, ""), picture(number))
        return ids

    def case(self, case_id="A"):
        return self.message_store.find(CaseMessage, case_id)

    def cell(self, cell_id):
        return self.message_store.find(CellMessage, cell_id)

    def handle(self, **command):
        command.setdefault("id", uuid.uuid4().hex)
        self.commands.handle(json.dumps(command).encode())
        return self.message_store.find(ReplyMessage, self.origin.make_id("reply", command["id"]))

    def review(self, action, ids=(), case_id="A", **fields):
        """Against the present revisions, unless `fields` names others."""
        seen = {
            "revision": self.case(case_id).revision,
            "cells": {each: self.cell(each).revision for each in ids},
            "reviewer": "Ana",
        }
        return self.handle(command="review", action=action, case_id=case_id, **seen | fields)

    def published(self):
        """Empties the outbox, and returns its topics and payloads."""
        messages = self.outbox.next(10**6)
        self.outbox.settle([message.position for message in messages], {})
        return [(message.topic, message.payload) for message in messages]

    def close(self):
        self.database.close()
