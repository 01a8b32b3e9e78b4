import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from agent.cli.figures import print_figures
from agent.datasets.labels import Record, read_labels
from agent.errors import UserError
from agent.evaluation.calibrate import calibrate
from agent.evaluation.evaluate import evaluate
from agent.vision.frame import Frame
from calibration.report import render_report


@pytest.fixture(scope="module")
def fields(sample):
    return read_labels(sample / "fields.csv", site="bccd")


def test_the_calibrated_sample_is_covered(calibrated, agent, sample, tmp_path):
    options = ["--split", "test", "--state", calibrated.state, "--report", tmp_path / "r.html"]
    figures = json.loads(agent("evaluate", sample / "cells.csv", "--json", *options).stdout)
    assert figures["cells"] == 502 and figures["calibrated"]
    assert figures["coverage"] > 0.92
    assert figures["accepted_accuracy"] > figures["accuracy"] > 0.8
    assert figures["sites"]["barcelona"]["accuracy"] > 0.9
    assert len(figures["members"]) == 3
    assert [level["alpha"] for level in figures["by_alpha"]] == [0.05, 0.1, 0.2]
    assert "Kappa" in Path(figures["report"]).read_text()


def test_it_measures_what_the_daemon_would_say(calibrated, station, records):
    pipeline, chosen = station(calibrated), records("test", 12, "blast", "lymphocyte")
    predictions = []
    for frame in (Frame.read(record.path) for record in chosen):
        result = pipeline.analyse(frame, centres=[frame.centre])
        predictions.append(result.cells[0].prediction)
    figures, _ = evaluate(pipeline, chosen)
    pairs = list(zip(predictions, chosen, strict=True))
    assert figures["accuracy"] == np.mean([v.label == r.label for v, r in pairs])
    assert figures["coverage"] == np.mean([r.label in v.prediction_set for v, r in pairs])
    assert figures["review_rate"] == np.mean([bool(v.review_reasons) for v in predictions])


def test_restricting_classes_drops_the_others_and_renormalises(pipeline, records):
    chosen = records("test", 6, "neutrophil_band", "lymphocyte", "blast")
    figures, _ = evaluate(pipeline, chosen, only=["neutrophil", "lymphocyte"])
    assert figures["classes"] == ["neutrophil", "lymphocyte"] and figures["cells"] == 12
    assert min(point["confidence"] for point in figures["reliability"]) >= 0.5
    with pytest.raises(UserError, match="no class hairy_cell"):
        evaluate(pipeline, chosen, only=["hairy_cell"])


@pytest.mark.parametrize("typed", [0, 2])
def test_untyped_and_unknown_types_stay_out_of_accuracy(pipeline, records, typed, capsys):
    first, second, *rest = records("test", 2 + typed, "monocyte")
    chosen = [replace(first, label="leukocyte"), replace(second, label="promonocyte"), *rest]
    figures, suspects = evaluate(pipeline, chosen)
    assert (figures["cells"], figures["untyped"], figures["unfamiliar"]["cells"]) == (typed, 1, 1)
    assert "promonocyte" in render_report("Evaluation", figures, suspects)
    print_figures(figures)
    assert "does not know" in capsys.readouterr().out


def test_whole_frames_go_through_the_finder(pipeline, fields, tmp_path):
    cv2.imwrite(str(tmp_path / "blank.png"), np.full((480, 640, 3), (200, 210, 220), np.uint8))
    boxed = fields[:12]
    base = evaluate(pipeline, boxed)[0]["finder"]
    assert base["recall"] > 0.9
    empty = [Record(tmp_path / "blank.png", "monocyte", box=(9, 9, 99, 99), site="bccd")]
    unboxed = [replace(fields[20], label=None, box=None)]
    figures, _ = evaluate(pipeline, boxed + empty + unboxed)
    assert figures["finder"]["recall"] == pytest.approx(base["recall"] * 12 / 13)
    assert figures["finder"]["precision"] < base["precision"]
    assert figures["cells"] + figures["untyped"] + figures["missed"] == 13


def test_a_box_outside_its_frame_is_named(pipeline, fields):
    with pytest.raises(UserError, match="outside the 640×480 image"):
        evaluate(pipeline, [replace(fields[0], box=(900, 0, 990, 90))])


def test_boxes_on_frames_calibrate_a_new_site(station, fields):
    pipeline = station()
    outcome = calibrate(pipeline, fields[::2])
    assert outcome.summary.um_per_px == pytest.approx(0.073, rel=0.25)
    assert "neutrophil" in outcome.summary.covered
    figures, _ = evaluate(pipeline, fields[1::2])
    assert figures["accuracy"] >= max(0.85, figures["before"]["accuracy"] - 0.03)
