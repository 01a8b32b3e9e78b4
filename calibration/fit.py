"""Adapt, then calibrate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibration.combine import fit_trust
from calibration.conformal import HeldOut
from calibration.folds import assign_folds, sample_evenly
from calibration.heads import Heads, softmax, take
from calibration.model import PLAUSIBLE, Model, Prediction
from calibration.novelty import MIN_CELLS
from calibration.refit import Refit
from calibration.sample import Sample
from calibration.temperature import cell_losses, fit_scales

FOLDS = 5
MAX_REFIT_CELLS = 2000  # the refit's cost is cubic; all cells still set thresholds
USUAL_SCALES = np.array([0.3, 6.0])  # of the shipped head and the correction, in an adapted head
ABSENT = -1e4  # the shipped head's logit for a class that it lacks
MAJORITY = 0.5
# The shares of a label's own cells that may go to review on suspicion of a dangerous class.
SUSPECTED_SHARE = 0.05
ATYPICAL_SHARE = 0.1


@dataclass(frozen=True)
class Method:
    alpha: float = 0.05
    adapt: bool = True  # or else only the temperature is refitted
    per_class: bool = True  # or else one threshold serves all labelled classes
    cross: bool = True  # or else half of the cells are held out, and fit nothing


@dataclass(frozen=True)
class Fit:
    model: Model
    adapted: list[bool]  # for each fold, whether its head is more than the shipped one
    # What heads and thresholds that had not seen them made of the cells at these indices.
    cells: np.ndarray
    prediction: Prediction

    def sets(self, alpha: float) -> np.ndarray:
        """Those cells' sets, each by the other folds' scores, which shows what patients change."""
        held_out, ranks = self.model.held_out, self.model.held_out.ranks(alpha)
        flat = replace(held_out, fold=np.zeros_like(held_out.fold))
        sets = flat.sets(self.prediction.folds, ranks)
        for fold in np.unique(held_out.fold):
            own = held_out.fold == fold
            others = HeldOut(
                flat.probability[~own],
                flat.label[~own],
                flat.fold[~own],
                flat.patient[~own],
                flat.pool,
            )
            share = (others.no_better(self.prediction.folds[own]) + 0.5) / (others.counts + 1)
            inside = (share >= 1 - ranks / (held_out.counts + 1)) & (ranks > 0)
            sets[own] = np.where(2 * others.counts >= held_out.counts, inside, sets[own])
        return self.model.complete(sets, self.prediction, ranks, alpha)


def with_new_classes(shipped: Model, count: int) -> Model:
    """The model with `count` more classes, which it never predicts."""
    if not count:
        return shipped
    outputs, classes = shipped.merge.shape
    heads = shipped.heads @ np.eye(outputs, outputs + count)
    for bias in heads.biases:
        bias[:, outputs:] = ABSENT
    merge = np.pad(shipped.merge, (0, count))
    merge[outputs:, classes:] = np.eye(count)
    grown = Model.plain(heads, merge, shipped.alpha)
    grown.prototypes.centres[:classes] = shipped.prototypes.centres
    grown.prototypes.reach[:classes] = shipped.prototypes.reach
    protected = np.pad(shipped.protected, (0, count))
    return replace(grown, trust=shipped.trust, protected=protected, voting=shipped.voting)


def fit_thresholds(model: Model, masks: Sequence[np.ndarray], sample: Sample) -> Model:
    """Split conformal thresholds for a model of one head, which has not seen `sample`."""
    sample = sample[np.flatnonzero(sample.labels >= 0)]
    own = model.predict(sample.features, masks, sample.opinions).probabilities[sample.truth]
    scores = HeldOut(own, sample.labels, 0 * sample.labels, sample.patients, model.held_out.pool)
    return replace(model, held_out=scores)


def fit_site(
    shipped: Model,
    masks: Sequence[np.ndarray],
    site: Sample,
    rehearsal: Sample,
    dangerous: np.ndarray,
    method: Method,
    each: Callable[..., Iterable] = map,
) -> Fit:
    """Fit `shipped` to a site.

    `dangerous` is (label, class), true where the class can pass for the label and must not.
    `each` is a `map`, which may run the folds in parallel.
    """
    labels = site.labels
    folds = assign_folds(labels, site.patients, FOLDS if method.cross else 2)
    held = range(folds.max() + 1 if method.cross else 1)
    adapter = _Adapter(shipped, masks, site, rehearsal, method.adapt)
    heads, adapted, trusts = zip(*each(adapter.fit, [folds == fold for fold in held]), strict=True)
    model = replace(
        shipped,
        heads=Heads.join([shipped.heads, *heads]),
        prototypes=shipped.prototypes.refitted(site.features, labels, folds),
        alpha=method.alpha,
        trust=np.array([*shipped.trust, *trusts]),
        labelled=_examples(labels, len(dangerous)) >= MIN_CELLS,
    )

    scored, predictions = [], []
    for fold, head in enumerate(heads):
        fair = _fair(labels, folds != fold, len(dangerous)) | (not method.adapt)
        scored.append(np.flatnonzero((folds == fold) & (labels >= 0) & fair))
        heads_alone = Heads.join([shipped.heads, head])
        alone = replace(model, heads=heads_alone, trust=model.trust[[0, 1 + fold]])
        unseen = site[scored[-1]]
        predictions.append(alone.predict(unseen.features, masks, unseen.opinions))
    cells, prediction = np.concatenate(scored), Prediction.join(predictions)

    pool = np.arange(len(dangerous))
    if not method.per_class and len(cells):
        pool[labels[cells]] = labels[cells].min()
    own = prediction.probabilities[site.truth[cells]]
    scores = HeldOut(own, labels[cells], folds[cells], site.patients[cells], pool)
    caution, wariness = _guards(prediction, labels[cells], dangerous)
    model = replace(model, held_out=scores, caution=caution, wariness=wariness)
    return Fit(model, list(adapted), cells, prediction)


def _examples(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels[labels >= 0], minlength=classes)


def _fair(labels: np.ndarray, taught: np.ndarray, classes: int) -> np.ndarray:
    """Which cells a head that saw the `taught` ones can stand in for the calibration on.

    Where one patient has nearly all cells of a class, the head without that patient has not learnt
    the class, though the others have. Its scores would put the class in every set.
    """
    enough = np.minimum(MIN_CELLS, _examples(labels, classes) // 4)
    return (_examples(labels[taught], classes) >= enough)[labels] | (labels < 0)


def _guards(
    held_out: Prediction, labels: np.ndarray, dangerous: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`Model.caution` and `Model.wariness`.

    A class is suspected where the shipped head sees more of it than in the label's own cells.
    Where a mistake is dangerous, so is any cell that is not typical of the label.
    """
    caution, wariness = np.full(dangerous.shape, MAJORITY), np.full(dangerous.shape, np.inf)
    for label in np.flatnonzero(np.bincount(labels) >= MIN_CELLS):
        own = held_out[labels == label]
        unusual = np.quantile(own.shipped, 1 - SUSPECTED_SHARE, axis=0).clip(PLAUSIBLE, MAJORITY)
        caution[label] = np.where(dangerous[label], unusual, own.shipped.max(0).clip(min=MAJORITY))
        typical = own.novelty[own.labels == label]
        wariness[label, dangerous[label]] = (
            np.quantile(typical, 1 - ATYPICAL_SHARE) if len(typical) else 0
        )
    return np.where(dangerous.any(0), caution.clip(max=MAJORITY), caution), wariness


class _Adapter:
    """Makes the head for a fold from the other cells alone: weights, temperature and the choice."""

    def __init__(
        self,
        shipped: Model,
        masks: Sequence[np.ndarray],
        site: Sample,
        rehearsal: Sample,
        adapt: bool,
    ) -> None:
        self._shipped, self._masks = shipped, masks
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
        self._logits = self._start.logits(self._site.features, masks)
        self._refit = None
        if adapt:
            pairs = zip(self._site.features, rehearsal.features, strict=True)
            self._refit = Refit(
                [np.concatenate(pair) for pair in pairs],
                np.concatenate([self._site.truth, rehearsal.truth]),
                len(rehearsal.truth),
            )

    def fit(self, held_out: np.ndarray) -> tuple[Heads, bool, float]:
        """The head, whether it is adapted, and its trust in a second opinion."""
        hidden = held_out[self._used]
        cells = np.flatnonzero(~hidden)
        if len(cells) < 2:
            return self._shipped.heads, False, float(self._shipped.trust[0])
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
                return head, True, self._trust(both, scales, cells)
        trust = self._trust(self._logits[cells], sharpness, cells)
        return self._shipped.heads * sharpness[0], False, trust

    def _trust(self, logits: np.ndarray, scales: np.ndarray, cells: np.ndarray) -> float:
        """A second opinion is not refitted, so the site's cells say how far it holds here."""
        if self._site.opinions is None:
            return 0.0
        members = softmax(scales.astype(np.float32) @ logits).mean(2) @ self._shipped.merge
        opinions, truth = self._site.opinions[cells], self._site.truth[cells]
        return fit_trust(members.astype(float), opinions, truth, self._shipped.protected)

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
            logits[own] = self._correction(unseen).logits(features, self._masks)
            fair[own] = _fair(labels, folds != fold, len(self._new))[folds == fold]
        return logits, fair
