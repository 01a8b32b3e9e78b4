"""A real Mosquitto on a free loopback port, and a subscriber that shares no code with the agent."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from collections import Counter

import paho.mqtt.client as paho

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ.get('PATH', '')}:/usr/sbin")


def wait_until(condition, timeout=90, explain=lambda: ""):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting {explain()}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Mosquitto:
    """Keeps its subscribers' sessions across a restart, as a laboratory's broker should."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._process = None
        self._subscribers = []

    def start(self, *settings, anonymous=True):
        """`settings` are further lines of mosquitto.conf."""
        lines = [
            f"user {getpass.getuser()}",
            f"listener {self.port} 127.0.0.1",
            f"allow_anonymous {str(anonymous).lower()}",
            "persistence true",
            f"persistence_location {self.folder}/",
            "max_queued_messages 1000000",
            "set_tcp_nodelay true",
            f"log_dest file {self.folder}/log",
            *settings,
        ]
        configuration = self.file("mosquitto.conf", "\n".join(lines) + "\n")
        log = self.file("log", "")
        self._process = subprocess.Popen([MOSQUITTO, "-c", configuration])
        wait_until(lambda: " running" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()
        return self

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait()
            self._process = None

    def restart(self, *settings, **options):
        self.stop()
        self.start(*settings, **options)

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def subscribe(self, **options):
        self._subscribers.append(Subscriber(self.port, **options))
        return self._subscribers[-1]

    def close(self):
        for subscriber in self._subscribers:
            subscriber.close()
        self.stop()


class Subscriber:
    def __init__(self, port, *, topic="wbc/#", login=None, tls=None):
        self.arrivals = []  # of topic, kind, body; duplicates included
        self._subscribed = threading.Event()
        client = self.client = paho.Client(
            paho.CallbackAPIVersion.VERSION2, f"test-{uuid.uuid4().hex[:12]}", clean_session=False
        )
        client.on_connect = lambda *_: client.subscribe(topic, qos=1)
        client.on_subscribe = lambda *_: self._subscribed.set()
        client.on_message = self._on_message
        client.reconnect_delay_set(0.1, 0.5)
        if login:
            client.username_pw_set(*login)
        if tls:
            client.tls_set(**tls)
        client.connect("127.0.0.1", port)
        client.loop_start()
        assert self._subscribed.wait(60)

    def _on_message(self, _client, _userdata, message):
        kind = message.topic.split("/")[4]
        raw = kind in ("image", "command")
        body = bytes(message.payload) if raw else json.loads(message.payload)
        self.arrivals.append((message.topic, kind, body))

    def all(self, kind):
        return [body for _, its_kind, body in list(self.arrivals) if its_kind == kind]

    def latest(self, kind, key="id"):
        """The highest revision of each thing, as a consumer should keep it."""
        ordered = sorted(self.all(kind), key=lambda body: body["revision"])
        return {body[key]: body for body in ordered}

    def cells(self):
        return [cell for cell in self.latest("cell").values() if cell["standing"] == "counted"]

    def captures(self):
        return list(self.latest("capture").values())

    def cases(self):
        return self.latest("case", "case_id")

    def wait_for(self, kind, count=1, **fields):
        """At least `count` different messages with these fields."""

        def matching():
            found = {b["id"]: b for b in self.all(kind) if fields.items() <= b.items()}
            return list(found.values()) if len(found) >= count else None

        return wait_until(matching, explain=lambda: f"for {fields}: {self.all(kind)[-3:]}")

    def catch_up(self):
        """Returns once everything that the broker had accepted has arrived here."""
        mark = uuid.uuid4().hex
        self.client.publish("wbc/v1/test/test/mark", json.dumps({"id": mark}), qos=1)
        self.wait_for("mark", id=mark)
        return self

    def command(self, station_topic, **command):
        command.setdefault("id", uuid.uuid4().hex)
        self.client.publish(f"{station_topic}/command", json.dumps(command), qos=1)
        return self.wait_for("reply", command_id=command["id"])[0]

    def assert_cases_agree_with_cells(self):
        labels = {case_id: Counter() for case_id in self.cases()}
        for cell in self.cells():
            if cell["case_id"] is not None:
                labels[cell["case_id"]][cell["label"]] += 1
        assert {name: +Counter(case["counts"]) for name, case in self.cases().items()} == labels
        highest = {}
        for case in self.all("case"):
            assert case["revision"] >= highest.get(case["case_id"], 0)
            highest[case["case_id"]] = case["revision"]

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()
