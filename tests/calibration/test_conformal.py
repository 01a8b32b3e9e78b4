import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibration.conformal import (
    CalibrationScores,
    MondrianPredictor,
    cells_needed,
    conformal_rank,
    conformal_threshold,
    effective_size,
)
from calibration.folds import assign_folds, sample_evenly

quick = settings(max_examples=60, deadline=None, derandomize=True)
seeds = st.integers(0, 2**31)


def held_out(probability, label, classes, fold=None, patient=None):
    fold = np.zeros(len(label), int) if fold is None else fold
    patient = np.arange(len(label)) if patient is None else patient
    return CalibrationScores(probability, label, fold, patient, np.arange(classes))


def test_scores_1_to_19_give_18_at_alpha_a_tenth():
    assert conformal_threshold(np.arange(19, 0, -1), 0.1) == 18


@pytest.mark.parametrize(("alpha", "needed"), [(0.05, 19), (0.1, 9), (0.2, 4), (0.03, 33)])
def test_too_few_cells_support_no_threshold(alpha, needed):
    assert cells_needed(alpha) == needed
    assert conformal_threshold(np.arange(needed), alpha) == needed - 1
    assert conformal_threshold(np.arange(needed - 1), alpha) == math.inf


@quick
@given(st.integers(1, 5000), st.integers(1, 50))
def test_the_rank_is_exact_where_floats_would_round(cells, percent):
    assert conformal_rank(cells, percent / 100) == -(-(cells + 1) * (100 - percent) // 100)


@quick
@given(seeds, st.sampled_from([0.05, 0.1, 0.2]))
def test_one_fold_is_split_conformal_prediction(seed, alpha):
    random = np.random.default_rng(seed)
    label, own = random.integers(3, size=70), random.random(70).round(2)
    new = random.random((40, 3)).round(2)
    scores = held_out(own, label, 3)
    thresholds = np.array([conformal_threshold(1 - own[label == c], alpha) for c in range(3)])
    expected = (1 - new <= thresholds) & np.isfinite(thresholds)
    assert (MondrianPredictor(scores, alpha).predict_set(new[:, None]) == expected).all()


@quick
@given(seeds)
def test_each_held_out_cell_is_compared_by_its_own_head(seed):
    random = np.random.default_rng(seed)
    label, fold = random.integers(3, size=(2, 50))
    own, new = random.random(50).round(1), random.random((6, 3, 3)).round(1)
    expected = [[((label == c) & (own <= cell[fold, c])).sum() for c in range(3)] for cell in new]
    assert held_out(own, label, 3, fold).rank_counts(new).tolist() == expected


def test_alike_cells_of_one_patient_count_for_less():
    random = np.random.default_rng(0)
    patients, noise = np.repeat(np.arange(10), 30), random.random(300)
    assert effective_size(noise, np.arange(300)) == 300
    assert effective_size(noise, patients) > 150
    assert effective_size(patients + noise / 100, patients) == pytest.approx(10, abs=0.5)


def test_the_lower_bound_is_that_of_the_order_statistic():
    scores = held_out(np.linspace(0, 1, 22), np.array([0] * 19 + [1] * 3), 2)
    bound, unsupported = MondrianPredictor(scores, 0.05).lower_bounds()
    assert bound == pytest.approx(0.05 ** (1 / 19))
    assert np.isnan(unsupported)


@quick
@given(seeds, st.integers(2, 30))
def test_no_patient_is_in_two_folds_and_no_fold_is_empty(seed, count):
    random = np.random.default_rng(seed)
    patients, labels = random.integers(count, size=100), random.integers(4, size=100)
    folds = assign_folds(labels, patients, 5)
    assert all(len(set(folds[patients == patient])) == 1 for patient in set(patients))
    assert set(folds) == set(range(min(5, len(set(patients)))))


def test_folds_share_out_each_class():
    labels = np.repeat([0, 1, 2], [50, 10, 5])
    for patients in (np.arange(65), np.zeros(65, int)):
        folds = assign_folds(labels, patients, 5)
        assert all(np.bincount(labels[folds == fold]).tolist() == [10, 2, 1] for fold in range(5))


def test_an_even_sample_does_not_let_one_patient_crowd_out_the_rest():
    patients = np.repeat([0, 1, 2], [100, 5, 5])
    chosen = sample_evenly(np.zeros(110, int), patients, 15)
    assert np.bincount(patients[chosen]).tolist() == [5, 5, 5]
