import json
import urllib.error
import urllib.request
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from agent.config import Config
from agent.dashboard.server import open_dashboard
from agent.demo.smear import Microscope
from harness.broker import free_port, wait_until
from harness.cases import Bench

ROOT = Path(__file__).parents[2]


class Board:
    """The real dashboard in this process, and an HTTP client that keeps its cookies."""

    def __init__(self, state):
        self.state = state
        self._running = ExitStack()
        self._client = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )

    def start(self, broker=None, **settings):
        config = Config(
            state=self.state, broker=broker or f"mqtt://127.0.0.1:{free_port()}", **settings
        )
        served = self._running.enter_context(open_dashboard(config, 0))
        assert not broker or served.listener.subscribed.wait(60)
        self.url = served.url
        return self

    def stop(self):
        self._running.close()

    def fetch(self, path, body=None, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, content, {"Content-Type": "application/json"} | named
        )
        try:
            response = self._client.open(request)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.headers, response.read()

    def get(self, path):
        status, _, body = self.fetch(f"api/{path}")
        assert status == 200, body
        return json.loads(body)

    def number(self, case_id):
        def listed():
            cases = self.get("cases?shelf=all")["cases"]
            return [case["number"] for case in cases if case["case_id"] == case_id]

        return wait_until(listed)[0]

    def change(self, case_id, action, ids=(), **fields):
        """As the page does it: against the revisions that it is shown."""
        path = f"cases/{self.number(case_id)}"
        view = self.get(path)
        body = {
            "id": uuid.uuid4().hex,
            "action": action,
            "reviewer": "Ana",
            "revision": view["revision"],
            "after": (view["waiting"] or [None])[-1],
            "cells": {cell["id"]: cell["revision"] for cell in view["cells"] if cell["id"] in ids},
        }
        status, _, answer = self.fetch(f"api/{path}", body | fields)
        assert status == 200, answer


@pytest.fixture
def board(tmp_path):
    """Not yet started."""
    made = Board(tmp_path / "central")
    yield made
    made.stop()


@pytest.fixture
def bench(station):
    """It writes to the state folder of `station`, which publishes it all once it runs."""
    with closing(Bench(station.state)) as made:
        yield made


@pytest.fixture(scope="session")
def fields():
    """JPEG files of two simulated fields."""
    microscope = Microscope(3)
    labels = ["neutrophil", "neutrophil", "lymphocyte"], ["monocyte", "eosinophil"]
    return [microscope.field(each).jpeg() for each in labels]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def node_modules():
    folder = ROOT / "build/node/node_modules"
    if not folder.is_dir():
        pytest.skip("needs `npm install --prefix build/node node-red@4 @asyncapi/parser@3`")
    return folder
