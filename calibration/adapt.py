"""Adapting the shipped heads to a site's cells."""

import numpy as np

from calibration.ensemble import Ensemble
from calibration.folds import FOLDS, assign_folds, sample_evenly
from calibration.heads import Heads, softmax, take
from calibration.novelty import MIN_CELLS
from calibration.refit import Refit
from calibration.sample import Sample
from calibration.temperature import cell_losses, fit_scales

MAX_REFIT_CELLS = 2000  # the refit's cost is cubic; all cells still set thresholds
USUAL_SCALES = np.array([0.3, 6.0])  # of the shipped head and the correction, in an adapted head
ABSENT = -1e4  # the shipped head's logit for a class that it lacks
POOL_WEIGHTS = (0.1, 0.25, 0.5, 0.75, 1.0)


def class_sizes(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels[labels >= 0], minlength=classes)


def is_fair_test(labels: np.ndarray, taught: np.ndarray, classes: int) -> np.ndarray:
    """Which cells a head that saw the `taught` ones can stand in for the calibration on.

    Where one patient has nearly all cells of a class, the head without that patient has not learnt
    the class, though the others have. Its scores would put the class in every set.
    """
    enough = np.minimum(MIN_CELLS, class_sizes(labels, classes) // 4)
    return (class_sizes(labels[taught], classes) >= enough)[labels] | (labels < 0)


def fit_pool_weight(ensemble: Ensemble, members: np.ndarray, sample: Sample) -> float:
    """The likeliest of `POOL_WEIGHTS` for these cells. Without evidence it is the lowest."""

    def loss(weight: float) -> float:
        pooled = ensemble.post_process(members, sample.inputs.added, weight).mean(1)
        return -np.log((pooled * sample.truth).sum(-1) + 1e-6).sum()

    return min(POOL_WEIGHTS, key=loss)


class HeadAdapter:
    """Makes the head for a fold from the other cells alone: weights, temperature and the choice."""

    def __init__(self, shipped: Ensemble, site: Sample, rehearsal: Sample, adapt: bool) -> None:
        self._shipped = shipped
        kinds = np.unique(site.truth, axis=0, return_inverse=True)[1].ravel()
        self._used = sample_evenly(kinds, site.patients, MAX_REFIT_CELLS // (kinds.max() + 1))
        self._site = site[self._used]
        self._truth = self._site.truth @ shipped.merge.T > 0
        absent = shipped.heads.biases[0][0] < ABSENT / 2
        self._new = absent @ shipped.merge > 0
        # In an adapted head, a new class starts level with the average output.
        self._start = shipped.heads @ np.where(
            absent, ~absent[:, None] / (~absent).sum(), np.eye(len(absent))
        )
        self._logits = self._start.logits(self._site.features, shipped.masks)
        self._refit = None
        if adapt:
            pairs = zip(self._site.features, rehearsal.features, strict=True)
            self._refit = Refit(
                [np.concatenate(pair) for pair in pairs],
                np.concatenate([self._site.truth, rehearsal.truth]),
                len(rehearsal.truth),
            )

    def fit(self, held_out: np.ndarray) -> tuple[Heads, bool, float]:
        """The head, whether it is adapted, and the pool weight of a second opinion."""
        hidden = held_out[self._used]
        cells = np.flatnonzero(~hidden)
        if len(cells) < 2:
            return self._shipped.heads, False, float(self._shipped.pool_weight[0])
        sharpness = fit_scales(self._logits[cells], self._truth[cells], np.ones(1))
        if self._refit:
            corrections, fair = self._unseen_corrections(hidden)
            cells = np.flatnonzero(fair) if fair.any() else cells
            plain, truth = self._logits[cells], self._truth[cells]
            both = np.concatenate([plain, corrections[cells]], axis=3)
            scales = fit_scales(both, truth, USUAL_SCALES)
            gain = cell_losses(plain, sharpness, truth) - cell_losses(both, scales, truth)
            if self._new.any() or gain.mean() > gain.std() / np.sqrt(len(gain)):
                head = self._start * scales[0] + self._correction(hidden) * scales[1]
                return head, True, self._pool_weight(both, scales, cells)
        pool_weight = self._pool_weight(self._logits[cells], sharpness, cells)
        return self._shipped.heads * sharpness[0], False, pool_weight

    def _pool_weight(self, logits: np.ndarray, scales: np.ndarray, cells: np.ndarray) -> float:
        """A second opinion is not refitted, so the site's cells say how far it holds here."""
        if not self._shipped.pool_weight.any():
            return 0.0
        members = softmax(scales.astype(np.float32) @ logits).mean(2) @ self._shipped.merge
        return fit_pool_weight(self._shipped, members.astype(float), self._site[cells])

    def _correction(self, hidden: np.ndarray) -> Heads:
        assert self._refit
        return self._refit.without(np.flatnonzero(hidden)) @ self._shipped.merge.T

    def _unseen_corrections(self, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Logits of the cells that are not hidden, each from a refit that has not seen it either.

        Also which of those cells that is a fair test on.
        """
        cells = np.flatnonzero(~hidden)
        labels = self._site.labels[cells]
        folds = assign_folds(labels, self._site.patients[cells], FOLDS - 1)
        logits, fair = np.empty_like(self._logits), np.zeros_like(hidden)
        for fold in range(folds.max() + 1):
            own, unseen = cells[folds == fold], hidden.copy()
            unseen[own] = True
            features = take(self._site.features, own)
            logits[own] = self._correction(unseen).logits(features, self._shipped.masks)
            fair[own] = is_fair_test(labels, folds != fold, len(self._new))[folds == fold]
        return logits, fair
