"""A station's store and commands with no model, for cases whose cells a test must choose."""

import json
import uuid

import numpy as np
import simplejpeg

from agent.cases.book import Casebook
from agent.config import Config
from agent.daemon.commands import Commands
from agent.messages import CaseMessage, CellMessage, Origin, ReplyMessage
from agent.store.database import Database
from agent.store.journal import Journal, scope_of
from agent.store.outbox import Outbox
from tests.station.builders import cell


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
    return simplejpeg.encode_jpeg(pixels)


class Bench:
    def __init__(self, state, site="north", station="bench-1", **settings):
        self.config = Config(state=state, site=site, station=station, **settings)
        self.origin = Origin(site, station)
        self.database = Database(state)
        self.journal, self.outbox = Journal(self.database), Outbox(self.database)
        self.casebook = Casebook(self.database, self.journal, self.config)
        self.commands = Commands(self.config, self.journal, self.outbox, self.casebook)

    def add(self, case_id, labels, doubtful=0, **fields):
        """The first `doubtful` cells are for review. Returns the ids."""
        ids = []
        with self.casebook.revising():
            for index, label in enumerate(labels):
                number = self.journal.last_seq
                ids.append(self.origin.make_id(str(number)))
                made = cell(ids[-1], label, case_id=case_id).model_copy(update=fields)
                made.site, made.station = self.origin.site, self.origin.station
                if index < doubtful:
                    made.review, made.review_reasons = True, ("ambiguous",)
                self.casebook.put_cell(made, scope_of(case_id, ""), picture(number))
        return ids

    def case(self, case_id="A"):
        return self.journal.find(CaseMessage, case_id)

    def cell(self, cell_id):
        return self.journal.find(CellMessage, cell_id)

    def obey(self, **command):
        command.setdefault("id", uuid.uuid4().hex)
        self.commands.obey(json.dumps(command).encode())
        return self.journal.find(ReplyMessage, self.origin.make_id("reply", command["id"]))

    def review(self, action, ids=(), case_id="A", **fields):
        """Against the present revisions, unless `fields` names others."""
        seen = {
            "revision": self.case(case_id).revision,
            "cells": {each: self.cell(each).revision for each in ids},
            "reviewer": "Ana",
        }
        return self.obey(command="review", action=action, case_id=case_id, **seen | fields)

    def published(self):
        """Empties the outbox, and returns its topics and payloads."""
        parcels = self.outbox.next(10**6)
        self.outbox.settle([parcel.position for parcel in parcels], {})
        return [(parcel.topic, parcel.payload) for parcel in parcels]

    def close(self):
        self.database.close()
