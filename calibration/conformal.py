"""Conformal prediction with the score 1 − p(true class)."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np


def conformal_rank(cells: int, alpha: float) -> int:
    """⌈(n+1)(1−α)⌉, in exact arithmetic. A rank above `cells` means that they are too few."""
    return math.ceil((cells + 1) * (1 - Fraction(str(alpha))))


def cells_needed(alpha: float) -> int:
    """The fewest held-out cells that can support coverage of 1 − α."""
    return math.ceil(1 / Fraction(str(alpha))) - 1


def conformal_threshold(scores: np.ndarray, alpha: float) -> float:
    """The score that a new exchangeable cell stays within, with probability 1 − α or more."""
    rank = conformal_rank(len(scores), alpha)
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else math.inf


def effective_size(values: np.ndarray, patients: np.ndarray) -> float:
    """How many independent cells these are worth, given how alike one patient's values are.

    This is Kish's design effect, with the intraclass correlation of the values' ranks.
    """
    _, patient, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    cells, groups = len(values), len(sizes)
    if groups in (1, cells) or np.ptp(values) == 0:
        return float(groups)
    ranks = np.searchsorted(np.sort(values), values).astype(float)
    means = np.bincount(patient, ranks) / sizes
    between = (sizes * (means - ranks.mean()) ** 2).sum() / (groups - 1)
    within = ((ranks - means[patient]) ** 2).sum() / (cells - groups)
    company = (sizes**2).sum() / cells
    typical = (cells - company) / (groups - 1)
    likeness = max(0.0, (between - within) / (between + (typical - 1) * within))
    return float(cells / (1 + (company - 1) * likeness))


@dataclass(frozen=True)
class HeldOut:
    """Cells that were scored by a head which had not seen them, one head for each fold.

    A class enters a new cell's set when enough held-out cells fitted their own class no better
    than the new cell fits this one, each comparison made by the held-out cell's own head. That
    is cross-conformal prediction. With one fold it is split conformal prediction.
    """

    probability: np.ndarray  # of the cell's true class
    label: np.ndarray
    fold: np.ndarray
    patient: np.ndarray
    pool: np.ndarray  # for each class, the group of classes that share its threshold

    @cached_property
    def counts(self) -> np.ndarray:
        """For each class, the number of cells behind its threshold."""
        return np.bincount(self.pool[self.label], minlength=len(self.pool))[self.pool]

    @cached_property
    def effective_counts(self) -> np.ndarray:
        pooled = (self.pool[self.label] == pool for pool in self.pool)
        return np.array([effective_size(self.probability[c], self.patient[c]) for c in pooled])

    @cached_property
    def shares_patients(self) -> bool:
        return len(np.unique(self.patient)) < len(self.patient)

    def ranks(self, alpha: float) -> np.ndarray:
        """Each class's rank; 0 where its cells are too few."""
        ranks = np.array([conformal_rank(cells, alpha) for cells in self.counts.tolist()])
        return np.where(ranks <= self.counts, ranks, 0)

    def sets(self, probabilities: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """(cells, classes) membership, from (cells, folds, classes) probabilities."""
        return (self.no_better(probabilities) > self.counts - ranks) & (ranks > 0)

    def no_better(self, probabilities: np.ndarray) -> np.ndarray:
        """For each cell and class, how many held-out cells fitted no better."""
        start = self._key(np.arange(probabilities.shape[1])[:, None], self.pool, 0.0)
        below = np.searchsorted(self._sorted, start + probabilities, side="right")
        return (below - np.searchsorted(self._sorted, start)).sum(1)

    def lower_bounds(self, alpha: float, confidence: float = 0.95) -> np.ndarray:
        """Coverage that this one calibration reaches with `confidence`; NaN if none is claimed."""
        from scipy.special import betaincinv

        ranks = self.ranks(alpha)
        share = np.where(ranks > 0, ranks / (self.counts + 1), np.nan)
        size = self.effective_counts + 1
        return betaincinv(share * size, (1 - share) * size, 1 - confidence)

    @cached_property
    def _sorted(self) -> np.ndarray:
        return np.sort(self._key(self.fold, self.pool[self.label], self.probability))

    def _key(self, fold: np.ndarray, pool: np.ndarray, value: np.ndarray | float) -> np.ndarray:
        """Lays every fold's and pool's probabilities end to end, so that one search serves all."""
        return 2.0 * (fold.astype(np.int64) * len(self.pool) + pool) + value
