"""Exactly once through kills and broker restarts, and for a fleet on one broker."""

import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest import mock

from agent.config import Config
from agent.daemon.daemon import open_daemon
from agent.inference.pipeline import open_pipeline
from harness.broker import Mosquitto, wait_until
from harness.station import Station

CASE_SIZE = 100


@contextmanager
def laboratory():
    with tempfile.TemporaryDirectory() as root, closing(Mosquitto(Path(root, "broker"))) as broker:
        station = Station(Path(root, "station")).configure(broker=broker.start().url)
        del station.settings["captures"], station.settings["mqtt"]  # measure the defaults
        try:
            yield station, broker, broker.subscribe()
        finally:
            station.kill()


def capture(station, pictures, number):
    name = f"case-{number // CASE_SIZE}/{number}.jpg"
    station.add(name, pictures[number % len(pictures)])
    return name


def audit(heard, expected):
    """Compare what the subscriber holds with `expected`, a set of (station, capture)."""
    heard.catch_up()
    captures = heard.captures()
    done = Counter((c["station"], c["capture"]) for c in captures if c["status"] == "done")
    cells = Counter(one["capture_id"] for one in heard.cells())
    by_case = Counter((one["station"], one["case_id"]) for one in heard.cells())
    cases, fell = {}, 0
    for case in heard.all("case"):
        key = case["station"], case["case_id"]
        fell += key in cases and case["revision"] < cases[key]["revision"]
        cases[key] = case
    images = {topic.rpartition("/")[2] for topic, kind, _ in heard.arrivals if kind == "image"}
    surplus = [sum(case["counts"].values()) - by_case[key] for key, case in cases.items()]
    return {
        "lost": len(expected - done.keys())
        + sum(max(0, c["cells"] - cells[c["id"]]) for c in captures)
        + sum(one["id"] not in images for one in heard.cells())
        + sum(max(0, -extra) for extra in surplus)
        + len(by_case.keys() - cases.keys()),
        "counted twice": len(captures)
        - len(done)
        + sum(max(0, cells[c["id"]] - c["cells"]) for c in captures)
        + sum(max(0, extra) for extra in surplus),
        "revisions fell": fell,
    }


def chaos(pictures, captures=10_000, kills=100, restarts=20, seed=0):
    """Each life of the daemon gets new captures, and is killed somewhere in the midst of them."""
    rng = random.Random(seed)
    restart_in = set(rng.sample(range(kills), restarts))
    expected = set()
    with laboratory() as (station, broker, heard):
        for life in range(kills):
            station.spawn()
            early = life not in restart_in and rng.random() < 0.1  # these die while starting
            if not early:
                wait_until(lambda: "ready:" in station.log, explain=lambda: station.log)
            share = range(life * captures // kills, (life + 1) * captures // kills)
            expected |= {("bench-1", capture(station, pictures, number)) for number in share}
            if not early:
                goal = rng.randint(1, len(share))
                wait_until(lambda goal=goal: station.log.count("done, cells") >= goal)
            if life in restart_in:
                broker.restart()
            time.sleep(rng.uniform(0, 1 if early else 0.2))
            assert station.process.poll() is None, station.log
            station.kill()
        station.once()
        return audit(heard, expected)


def fleet(pictures, stations=50, captures=20):
    """Real daemons in one process. They share the networks, so that fifty fit in memory."""
    with laboratory() as (first, broker, heard), ExitStack() as stack:
        pipeline = stack.enter_context(open_pipeline(Config(state=first.state)))
        shared = stack.enter_context(mock.patch("agent.daemon.daemon.open_pipeline"))
        shared.return_value.__enter__.return_value = pipeline
        daemons, expected = [], set()
        for index in range(stations):
            name = f"bench-{index}"
            station = Station(first.folder.parent / name)
            expected |= {(name, capture(station, pictures[index:], n)) for n in range(captures)}
            settings = {"broker": broker.url, "captures": {"workers": 1}}
            config = Config(station=name, state=station.state, **settings)
            daemons.append(stack.enter_context(open_daemon(config, station.folder)))
        for daemon in daemons:
            daemon.start(watch=False)
        with ThreadPoolExecutor(stations) as pool:
            list(pool.map(lambda daemon: daemon.drain(), daemons))
        return audit(heard, expected)
