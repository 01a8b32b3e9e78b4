"""Uncertainty of an ensemble, in nats."""

from typing import NamedTuple

import numpy as np


class Uncertainty(NamedTuple):
    entropy: np.ndarray  # of the members' mean
    aleatoric: np.ndarray  # the mean of the members' entropies
    epistemic: np.ndarray  # their difference
    disagreement: np.ndarray  # the L1 norm of the variance across members


def entropy(probabilities: np.ndarray) -> np.ndarray:
    return (probabilities * -np.log(np.maximum(probabilities, 1e-30))).sum(-1).clip(min=0)


def uncertainty(members: np.ndarray) -> Uncertainty:
    """From (cells, members, classes) probabilities."""
    total = entropy(members.mean(1))
    aleatoric = np.minimum(entropy(members).mean(1), total)  # only rounding can exceed it
    return Uncertainty(total, aleatoric, total - aleatoric, members.var(1).sum(-1))
