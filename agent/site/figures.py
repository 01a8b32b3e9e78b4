"""The figures that `calibrate` and `evaluate` print and put in their reports."""

from collections.abc import Callable, Sequence
from datetime import datetime, timezone

import numpy as np

from agent.models.classifier import UNCALIBRATED, Classifier
from agent.pipeline import Pipeline
from agent.site.cells import LabelledCells
from agent.site.store import Summary
from calibration import metrics
from calibration.conformal import cells_needed
from calibration.fit import Fit, Method
from calibration.metrics import Figures
from calibration.model import Prediction
from calibration.report import Suspect

GALLERY_CELLS = 24


def describe_setup(pipeline: Pipeline, summary: Summary | None) -> Figures:
    return {
        "time": f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}",
        "site": pipeline.config.site,
        "station": pipeline.config.station,
        "model_id": pipeline.bundle.id,
        "precision": pipeline.backend.precision,
        "calibrated": summary is not None,
        "calibration_id": summary and summary.id,
        "alpha": summary.alpha if summary else pipeline.shipped.model.alpha,
        "um_per_px": summary and summary.um_per_px,
    }


def review_reasons(
    classifier: Classifier, prediction: Prediction, sets: np.ndarray, cells: LabelledCells
) -> dict[str, np.ndarray]:
    """For each reason, the cells that it would send to review in service."""
    faults = sorted({fault for origin in cells.origins for fault in origin.faults})
    return {
        UNCALIBRATED: np.full(len(cells), classifier.calibration_id is None),
        **classifier.doubts(prediction, sets),
        **{f: np.array([f in origin.faults for origin in cells.origins]) for f in faults},
    }


def in_review(reasons: dict[str, np.ndarray]) -> np.ndarray:
    return np.any(list(reasons.values()), axis=0)


def cell_figures(
    prediction: Prediction,
    truth: np.ndarray,
    classes: Sequence[str],
    members: Sequence[str],
    sets_at: Callable[[float], np.ndarray],
    alpha: float,
    reasons: dict[str, np.ndarray],
) -> Figures:
    """Everything that is measured on cells of a known class."""
    probabilities, review = prediction.probabilities, in_review(reasons)
    return {
        **metrics.measure(probabilities, truth, classes, sets_at(alpha), review),
        "review_reasons": {why: int(cells.sum()) for why, cells in reasons.items() if cells.any()},
        "by_alpha": [
            {"alpha": level, **metrics.set_figures(sets_at(level), truth)}
            for level in sorted({*metrics.ALPHAS, alpha})
        ],
        "before": metrics.headline(prediction.shipped, truth, classes),
        "members": {
            member: metrics.headline(prediction.members[:, index], truth, classes)
            for index, member in enumerate(members)
        },
    }


def calibration_figures(
    fitted: Classifier, fit: Fit, cells: LabelledCells, method: Method
) -> Figures:
    scores, alpha, held_out = fit.model.held_out, method.alpha, cells[fit.cells]
    reasons = review_reasons(fitted, fit.prediction, fit.sets(alpha), held_out)
    named = np.array([patient is not None for patient in cells.patients])
    sample = cells.sample(fitted)
    bounds = scores.lower_bounds(alpha)
    support, notes = {}, []
    for index, name in enumerate(fitted.classes):
        own, labelled = scores.label == index, sample.labels == index
        if method.cross and labelled.sum() > 2 * own.sum():
            notes.append(
                f"Nearly all cells of {name} are of one patient. The heads learn from them, but "
                "they cannot also be held out: label another patient's."
            )
        claimed = method.per_class and fit.model.ranks[index] > 0
        support[name] = {
            "cells": int(own.sum()),
            "patients": len(np.unique(sample.patients[labelled & named])) or None,
            "effective_cells": float(scores.effective_counts[index]) if claimed else None,
            "lower_bound": float(bounds[index]) if claimed else None,
            "more_needed": max(0, cells_needed(alpha) - int(own.sum())),
        }
    if not named.all():
        notes.append(
            "Cells with no patient count as independent. If they come from a few slides, name the "
            "patients: other patients' cells will be covered less often than is shown here."
        )
    elif len(set(cells.patients)) == 1:
        notes.append("All cells are of one patient, so these figures say little of other patients.")
    return {
        **cell_figures(
            fit.prediction, scores.label, fitted.classes, fitted.members, fit.sets, alpha, reasons
        ),
        "guarantee": guarantee(method),
        "folds": len(fit.adapted),
        "adapted_folds": sum(fit.adapted),
        "support": support,
        "notes": notes,
    }


def guarantee(method: Method) -> str:
    cells = (
        "each class that has a lower bound" if method.per_class else "the labelled classes pooled"
    )
    strength = (
        f"about {1 - method.alpha:.1%} of the time. What can be proved of cross-conformal sets in "
        f"the worst case is weaker: {1 - 2 * method.alpha:.1%}, less a term that shrinks as cells "
        "are added"
        if method.cross
        else f"at least {1 - method.alpha:.1%} of the time"
    )
    return (
        f"For {cells}, a cell's set holds its true class {strength}. This is an average over "
        "calibrations, for cells that are exchangeable with the labelled ones. It is no promise "
        "for one cell, one patient or this one calibration."
    )


def gallery(
    cells: LabelledCells, probabilities: np.ndarray, truth: np.ndarray, classes: Sequence[str]
) -> list[Suspect]:
    return [
        Suspect(
            name=cells.origins[index].name,
            jpeg=cells.origins[index].thumbnail,
            label=cells.labels[index],
            predicted=classes[probabilities[index].argmax()],
            confidence=float(probabilities[index].max()),
        )
        for index in metrics.likely_mislabelled(probabilities, truth, GALLERY_CELLS)
    ]
