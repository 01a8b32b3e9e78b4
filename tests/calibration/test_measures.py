import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibration import metrics
from calibration.heads import Heads, softmax
from calibration.temperature import fit_temperature
from calibration.uncertainty import uncertainty


def test_members_that_agree_on_doubt_are_aleatoric_and_those_that_differ_epistemic():
    figures = uncertainty(np.array([[[0.5, 0.5], [0.5, 0.5]], [[1.0, 0.0], [0.0, 1.0]]]))
    assert figures.entropy == pytest.approx([np.log(2)] * 2)
    assert figures.aleatoric == pytest.approx([np.log(2), 0])
    assert figures.epistemic == pytest.approx([0, np.log(2)])
    assert figures.disagreement == pytest.approx([0, 0.5])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.floats(0, 1000))
def test_the_parts_of_uncertainty_are_never_negative(seed, spread):
    figures = uncertainty(softmax(np.random.default_rng(seed).normal(size=(9, 3, 5)) * spread))
    assert (np.array(figures) >= 0).all()
    assert figures.aleatoric + figures.epistemic == pytest.approx(figures.entropy)


def test_heads_give_each_masked_pass():
    random = np.random.default_rng(0)
    x, masks = random.random((40, 7), np.float32), random.integers(2, size=(4, 7)) * 2.0
    weight, bias = random.random((7, 2, 3), np.float32), random.random((2, 3), np.float32)
    logits = Heads([weight], [bias]).logits([x], [masks])
    assert logits[:, 0, 3, 1] == pytest.approx((x * masks[3]) @ weight[:, 1] + bias[1], rel=1e-5)


@pytest.mark.parametrize("temperature", [0.5, 3.0])
def test_the_temperature_that_made_the_labels_is_recovered(temperature):
    random = np.random.default_rng(0)
    logits = random.normal(size=(4000, 4)).astype(np.float32) * 2
    truth = np.eye(4, dtype=bool)[(logits + random.gumbel(size=logits.shape)).argmax(1)]
    found = fit_temperature(logits[:, None, None, None] * temperature, truth)
    assert found == pytest.approx(temperature, rel=0.05)


def test_a_few_right_cells_do_not_drive_the_temperature_to_zero():
    logits = np.eye(3, dtype=np.float32)[:, None, None, None] * 4
    assert 0.5 < fit_temperature(logits, np.eye(3, dtype=bool)) < 1


def test_figures_match_worked_examples():
    assert metrics.kappa(np.array([[20, 5], [10, 15]])) == pytest.approx(0.4)
    assert metrics.auc(np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1], bool)) == 0.75
    assert metrics.auc(np.ones(4), np.array([0, 0, 1, 1], bool)) == 0.5
    assert metrics.exact_interval(20, 100) == pytest.approx([0.127, 0.292], abs=1e-3)
    assert metrics.exact_interval(0, 100) == pytest.approx([0, 0.036], abs=1e-3)
    error = metrics.calibration_error(np.array([0.9, 0.9, 0.5, 0.5]), np.array([1, 1, 1, 0], bool))
    assert error == pytest.approx(0.05)


def test_measure_counts_blasts_reviews_and_sets():
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.7, 0.3], [0.95, 0.05]])
    truth, sets = np.array([0, 0, 1, 1, 1]), probabilities >= 0.3
    figures = metrics.measure(probabilities, truth, ["monocyte", "blast"], sets, sets.sum(1) != 1)
    expected = {
        "accuracy": 2 / 5,
        "blast_recall": 1 / 3,
        "false_blasts": 1 / 2,
        "blasts_caught": 2 / 3,
        "coverage": 4 / 5,
        "review_rate": 2 / 5,
        "accepted_accuracy": 2 / 3,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert figures["confusion"] == [[1, 1], [2, 1]]
    assert metrics.likely_mislabelled(probabilities, truth, 2).tolist() == [4, 3]


def test_undefined_figures_are_null_rather_than_nan():
    one = np.array([[1.0, 0.0]])
    figures = metrics.measure(one, np.array([0]), ["a", "b"], one > 0, np.array([True]))
    assert figures["kappa"] is figures["auc"] is figures["accepted_accuracy"] is None
    json.dumps(figures, allow_nan=False)
