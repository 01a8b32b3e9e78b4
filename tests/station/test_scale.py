"""A case is the same in any order, and a frame with no red cells borrows its scale."""

import random
from contextlib import closing

import numpy as np
import pytest

from agent.config import Config
from agent.demo.cells import UM_PER_PX, draw_cell
from agent.demo.smear import LAMP, Microscope
from agent.inference.pipeline import Pipeline
from agent.vision.frame import Frame
from harness.broker import wait_until
from harness.builders import saved
from harness.cases import Bench
from harness.station import Station

BLASTS = 12


@pytest.fixture(scope="module")
def packed():
    """Blasts, and no red cell, in a frame of the size of `fields`."""
    rng, density = np.random.default_rng(0), np.zeros((1000, 1200, 3), np.float32)
    for number in range(BLASTS):
        sprite = draw_cell(rng, "blast")
        top, left = (
            middle - len(sprite) // 2
            for middle in (310 + 190 * (number // 4), 315 + 190 * (number % 4))
        )
        density[top : top + len(sprite), left : left + len(sprite)] += sprite
    return saved((np.exp(-density[200:-200, 200:-200]) * LAMP).astype(np.uint8), "PNG")


@pytest.fixture(scope="module")
def fields():
    microscope = Microscope(4)
    return [microscope.field(["neutrophil", "lymphocyte", "monocyte"]).jpeg() for _ in range(5)]


def of_packed(heard):
    return [cell for cell in heard.catch_up().cells() if "packed" in cell["capture"]]


def test_order_workers_and_restarts_change_no_cell(heard, station, packed, fields, tmp_path):
    files = [("A/packed.png", packed), *((f"A/{n}.jpg", field) for n, field in enumerate(fields))]
    shuffled = random.Random(0).sample(files, len(files))
    runs = {
        "packed-first": [files[:1], files[1:3], files[3:]],
        "packed-last": [files[:0:-1], files[:1]],
        "together": [shuffled],
    }
    for workers, (name, lives) in enumerate(runs.items(), 1):
        own = Station(tmp_path / name).configure(
            station=name, broker=station.settings["broker"], captures={"workers": workers}
        )
        for life in lives:
            for file in life:
                own.add(*file)
            own.once()
    keys = ("capture", "x", "y", "label", "confidence", "prediction_set", "review_reasons")
    cells = heard.catch_up().cells()
    first, *others = (
        sorted([cell[key] for key in keys] for cell in cells if cell["station"] == name)
        for name in runs
    )
    assert len(first) == BLASTS + 3 * len(fields)
    assert others == [first, first]
    assert not any("unknown_scale" in cell["review_reasons"] for cell in cells)


def test_an_unknown_scale_is_said_until_the_case_shows_it(station, heard, packed, fields):
    station.start().add("A/packed.png", packed)
    heard.wait_for("capture")
    assert ["unknown_scale" in c["review_reasons"] for c in of_packed(heard)] == [True] * BLASTS
    station.add("A/1.jpg", fields[0])
    (capture,) = heard.wait_for("capture", capture="A/packed.png", revision=2)
    assert capture["um_per_px"] == pytest.approx(UM_PER_PX, rel=0.1)
    wait_until(lambda: heard.cases()["A"]["counts"]["blast"] == BLASTS)
    assert ["unknown_scale" in c["review_reasons"] for c in of_packed(heard)] == [False] * BLASTS
    heard.assert_cases_agree_with_cells()


def test_another_case_from_the_same_camera_lends_its_scale(station, heard, packed, fields):
    station.add("A/packed.png", packed)
    station.add("B/1.jpg", fields[0])
    station.once()
    scales = [capture["um_per_px"] for capture in heard.catch_up().captures()]
    assert scales[0] == pytest.approx(scales[1], rel=0.025)
    assert not any("unknown_scale" in cell["review_reasons"] for cell in of_packed(heard))


def test_cutting_again_keeps_a_persons_decision_and_needs_no_file(station, heard, packed, fields):
    station.add("A/packed.png", packed)
    gone = station.add("B/packed.png", packed)
    station.once()
    decided = next(cell["id"] for cell in of_packed(heard) if cell["case_id"] == "A")
    with closing(Bench(station.state)) as bench:
        assert bench.review("reclassify", [decided], label="monocyte").ok
    gone.unlink()
    for case_id in "AB":
        station.add(f"{case_id}/1.jpg", fields[0])
    station.once()
    cells = {cell["id"]: cell for cell in of_packed(heard)}
    assert (cells[decided]["label"], cells[decided]["reviewed_by"]) == ("monocyte", "Ana")
    unknown = [c["case_id"] for c in cells.values() if "unknown_scale" in c["review_reasons"]]
    assert unknown == ["B"] * BLASTS


def test_a_configured_scale_is_known(pipeline, packed, tmp_path):
    told = Pipeline(Config(state=tmp_path, um_per_px=UM_PER_PX), pipeline.bundle, pipeline.backend)
    cells = told.analyse(Frame(packed)).cells
    assert [(c.prediction.label, c.detection.faults) for c in cells] == [("blast", ())] * BLASTS
