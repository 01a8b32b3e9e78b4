import os
import resource
import signal
import socket
import stat

import pytest

from agent.daemon.crashes import MAX_CRASHES
from harness.broker import wait_until
from harness.builders import decoded, saved

POISON_WIDTH = 333


def on_poison(action):
    """Python that makes the pipeline do `action` when it meets the poison picture."""
    return f"""
import os, signal, time
from agent.models.backend import BackendFault
from agent.inference.pipeline import Pipeline
detect = Pipeline.detect
def planted(self, frame, **options):
    if frame.width == {POISON_WIDTH}:
        {action}
    return detect(self, frame, **options)
Pipeline.detect = planted
"""


@pytest.fixture
def poisoned(station, pictures):
    station.add("A/0.png", saved(decoded(pictures[0])[:, :POISON_WIDTH], "PNG"))
    for index in range(1, 4):
        station.add(f"A/{index}.jpg", pictures[index])
    return station


def test_a_file_that_kills_the_process_is_set_aside(poisoned, heard):
    prelude = on_poison("os.kill(os.getpid(), signal.SIGKILL)")
    for _ in range(MAX_CRASHES):
        poisoned.once(prelude=prelude, expect=-signal.SIGKILL)
    poisoned.once(prelude=prelude)
    (rejected,) = heard.wait_for("capture", status="rejected")
    assert rejected["capture"] == "A/0.png" and "set aside" in rejected["reason"]
    heard.wait_for("case", captures=3, rejected_captures=1)
    os.utime(poisoned.folder / "A/0.png")
    poisoned.once()
    heard.wait_for("case", captures=4, rejected_captures=0)


def test_a_dead_or_stuck_thread_ends_the_process_and_loses_nothing(poisoned, heard):
    assert poisoned.spawn(prelude=on_poison("raise KeyError('a bug')")).wait(90) == 1
    assert "a bug" in poisoned.log
    assert poisoned.spawn(prelude=on_poison("raise BackendFault('GPU lost')")).wait(90) == 1
    assert "error: the back end failed: GPU lost" in poisoned.log
    poisoned.configure(captures={"stall_s": 1})
    assert poisoned.spawn(prelude=on_poison("time.sleep(600)")).wait(90) == 1
    poisoned.configure(captures={"stall_s": 300}).once()
    assert [capture["status"] for capture in heard.catch_up().captures()] == ["done"] * 4


def test_sigterm_finishes_the_capture_in_flight(poisoned, heard):
    prelude = on_poison("os.kill(os.getpid(), signal.SIGTERM); time.sleep(1.5)")
    assert poisoned.spawn(prelude=prelude).wait(90) == 0
    heard.wait_for("capture", capture="A/0.png", status="done")
    assert heard.catch_up().all("status")[-1]["state"] == "offline"


def test_a_full_disk_loses_nothing(station, heard, pictures):
    for index, picture in enumerate(pictures[:40]):
        station.add(f"A/{index}.jpg", picture)
    station.once(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000)), expect=1
    )
    assert "error: the state folder" in station.log and "Traceback" not in station.log
    station.once()
    assert sorted(c["capture"] for c in heard.catch_up().captures()) == sorted(
        f"A/{index}.jpg" for index in range(40)
    )
    heard.assert_cases_agree_with_cells()


def test_one_daemon_a_state_with_private_files_a_will_and_a_watchdog(
    station, heard, mosquitto, pictures
):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0wbc-test-{os.getpid()}")
        systemd.settimeout(60)
        station.start(env=os.environ | {"NOTIFY_SOCKET": f"@wbc-test-{os.getpid()}"})
        assert [systemd.recv(100) for _ in range(2)] == [b"READY=1", b"WATCHDOG=1"]
    station.add("A/1.jpg", pictures[0])
    heard.wait_for("case")
    second = station.ask("run", station.folder, "--once")
    assert second.returncode == 1 and "already running" in second.stderr
    wait_until(lambda: station.status()["connected"])
    for path in (station.state, *station.state.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    assert mosquitto.subscribe().wait_for("status")[0]["state"] == "online"
    station.kill()
    heard.wait_for("status", state="offline")
    assert mosquitto.subscribe().wait_for("status")[0]["state"] == "offline"
    assert not station.status()["running"]


def test_a_network_that_fails_on_one_frame_of_a_batch_rejects_only_that_one(poisoned, heard):
    prelude = f"""
from agent.models.backend import NonFiniteOutput
from agent.inference.pipeline import Pipeline
detect, classify, poison = Pipeline.detect, Pipeline.classify, []
def noting(self, frame, **options):
    detected = detect(self, frame, **options)
    poison.extend([detected] * (frame.width == {POISON_WIDTH}))
    return detected
def failing(self, frames):
    if any(detected is bad for detected in frames for bad in poison):
        raise NonFiniteOutput("overflow")
    return classify(self, frames)
Pipeline.detect, Pipeline.classify = noting, failing
"""
    poisoned.configure(captures={"workers": 1, "quiet_s": 0.001}).once(prelude=prelude)
    statuses = {c["capture"]: c["status"] for c in heard.catch_up().captures()}
    assert statuses == {"A/0.png": "rejected"} | {f"A/{n}.jpg": "done" for n in (1, 2, 3)}
