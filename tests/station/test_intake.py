import threading

from agent.capture.intake import Intake
from agent.capture.settings import CaptureSettings
from agent.capture.watcher import Watcher
from tests.support.broker import wait_until


def test_a_new_capture_goes_ahead_of_any_backlog():
    intake = Intake({})
    for number in range(100):
        intake.sighted(f"old/{number}.jpg", at_start=True)
    intake.announced("first.jpg")
    intake.announced("second.jpg")
    assert [intake.take().path for _ in range(3)] == ["first.jpg", "second.jpg", "old/0.jpg"]
    for number in range(100):
        intake.announced(f"burst/{number}.jpg")
    intake.announced("new.jpg")
    assert "new.jpg" in [intake.take().path for _ in range(8)]


def test_a_file_announced_while_in_hand_is_looked_at_again_but_never_twice_at_once():
    intake = Intake({})
    intake.announced("a.jpg")
    ticket = intake.take()
    intake.announced("a.jpg")
    assert not intake.has_queue
    intake.finish(ticket, "signature")
    intake.finish(intake.take(), "signature")
    intake.sighted("a.jpg", "signature")
    assert len(intake) == 0


def test_five_thousand_files_moved_in_at_once_are_each_taken_once(tmp_path):
    watched, outside = tmp_path / "watched", tmp_path / "outside"
    watched.mkdir()
    outside.mkdir()
    for number in range(5000):
        (outside / f"{number}.jpg").touch()
    intake, stop = Intake({}), threading.Event()
    watcher = Watcher(watched, intake, CaptureSettings(poll_s=0.05))
    watcher.listen()
    thread = threading.Thread(target=watcher.watch, args=(stop,))
    thread.start()
    try:
        outside.rename(watched / "case")
        wait_until(lambda: len(intake) == 5000)
    finally:
        stop.set()
        thread.join()
    assert {intake.take().path for _ in range(5000)} == {f"case/{n}.jpg" for n in range(5000)}
    assert not intake.has_queue


def test_only_a_backlog_is_batched_and_a_new_capture_ends_the_batch():
    intake = Intake({})
    for name in "abc":
        intake.sighted(name, at_start=True)
    first = intake.take()
    assert intake.take_with(first).path == "b"
    intake.announced("new")
    assert intake.take_with(first) is None
    new = intake.take()
    assert new.path == "new" and intake.take_with(new) is None


def test_a_suspect_shares_no_batch():
    intake = Intake({}, suspects={"b"})
    for name in "ab":
        intake.sighted(name, at_start=True)
    assert intake.take_with(intake.take()) is None
