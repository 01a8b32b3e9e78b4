from types import SimpleNamespace

import numpy as np
import pytest

from agent.models.postprocessors.tandem import log_linear_pool
from agent.models.postprocessors.voting import Voting
from calibration.adapt import POOL_WEIGHTS, fit_pool_weight
from calibration.sample import Inputs, Sample

BLAST = [0]
ASKED = np.array([0, 0, 1, 1, 1, 0], bool)


def random_cells(seed, cells=2000):
    rng = np.random.default_rng(seed)
    members = rng.dirichlet(np.full(6, 0.5), (cells, 3))
    return members, (rng.dirichlet(np.full(6, 0.3), cells) + 1e-9) * ASKED


@pytest.mark.parametrize("weight", POOL_WEIGHTS)
def test_a_second_opinion_moves_probability_only_among_its_classes_and_spares_blasts(weight):
    members, opinions = random_cells(0)
    after = log_linear_pool(members, opinions[:, None], weight, BLAST)
    np.testing.assert_array_equal(after[..., ~ASKED], members[..., ~ASKED])
    np.testing.assert_allclose(after.sum(-1), 1)
    was, now = members.mean(1).argmax(1), after.mean(1).argmax(1)
    assert (now[was == 0] == 0).all()
    assert (now != was).any()


def test_the_guard_is_what_spares_them():
    members, opinions = np.array([[[0.4, 0, 0.3, 0.3, 0, 0]]]), np.array([[[0, 0, 99, 1, 1, 0]]])
    assert log_linear_pool(members, opinions, 1, []).argmax() == 2
    np.testing.assert_array_equal(log_linear_pool(members, opinions, 1, BLAST), members)


def test_a_cell_with_no_opinion_is_untouched():
    members, opinions = random_cells(1)
    np.testing.assert_array_equal(
        log_linear_pool(members, 0 * opinions[:, None], 0.5, BLAST), members
    )


def fitted_weight(members, opinions, truth):
    def pool(members, added, weight):
        return log_linear_pool(members, added["opinion"][:, None], weight, BLAST)

    sample = Sample(Inputs([members], {"opinion": opinions}), truth, np.arange(len(truth)))
    return fit_pool_weight(SimpleNamespace(post_process=pool), members, sample)


def test_the_pool_weight_follows_the_evidence():
    members, guesses = random_cells(2)
    truth = np.eye(6, dtype=bool)[np.random.default_rng(0).integers(2, 5, len(members))]
    assert fitted_weight(members, (truth + 0.05) * ASKED, truth) == max(POOL_WEIGHTS)
    informed = 0.3 * members + 0.7 * truth[:, None]
    assert fitted_weight(informed, guesses, truth) == min(POOL_WEIGHTS)


def test_the_majority_wins_or_else_the_first_member():
    members, _ = random_cells(3)
    first, second, third = members.argmax(2).T
    after = Voting().adjust(members, None, 0)
    assert (after.mean(1).argmax(1) == np.where(second == third, second, first)).all()
    np.testing.assert_array_equal(np.sort(after), np.sort(members))
