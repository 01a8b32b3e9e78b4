"""The shipped verifier heads, and the routes that every tandem follows."""

from dataclasses import replace

import numpy as np
import pytest

from agent.models.additions import LOOKALIKES, STAGES, TandemPlan
from agent.models.bundle import Bundle
from agent.models.tandem import START, answer_key, consult
from agent.site.store import CalibrationStore
from agent.vision.frame import Frame
from calibration.model import Model

ROUTES = {"lymphocyte": ["lymphocyte_verifier"], "erythroblast": ["erythroblast_verifier"]}
PLAN = TandemPlan(stages=tuple(STAGES), routes=ROUTES, in_question=0.2, settled=1)
FIRST_BUNDLE = "ensemble-25184ee77ef3"


def answers(step_one):
    stages = {
        START: [0.4, 0.1, 0.3, 0.1],
        "step_one": step_one,
        "lymphocyte_verifier": [0.1, 0.2, 0.7],
        "erythroblast_verifier": [0.8, 0.1, 0.1],
    }
    return {answer_key(stage): np.array([row, 0 * np.array(row)]) for stage, row in stages.items()}


@pytest.mark.parametrize(
    ("step_one", "verifiers", "label"),
    [
        ([0, 0, 0, 0.2, 0.7, 0.1], ["lymphocyte_verifier"], "reactive_lymphocyte"),
        ([0, 0, 0, 0.1, 0.2, 0.7], ["erythroblast_verifier"], "lymphocyte"),
        ([0, 0, 0, 0.7, 0.2, 0.1], [], "monocyte"),
    ],
)
def test_step_one_chooses_the_verifier_that_has_the_last_word(step_one, verifiers, label):
    opinions = consult(PLAN, answers(step_one))
    assert [stage for stage, ran in opinions.ran.items() if ran[0]] == ["step_one", *verifiers]
    assert LOOKALIKES[opinions.shares[0].argmax()] == label
    assert opinions.shares.sum(1) == pytest.approx([1, 0])
    assert not any(ran[1] for ran in opinions.ran.values())


def test_a_route_needs_its_stage():
    with pytest.raises(ValueError, match="stages lacks erythroblast_verifier"):
        TandemPlan(stages=("lymphocyte_verifier",), routes=ROUTES, in_question=0.2, settled=1)


@pytest.fixture(scope="module")
def surveys(pipeline, records):
    chosen = records("test", 40, "reactive_lymphocyte", "blast") + records("test", 8, "eosinophil")
    frames = [Frame.read(record.path) for record in chosen]
    return [pipeline.look(f, [(f.width / 2, f.height / 2)], 0.1) for f in frames]


def test_the_verifiers_find_more_reactive_cells_and_take_nothing_from_blasts(pipeline, surveys):
    results = pipeline.judge(surveys)
    plain = replace(pipeline.shipped, tandem=None)
    pairs = [(result.cells[0].verdict, plain(result.features)[0]) for result in results]
    for after, before in pairs:
        assert after.probabilities["blast"] == before.probabilities["blast"]
        assert before.label != "blast" or after.label == "blast"
        assert after.tandem_stages or after.probabilities == before.probabilities
        unaided = max(LOOKALIKES, key=before.probabilities.get)
        assert after.tandem_disagreed == (after.tandem_label not in ("", unaided))
    found, found_before = np.sum(
        [[v.label == "reactive_lymphocyte" for v in p] for p in pairs[:40]], 0
    )
    assert found > found_before
    assert not any(after.tandem_stages for after, _ in pairs[80:])


def test_a_batch_changes_no_digit(pipeline, surveys):
    together = pipeline.judge(surveys[::8])
    for survey, result in zip(surveys[::8], together, strict=True):
        (alone,) = pipeline.judge([survey])[0].cells
        assert (alone.verdict, alone.attention) == (
            result.cells[0].verdict,
            result.cells[0].attention,
        )


def test_a_calibration_fits_its_trust_in_the_verifiers(calibrated, station, surveys):
    pipeline = station(calibrated)
    assert (pipeline.classifier.model.trust > 0).all()
    verdicts = [result.cells[0].verdict for result in pipeline.judge(surveys[:40])]
    assert any(verdict.tandem_stages and verdict.calibrated for verdict in verdicts)
    assert np.mean(["reactive_lymphocyte" in v.prediction_set for v in verdicts]) >= 0.8


def test_a_calibration_from_before_the_verifiers_holds_without_them(
    calibrated, station, surveys, tmp_path, monkeypatch
):
    current = station(calibrated).standing.calibration
    arrays = current.model.to_arrays()
    first_format = {k: v for k, v in arrays.items() if k not in ("trust", "protected", "voting")}
    summary = current.summary.model_copy(update={"id": "earlier", "bundle": FIRST_BUNDLE})
    with monkeypatch.context() as patch:
        patch.setattr(Model, "to_arrays", lambda _: first_format)
        CalibrationStore(tmp_path / "state").save(replace(current, summary=summary), "")
    pipeline = station()
    assert Bundle.open().id != FIRST_BUNDLE and pipeline.calibration_status()["calibrated"]
    without = replace(pipeline.classifier, tandem=None, model=current.model)
    for result in pipeline.judge(surveys[:10]):
        assert result.cells[0].verdict.probabilities == without(result.features)[0].probabilities
        assert result.cells[0].verdict.tandem_stages == ()
