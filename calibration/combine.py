"""Rules that act on the members' probabilities, before any conformal set.

Arrays are (cells, ..., members, classes). The ensemble's probabilities are the members' mean.
"""

import numpy as np

TRUSTS = (0.1, 0.25, 0.5, 0.75, 1.0)
TINY = 1e-12


def redivide(
    members: np.ndarray, opinions: np.ndarray, trust: np.ndarray | float, protected: np.ndarray
) -> np.ndarray:
    """Pool a second opinion with each member's, among the classes on which it has one.

    `opinions` is zero for the other classes, which keep their probability. The pooled shares go
    as own^(1 − trust) × opinion^trust. A `protected` label is never displaced.
    """
    asked = opinions > 0
    pooled = (members + TINY) ** (1 - trust) * opinions**trust * asked
    stake = (members * asked).sum(-1, keepdims=True)
    shares = pooled / (pooled.sum(-1, keepdims=True) + ~asked.any(-1, keepdims=True))
    after = np.where(asked, stake * shares, members)
    was, now = _label(members), _label(after)
    return np.where(protected[was] & (was != now), members, after)


def fit_trust(
    members: np.ndarray, opinions: np.ndarray, truth: np.ndarray, protected: np.ndarray
) -> float:
    """The likeliest of `TRUSTS` for these cells. Without evidence it is the lowest."""

    def loss(trust: float) -> float:
        pooled = redivide(members, opinions[:, None], trust, protected).mean(1)
        return -np.log((pooled * truth).sum(-1) + 1e-6).sum()

    return min(TRUSTS, key=loss)


def follow_vote(members: np.ndarray) -> np.ndarray:
    """Make the members' vote the label. With no majority, the first member decides.

    Where the mean prefers another class, the two change places, which keeps the uncertainty.
    """
    votes = members.argmax(-1)
    support = (votes[..., None] == votes[..., None, :]).sum(-1)
    winner = np.take_along_axis(votes, support.argmax(-1)[..., None], -1)[..., None]
    leader, classes = _label(members), np.arange(members.shape[-1])
    order = np.where(classes == leader, winner, np.where(classes == winner, leader, classes))
    return np.take_along_axis(members, order, -1)


def _label(members: np.ndarray) -> np.ndarray:
    return members.sum(-2, keepdims=True).argmax(-1)[..., None]
