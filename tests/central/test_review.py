"""The station's side of review."""

import random
import time
from collections import Counter
from contextlib import closing

import pytest

from agent.cases.verified import verified_counts
from agent.config import Config
from agent.config.retention import RetentionSettings
from agent.store.messages import scope_of
from agent.store.retention import prune
from harness.cases import Bench

LABELS = ["lymphocyte", "neutrophil", "neutrophil"]


def test_a_correction_is_a_new_revision_that_keeps_the_models_answer(bench):
    first, *_ = bench.add("A", LABELS, doubtful=1)
    before = bench.cell(first)
    assert bench.review("reclassify", [first], label="blast").ok
    cell, case = bench.cell(first), bench.case()
    assert (cell.label, cell.model_label, cell.revision) == ("blast", "lymphocyte", 2)
    assert (cell.probabilities, cell.image_id) == (before.probabilities, before.image_id)
    assert (cell.review, cell.review_reasons, cell.reviewed_by) == (False, (), "Ana")
    [change] = cell.history
    assert (change.by, change.was_label, change.time) == ("Ana", "lymphocyte", cell.time)
    assert (case.revision, case.pending_review, case.counts["blast"]) == (2, 0, 1)
    assert case.flags["any_blast"] == "positive"


def test_random_changes_keep_the_count_true_and_undo_to_the_start(bench):
    rng = random.Random(0)
    ids = bench.add("A", LABELS * 2, doubtful=3)
    start, done = bench.case(), []
    for _ in range(40):
        action = rng.choice(["confirm", "exclude", "reclassify", "undo"][: 3 + bool(done)])
        chosen = done.pop() if action == "undo" else rng.sample(ids, rng.randint(1, 3))
        label = rng.choice(["blast", "smudge", "monocyte"]) if action == "reclassify" else None
        assert bench.review(action, chosen, label=label).ok
        done += [chosen] * (action != "undo")
        cells = [cell for cell in map(bench.cell, ids) if cell.standing == "counted"]
        assert +Counter(bench.case().counts) == Counter(cell.label for cell in cells)
        assert bench.case().pending_review == sum(cell.review for cell in cells)
    for chosen in reversed(done):
        assert bench.review("undo", chosen).ok
    same = {"counts", "flags", "pending_review", "fully_checked"}
    assert bench.case().model_dump(include=same) == start.model_dump(include=same)
    assert "no change to undo" in bench.review("undo", ids[:1]).reason


def test_a_change_against_an_outdated_cell_is_refused_whole(bench):
    ids = bench.add("A", LABELS)
    bench.review("reclassify", ids[1:2], label="blast", reviewer="Ben")
    reply = bench.review("reclassify", cells=dict.fromkeys(ids, 1), label="monocyte")
    assert not reply.ok and "changed by Ben" in reply.reason
    assert [bench.cell(each).label for each in ids] == ["lymphocyte", "blast", "neutrophil"]
    assert bench.case().revision == 2


def test_new_captures_stop_a_sign_off_but_not_a_correction(bench):
    ids = bench.add("A", LABELS)
    bench.add("A", ["blast"])
    assert bench.review("confirm", ids, revision=1).ok
    assert "has changed" in bench.review("sign_off", revision=2).reason
    assert bench.review("sign_off", comment="seen").ok
    case = bench.case()
    assert (case.state, case.verified_by, case.comment) == ("verified", "Ana", "seen")


def test_what_is_refused(bench):
    ids, other = bench.add("A", LABELS, doubtful=1), bench.add("B", LABELS)
    assert "still need review" in bench.review("sign_off").reason
    assert "unsigned" in bench.review("reopen").reason
    assert "no such cell" in bench.review("confirm", other).reason
    assert "classes" in bench.review("reclassify", ids, label="unicorn").reason
    assert "new state folder" in bench.review("confirm", ids, stream="old", after="lost").reason
    for malformed in ({"reviewer": " "}, {"label": "blast"}, {"cells": {}}):
        assert bench.review("confirm", ids, **malformed) is None
    assert bench.case().revision == 1
    assert bench.review("confirm", ids).ok and bench.review("sign_off").ok
    assert "reopen it first" in bench.review("exclude", ids).reason


def test_a_change_waits_for_the_one_before_it_and_falls_with_it(bench):
    ids = bench.add("A", LABELS)
    second = {"id": "2", "after": "1", "revision": 2}
    assert bench.review("sign_off", **second) is None
    assert bench.review("confirm", ids, id="1").ok
    assert bench.review("sign_off", **second).ok
    assert bench.review("sign_off", **second).ok and bench.case().revision == 3
    assert not bench.review("confirm", ids, id="3").ok
    assert "was refused" in bench.review("reopen", after="3").reason


def test_cells_after_sign_off_are_held_until_a_person_decides(bench):
    bench.add("A", LABELS)
    bench.review("sign_off")
    own, stray = bench.add("A", ["blast", "monocyte"], doubtful=2, standing="held")
    assert (bench.case().wbc_count, bench.case().is_final) == (3, False)
    assert bench.review("reopen").ok and not bench.review("sign_off").ok
    bench.review("confirm", [own])
    bench.review("exclude", [stray])
    assert bench.review("sign_off").ok
    case = bench.case()
    assert (case.wbc_count, case.counts["blast"], case.is_final) == (4, 1, True)
    assert [change.action for change in case.history] == ["sign_off", "reopen", "sign_off"]


def test_a_signature_ends_when_a_counted_cell_is_replaced(bench):
    ids = bench.add("A", LABELS)
    bench.review("confirm", ids)
    bench.review("sign_off")
    withdrawn = bench.cell(ids[0]).model_copy(update={"standing": "withdrawn", "reviewed_by": None})
    with bench.case_store.revising():
        bench.case_store.put_cell(withdrawn, scope_of("A", ""))
    assert (bench.case().state, bench.case().verified_by) == ("complete", "")
    assert verified_counts(bench.database) == ({}, {})
    assert "withdrawn" in bench.review("undo", ids[:1]).reason


def test_only_signed_and_fully_checked_cases_count_towards_calibration(bench):
    partly, wholly = bench.add("A", LABELS, doubtful=1), bench.add("B", LABELS)
    bench.review("confirm", partly[:1])
    bench.review("sign_off")
    bench.review("confirm", wholly, "B")
    assert verified_counts(bench.database)[0] == {}
    bench.review("sign_off", case_id="B")
    assert verified_counts(bench.database)[0] == Counter(LABELS)
    bench.published()
    list(prune(bench.database, RetentionSettings(), time.time() + 1e8))
    assert verified_counts(bench.database)[0] == {}


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({}, True),
        ({"broker": "mqtt://localhost:1883"}, True),
        ({"mqtt": {"commands": ["replay"]}}, False),
        ({"broker": "broker.invalid"}, False),
        ({"broker": "broker.invalid", "mqtt": {"commands": ["review"]}}, True),
    ],
)
def test_reviews_are_taken_only_as_the_configuration_allows(tmp_path, settings, allowed):
    assert ("review" in Config(**settings).commands) == allowed
    with closing(Bench(tmp_path, **settings)) as bench:
        assert bench.review("confirm", bench.add("A", LABELS)).ok == allowed
        assert bench.case().fully_checked == allowed
