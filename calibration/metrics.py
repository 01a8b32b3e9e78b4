"""Measures of a classifier, as plain values that JSON can hold. Undefined ones are None."""

from collections.abc import Sequence
from typing import Any

import numpy as np

BINS = 15
ALPHAS = (0.05, 0.10, 0.20)
Figures = dict[str, Any]


def exact_interval(hits: int, total: int) -> tuple[float, float]:
    """The 95% interval of a share (Clopper and Pearson 1934)."""
    from scipy.special import betaincinv  # a third of the time that the daemon takes to start

    low = betaincinv(hits, total - hits + 1, 0.025) if hits > 0 else 0
    high = betaincinv(hits + 1, total - hits, 0.975) if hits < total else 1
    return float(low), float(high)


def rate(name: str, hits: np.ndarray) -> Figures:
    """The share of `hits` that are true, with its interval."""
    return {
        name: float(hits.mean()) if len(hits) else None,
        f"{name}_interval": list(exact_interval(int(hits.sum()), len(hits))) if len(hits) else None,
    }


def confusion(truth: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Rows are true classes."""
    return np.bincount(truth * classes + labels, minlength=classes**2).reshape(classes, classes)


def kappa(matrix: np.ndarray) -> float | None:
    total = matrix.sum()
    chance = matrix.sum(0) @ matrix.sum(1)
    return (
        float((total * matrix.trace() - chance) / (total**2 - chance))
        if chance < total**2
        else None
    )


def auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """The chance that a positive outscores a negative; ties count half."""
    if positive.all() or not positive.any():
        return None
    negatives = np.sort(scores[~positive])
    beaten = [np.searchsorted(negatives, scores[positive], side) for side in ("left", "right")]
    return float(np.mean(beaten) / len(negatives))


def reliability(confidence: np.ndarray, right: np.ndarray) -> list[Figures]:
    """Mean confidence and accuracy in each occupied one of equal-width bins."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return [
        {
            "cells": int((bins == index).sum()),
            "confidence": float(confidence[bins == index].mean()),
            "accuracy": float(right[bins == index].mean()),
        }
        for index in np.unique(bins)
    ]


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float | None:
    bins = reliability(confidence, right)
    gaps = sum(b["cells"] * abs(b["confidence"] - b["accuracy"]) for b in bins)
    return gaps / len(right) if bins else None


def risk_curve(confidence: np.ndarray, right: np.ndarray, points: int = 50) -> list[Figures]:
    """The error rate among the most confident cells, as more of them are accepted."""
    errors = np.cumsum(~right[np.argsort(-confidence, kind="stable")])
    counts = np.unique(np.ceil(np.linspace(0, len(right), points + 1)).astype(int))[1:]
    return [{"accepted": n / len(right), "risk": int(errors[n - 1]) / n} for n in counts.tolist()]


def headline(probabilities: np.ndarray, truth: np.ndarray, classes: Sequence[str]) -> Figures:
    """The figures that need no prediction sets."""
    labels = probabilities.argmax(1)
    right, present = labels == truth, np.unique(truth)
    probabilities = probabilities / (probabilities.sum(1, keepdims=True) + 1e-300)
    confidence = probabilities.max(1)
    aucs = [auc(probabilities[:, index], truth == index) for index in present]
    blast = classes.index("blast") if "blast" in classes else -1
    return {
        **rate("accuracy", right),
        "balanced_accuracy": _mean([right[truth == index].mean() for index in present]),
        "kappa": kappa(confusion(truth, labels, len(classes))),
        "auc": _mean([value for value in aucs if value is not None]),
        "calibration_error": calibration_error(confidence, right),
        **rate("blast_recall", right[truth == blast]),
        **rate("false_blasts", labels[truth != blast] == blast),
    }


def set_figures(sets: np.ndarray, truth: np.ndarray) -> Figures:
    sizes, covered = sets.sum(1), sets[np.arange(len(truth)), truth]
    return {
        **rate("coverage", covered),
        "mean_set_size": _mean(sizes.tolist()),
        "set_sizes": np.bincount(np.minimum(sizes, 3), minlength=4).tolist(),  # 0, 1, 2, more
        **rate("single", sizes == 1),
        **rate("risk", ~covered[sizes == 1]),
    }


def measure(
    probabilities: np.ndarray,
    truth: np.ndarray,
    classes: Sequence[str],
    sets: np.ndarray,
    review: np.ndarray,
) -> Figures:
    labels, confidence = probabilities.argmax(1), probabilities.max(1)
    right = labels == truth
    blast = classes.index("blast") if "blast" in classes else -1
    return {
        "cells": len(truth),
        **headline(probabilities, truth, classes),
        **set_figures(sets, truth),
        **rate("review_rate", review),
        **rate("accepted_accuracy", right[~review]),
        **rate("blasts_caught", (right | review)[truth == blast]),
        "classes": list(classes),
        "per_class": {
            name: {
                "cells": int((truth == index).sum()),
                **rate("precision", right[labels == index]),
                **rate("recall", right[truth == index]),
                **rate("coverage", sets[truth == index, index]),
                **rate("review_rate", review[truth == index]),
                "auc": auc(probabilities[:, index], truth == index),
            }
            for index, name in enumerate(classes)
            if index in truth or index in labels
        },
        "confusion": confusion(truth, labels, len(classes)).tolist(),
        "reliability": reliability(confidence, right),
        "risk_curve": risk_curve(confidence, right),
    }


def likely_mislabelled(probabilities: np.ndarray, truth: np.ndarray, most: int) -> np.ndarray:
    """Indices of the cells whose label the model disputes most firmly."""
    margin = probabilities.max(1) - probabilities[np.arange(len(truth)), truth]
    order = np.argsort(-margin, kind="stable")[:most]
    return order[margin[order] > 0.2]


def _mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if len(values) else None
