import numpy as np
import pytest

from calibration.combine import TRUSTS, fit_trust, follow_vote, redivide

BLAST = np.arange(6) == 0
ASKED = np.array([0, 0, 1, 1, 1, 0], bool)


def random_cells(seed, cells=2000):
    rng = np.random.default_rng(seed)
    members = rng.dirichlet(np.full(6, 0.5), (cells, 3))
    return members, (rng.dirichlet(np.full(6, 0.3), cells) + 1e-9) * ASKED


@pytest.mark.parametrize("trust", TRUSTS)
def test_a_second_opinion_moves_probability_only_among_its_classes_and_spares_blasts(trust):
    members, opinions = random_cells(0)
    after = redivide(members, opinions[:, None], trust, BLAST)
    np.testing.assert_array_equal(after[..., ~ASKED], members[..., ~ASKED])
    np.testing.assert_allclose(after.sum(-1), 1)
    was, now = members.mean(1).argmax(1), after.mean(1).argmax(1)
    assert (now[was == 0] == 0).all()
    assert (now != was).any()


def test_the_guard_is_what_spares_them():
    members, opinions = np.array([[[0.4, 0, 0.3, 0.3, 0, 0]]]), np.array([[[0, 0, 99, 1, 1, 0]]])
    assert redivide(members, opinions, 1, ~np.ones(6, bool)).argmax() == 2
    np.testing.assert_array_equal(redivide(members, opinions, 1, BLAST), members)


def test_a_cell_with_no_opinion_is_untouched():
    members, opinions = random_cells(1)
    np.testing.assert_array_equal(redivide(members, 0 * opinions[:, None], 0.5, BLAST), members)


def test_trust_follows_the_evidence():
    members, guesses = random_cells(2)
    truth = np.eye(6, dtype=bool)[np.random.default_rng(0).integers(2, 5, len(members))]
    assert fit_trust(members, (truth + 0.05) * ASKED, truth, BLAST) == max(TRUSTS)
    informed = 0.3 * members + 0.7 * truth[:, None]
    assert fit_trust(informed, guesses, truth, BLAST) == min(TRUSTS)


def test_the_majority_wins_or_else_the_first_member():
    members, _ = random_cells(3)
    first, second, third = members.argmax(2).T
    after = follow_vote(members)
    assert (after.mean(1).argmax(1) == np.where(second == third, second, first)).all()
    np.testing.assert_array_equal(np.sort(after), np.sort(members))
