"""Verified cases as calibration data."""

import json
import re
import time
from collections import Counter

from agent.cases import verified
from agent.demo.smear import Microscope
from agent.messages.schema import CaptureMessage, CellMessage
from agent.store.messages import scope_of
from harness.broker import wait_until

CLASSES = ("basophil", "eosinophil", "lymphocyte")


def test_a_site_calibrates_from_its_verified_cases_alone(station, bench, agent):
    state = ("--state", station.state)
    assert "no verified cases" in agent("calibrate", *state, check=False).stderr
    microscope = Microscope()
    for label in CLASSES:
        for index in range(30):
            station.add(
                f"case-{index % 5}/{label}-{index}.jpg", microscope.single_cell(label).jpeg()
            )
    station.configure(um_per_px=0.125, cases={"merge_repeats": False}).once()
    expected = Counter()
    for case_id in (f"case-{index}" for index in range(5)):
        # The file's label is for the cell in the middle of each picture.
        by_label = {}
        for cell in bench.message_store.in_case(CellMessage, case_id):
            central = max(abs(cell.x - 144), abs(cell.y - 144)) < 50
            label = re.split("[/-]", cell.capture)[2] if central else None
            by_label.setdefault(label, []).append(cell.id)
        for label, ids in by_label.items():
            assert bench.review("reclassify" if label else "exclude", ids, case_id, label=label).ok
            expected[label] += len(ids) * (case_id != "case-4")
        if case_id != "case-4":
            assert bench.review("sign_off", case_id=case_id).ok

    support = json.loads(agent("calibrate", "--json", *state).stdout)["support"]
    for label in CLASSES:
        assert (support[label]["cells"], support[label]["patients"]) == (expected[label], 4)
    station.start()
    assert wait_until(lambda: station.status()["calibrated"])


def test_a_large_store_gives_a_bounded_sample_of_many_cases(bench, monkeypatch):
    monkeypatch.setattr(verified, "CELLS_OF_A_CLASS", 20)
    for case_id in "ABCDEF":
        ids = bench.add(case_id, ["blast"] + ["neutrophil"] * 12, capture_id=case_id)
        capture = {"capture": "x", "case_id": case_id, "status": "done", "um_per_px": 0.1}
        with bench.database.transaction():
            message = CaptureMessage(**bench.origin.envelope(case_id), **capture)
            bench.message_store.append(message, scope_of(case_id, ""))
        bench.review("confirm", ids, case_id)
        bench.review("sign_off", case_id=case_id)
    bench.review("reopen", case_id="F")
    cells = [each.cell for each in verified.verified_cells(bench.database)]
    assert Counter(cell.label for cell in cells) == {"blast": 5, "neutrophil": 20}
    assert {cell.case_id for cell in cells if cell.label == "neutrophil"} == set("BCDE")
    assert not list(verified.verified_cells(bench.database, time.time() + 1))
