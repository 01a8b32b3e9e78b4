"""Everything between features and prediction sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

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
    # (label, class): for a class with too few held-out cells, the shipped head's probability at
    # which it enters the set of a cell with that label.
    caution: np.ndarray
    prototypes: Prototypes
    alpha: float
    labelled: np.ndarray  # for each class, whether the site labelled enough of it to check it

    def predict(self, features: Features, masks: Sequence[np.ndarray]) -> Prediction:
        if len(features[0]) > BATCH:
            batches = (slice(start, start + BATCH) for start in range(0, len(features[0]), BATCH))
            return Prediction.join([self.predict(take(features, b), masks) for b in batches])
        # (cells, members, heads, classes, passes): reductions along the outputs are slow if last.
        logits = self.heads.logits(features, masks).transpose(0, 1, 3, 4, 2)
        passes = self.merge.T @ softmax(np.ascontiguousarray(logits), axis=-2)
        means = passes.mean(-1, dtype=np.float64)
        means /= means.sum(-1, keepdims=True)
        # A model with no folds is the shipped head alone.
        fitted = slice(min(1, means.shape[2] - 1), None)
        members = means[:, :, fitted].mean(2)
        return Prediction(
            members=members,
            folds=means[:, :, fitted].mean(1),
            shipped=means[:, :, 0].mean(1),
            pass_variance=passes[:, :, fitted].mean(2).var(-1).sum(-1).mean(1),
            novelty=self.prototypes.novelty(features, members.mean(1).argmax(1)),
        )

    @cached_property
    def ranks(self) -> np.ndarray:
        return self.held_out.ranks(self.alpha)

    def sets(self, prediction: Prediction, alpha: float | None = None) -> np.ndarray:
        """(cells, classes) membership, at the calibration's α or another."""
        ranks = self.ranks if alpha is None else self.held_out.ranks(alpha)
        return self.complete(self.held_out.sets(prediction.folds, ranks), prediction, ranks)

    def complete(self, sets: np.ndarray, prediction: Prediction, ranks: np.ndarray) -> np.ndarray:
        """Conformal sets, plus what caution adds. Adding classes can only raise coverage."""
        suspected = prediction.shipped >= self.caution[prediction.labels]
        sets = sets | ((ranks == 0) & (suspected | (prediction.probabilities >= PLAUSIBLE)))
        # A lone class other than the label must not pass for a confident answer.
        sets[np.arange(len(sets)), prediction.labels] = sets.any(1)
        return sets

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            **{f"weight.{member}": weight for member, weight in enumerate(self.heads.weights)},
            **{f"bias.{member}": bias for member, bias in enumerate(self.heads.biases)},
            **{f"held_out.{f.name}": getattr(self.held_out, f.name) for f in fields(HeldOut)},
            "merge": self.merge,
            "caution": self.caution,
            "centres": self.prototypes.centres,
            "reach": self.prototypes.reach,
            "alpha": np.array(self.alpha),
            "labelled": self.labelled,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Model":
        members = range(sum(name.startswith("weight.") for name in arrays))
        return cls(
            Heads([arrays[f"weight.{m}"] for m in members], [arrays[f"bias.{m}"] for m in members]),
            arrays["merge"],
            HeldOut(*(arrays[f"held_out.{part.name}"] for part in fields(HeldOut))),
            arrays["caution"],
            Prototypes(arrays["centres"], arrays["reach"]),
            float(arrays["alpha"]),
            arrays["labelled"],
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
            Prototypes.unknown(classes, sum(map(len, head.weights))),
            alpha,
            np.zeros(classes, bool),
        )
