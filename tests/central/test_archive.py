"""The dashboard's store, fed directly with what a station publishes."""

import json
import random
from contextlib import closing

import pytest

from agent.dashboard.archive import Archive
from agent.dashboard.database import DashboardDatabase
from agent.dashboard.gaps import Gaps
from agent.dashboard.views import Views
from agent.dashboard.worklist import PAGE, worklist
from harness.cases import Bench


@pytest.fixture
def database(tmp_path):
    with closing(DashboardDatabase(tmp_path / "central")) as opened:
        yield opened


def deliver(database, messages):
    with database.transaction(durable=False):
        return [Archive(database).file(topic, payload) for topic, payload in messages]


def names(database, shelf="all", search="", page=0):
    return [case["case_id"] for case in worklist(database, shelf, search, page)["cases"]]


@pytest.mark.parametrize("seed", range(8))
def test_loss_repeats_and_disorder_end_in_the_stations_own_state(bench, database, seed):
    rng, sent, ids = random.Random(seed), [], []
    for _ in range(6):
        ids += bench.add("A", ["neutrophil", "lymphocyte"], doubtful=1)
        sent += bench.published()
        bench.review("reclassify", rng.sample(ids, 2), label="monocyte")
        sent += bench.published()
    deliver(database, rng.choices(sent, k=len(sent)))
    gaps = Gaps(database)
    with database.transaction():
        gaps.expect(1, bench.message_store.last_seq)
    for _ in range(60):
        if ranges := gaps.newest(1, 7):
            bench.handle(command="replay", ranges=ranges)
            deliver(database, [each for each in bench.published() if rng.random() < 0.8])
    views = Views(database)
    record = views.record(1)
    assert gaps.count(1) == 0 and views.case(1)["whole"]
    assert record.case == bench.case()
    assert {cell.id: cell for cell in record.cells()} == {each: bench.cell(each) for each in ids}
    assert all(record.image(cell) == bench.message_store.image(cell.id) for cell in record.cells())


def test_one_reply_closes_all_that_the_station_has_dropped(bench, database):
    bench.database.execute("UPDATE stream SET last_seq = 1000000")
    bench.add("A", ["neutrophil"])
    deliver(database, bench.published())
    bench.handle(command="replay", ranges=Gaps(database).newest(1, 400))
    deliver(database, bench.published())
    assert Gaps(database).count(1) == 0


def test_a_case_that_lacks_a_cell_is_not_whole(bench, database):
    bench.add("A", ["blast", "neutrophil"])
    deliver(database, bench.published()[2:])
    assert not Views(database).case(1)["whole"]


def test_cases_of_one_name_stay_apart(bench, database, tmp_path):
    """The second is another station; the third is the first with a new state folder."""
    with (
        closing(Bench(tmp_path / "2", station="bench-2")) as second,
        closing(Bench(tmp_path / "3")) as third,
    ):
        for count, each in enumerate([bench, second, third], 1):
            each.add("A", ["neutrophil"] * count)
            deliver(database, each.published())
    assert [len(Views(database).case(number)["cells"]) for number in (1, 2, 3)] == [1, 2, 3]


def test_junk_and_messages_under_another_stations_topic_are_ignored(bench, database):
    bench.add("A", ["neutrophil"])
    topic, payload = bench.published()[-1]
    case = json.loads(payload)
    faults = [{"seq": 2**70}, {"revision": -1}, {"time": "soon"}, {"schema": 2}, {"counts": 5}]
    junk = [b"", b"\xff", b"[]", b"{}", b"[" * 10**5, b" " * 10**7]
    junk += [json.dumps(case | fault).encode() for fault in faults]
    messages = [(topic, each) for each in junk] + [("wbc/v1", payload)]
    assert not any(deliver(database, [*messages, (topic.replace("bench-1", "bench-2"), payload)]))
    assert names(database) == [] and Views(database).stations() == []


def test_the_worklist_puts_urgent_flags_first_and_is_searchable(bench, database):
    normal = ["neutrophil"] * 6 + ["lymphocyte"] * 3
    bench.add("Müller blasts", normal + ["blast"] * 9)
    bench.add("one blast", ["blast", *normal], doubtful=1)
    bench.add("doubtful", normal, doubtful=1)
    bench.add("100% plain", normal)
    bench.add("signed", ["blast"] * 9)
    bench.review("sign_off", case_id="signed")
    deliver(database, bench.published())
    assert names(database, "todo") == ["Müller blasts", "one blast", "doubtful", "100% plain"]
    assert names(database, "signed") == names(database, search="ana") == ["signed"]
    assert names(database, search="MÜLL bench-1") == ["Müller blasts"]
    assert names(database, search="%") == ["100% plain"]
    assert names(database, search="' OR 1=1 --") == []
    for number in range(PAGE):
        bench.add(str(number), ["neutrophil"])
    deliver(database, bench.published())
    assert len({*names(database), *names(database, page=1)}) == PAGE + 5
