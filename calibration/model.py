"""Everything between features and prediction sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from calibration.combine import follow_vote, redivide
from calibration.conformal import HeldOut
from calibration.heads import Features, Heads, softmax, take
from calibration.novelty import Prototypes

PLAUSIBLE = 0.1  # the probability at which a class with no threshold of its own enters a set
BATCH = 256


@dataclass(frozen=True)
class Prediction:
    members: np.ndarray  # (cells, members, classes)
    folds: np.ndarray  # (cells, folds, classes)
    shipped: np.ndarray  # (cells, classes), by the heads that came with the bundle
    unaided: np.ndarray  # (cells, classes), before any second opinion
    pass_variance: np.ndarray  # over dropout passes, summed over classes; the members' mean
    novelty: np.ndarray

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.members.mean(1)

    @cached_property
    def labels(self) -> np.ndarray:
        return self.probabilities.argmax(1)

    def __getitem__(self, cells: np.ndarray) -> "Prediction":
        return Prediction(*(getattr(self, part.name)[cells] for part in fields(self)))

    @classmethod
    def join(cls, parts: Sequence["Prediction"]) -> "Prediction":
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


@dataclass(frozen=True)
class Model:
    heads: Heads  # the shipped head, then one for each fold; temperatures are folded in
    merge: np.ndarray  # (outputs, classes): 1 where an output is reported as the class
    held_out: HeldOut
    # Both are (label, class). A class with too few held-out cells enters the set of a cell with
    # that label at this probability by the shipped head, or beyond this novelty.
    caution: np.ndarray
    wariness: np.ndarray
    prototypes: Prototypes
    alpha: float
    labelled: np.ndarray  # for each class, whether the site labelled enough of it to check it
    trust: np.ndarray  # for each head, the weight of a second opinion
    protected: np.ndarray  # for each class, whether a second opinion must leave it as the label
    voting: bool

    def predict(
        self, features: Features, masks: Sequence[np.ndarray], opinions: np.ndarray | None = None
    ) -> Prediction:
        if len(features[0]) > BATCH:
            batches = (slice(start, start + BATCH) for start in range(0, len(features[0]), BATCH))
            return Prediction.join(
                [
                    self.predict(
                        take(features, b), masks, None if opinions is None else opinions[b]
                    )
                    for b in batches
                ]
            )
        # (cells, members, heads, classes, passes): reductions along the outputs are slow if last.
        logits = self.heads.logits(features, masks).transpose(0, 1, 3, 4, 2)
        passes = self.merge.T @ softmax(np.ascontiguousarray(logits), axis=-2)
        means = passes.mean(-1, dtype=np.float64)
        means /= means.sum(-1, keepdims=True)
        # A model with no folds is the shipped head alone.
        fitted = slice(min(1, means.shape[2] - 1), None)
        by_fold, trust = means[:, :, fitted].swapaxes(1, 2), self.trust[fitted]
        members = by_fold.mean(1)
        unaided = members.mean(1)
        if self.voting:
            by_fold, members = follow_vote(by_fold), follow_vote(members)
        if opinions is not None and opinions.any() and trust.any():
            opinions = opinions[:, None]
            by_fold = redivide(by_fold, opinions[:, None], trust[:, None, None], self.protected)
            members = redivide(members, opinions, trust.mean(), self.protected)
        return Prediction(
            members=members,
            folds=by_fold.mean(2),
            shipped=means[:, :, 0].mean(1),
            unaided=unaided,
            pass_variance=passes[:, :, fitted].mean(2).var(-1).sum(-1).mean(1),
            novelty=self.prototypes.novelty(features, members.mean(1).argmax(1)),
        )

    @cached_property
    def ranks(self) -> np.ndarray:
        return self.held_out.ranks(self.alpha)

    def sets(self, prediction: Prediction, alpha: float | None = None) -> np.ndarray:
        """(cells, classes) membership, at the calibration's α or another."""
        ranks = self.ranks if alpha is None else self.held_out.ranks(alpha)
        conformal = self.held_out.sets(prediction.folds, ranks)
        return self.complete(conformal, prediction, ranks, alpha or self.alpha)

    def complete(
        self, sets: np.ndarray, prediction: Prediction, ranks: np.ndarray, alpha: float
    ) -> np.ndarray:
        """Conformal sets, plus what caution adds. Adding classes can only raise coverage."""
        probabilities, labels = prediction.probabilities, prediction.labels
        suspected = (
            (probabilities >= PLAUSIBLE)
            | (prediction.shipped >= self.caution[labels])
            | (prediction.novelty[:, None] > self.wariness[labels])
        )
        sets = sets | (suspected & (ranks == 0))
        if self.held_out.shares_patients:
            # A few patients can all be easy, and set a threshold that the next one fails.
            sets |= probabilities >= 2 * alpha
        # A lone class other than the label must not pass for a confident answer.
        sets[np.arange(len(sets)), labels] = sets.any(1)
        # A person will look at an ambiguous cell anyway, so a further candidate costs no review.
        return sets | ((sets.sum(1, keepdims=True) > 1) & (probabilities >= alpha))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            **{f"weight.{member}": weight for member, weight in enumerate(self.heads.weights)},
            **{f"bias.{member}": bias for member, bias in enumerate(self.heads.biases)},
            **{f"held_out.{f.name}": getattr(self.held_out, f.name) for f in fields(HeldOut)},
            "merge": self.merge,
            "caution": self.caution,
            "wariness": self.wariness,
            "centres": self.prototypes.centres,
            "reach": self.prototypes.reach,
            "alpha": np.array(self.alpha),
            "labelled": self.labelled,
            "trust": self.trust,
            "protected": self.protected,
            "voting": np.array(self.voting),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Model":
        members = range(sum(name.startswith("weight.") for name in arrays))
        return cls(
            Heads([arrays[f"weight.{m}"] for m in members], [arrays[f"bias.{m}"] for m in members]),
            arrays["merge"],
            HeldOut(*(arrays[f"held_out.{part.name}"] for part in fields(HeldOut))),
            arrays["caution"],
            arrays["wariness"],
            Prototypes(arrays["centres"], arrays["reach"]),
            float(arrays["alpha"]),
            arrays["labelled"],
            # A calibration that was stored without these takes no second opinion.
            arrays.get("trust", np.zeros(len(arrays["bias.0"]))),
            arrays.get("protected", np.zeros_like(arrays["labelled"])),
            bool(arrays.get("voting", False)),
        )

    @classmethod
    def plain(cls, head: Heads, merge: np.ndarray, alpha: float = 0.05) -> "Model":
        """One head, with no thresholds and no notion of what is familiar."""
        classes, nothing = merge.shape[1], np.zeros(0, int)
        return cls(
            head,
            merge.astype(np.float32),
            HeldOut(np.zeros(0), nothing, nothing, nothing, np.arange(classes)),
            np.full((classes, classes), PLAUSIBLE),
            np.full((classes, classes), np.inf),
            Prototypes.unknown(classes, sum(map(len, head.weights))),
            alpha,
            np.zeros(classes, bool),
            np.zeros(1),
            np.zeros(classes, bool),
            False,
        )
