"""`agent evaluate`: the pipeline, as it would serve, measured on labelled images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agent.datasets.labels import Record
from agent.errors import UserError
from agent.evaluation.cells import LabelledCells
from agent.evaluation.collect import DetectionMatches, Progress, collect, measure_scale, quietly
from agent.evaluation.figures import (
    cell_figures,
    describe_setup,
    gallery,
    in_review,
    review_reasons,
)
from agent.inference.pipeline import Pipeline
from agent.models.classes import REPORTED, UNTYPED, admits, reported_class
from agent.models.classifier import UNCALIBRATED, Classifier
from calibration.metrics import Figures, headline, rate
from calibration.report import Suspect


def evaluate(
    pipeline: Pipeline,
    records: Sequence[Record],
    *,
    only: Sequence[str] = (),
    progress: Progress = quietly,
) -> tuple[Figures, list[Suspect]]:
    """The figures and the likely mislabelled cells. `only` restricts the classes."""
    state, classifier = pipeline.calibration_state, pipeline.classifier
    for name in only:
        if not any(admits(name, known) for known in classifier.classes):
            raise UserError(
                f"the model has no class {name}: it has {', '.join(classifier.classes)}"
            )
    scales = {
        site: state.um_per_px or measure_scale(pipeline, [r for r in records if r.site == site])
        for site in dict.fromkeys(record.site for record in records)
    }
    collected = collect(pipeline, records, scales, progress)
    cells, calibration = collected.cells, state.calibration
    figures = describe_setup(pipeline, calibration.summary if calibration else None)
    figures |= {"cells": 0, "missed": len(collected.missed), "notes": []}
    if len(set(scales.values())) == 1:
        figures["um_per_px"] = next(iter(scales.values()))
    if collected.matching.frames:
        figures["finder"] = finder_figures(collected.matching)
    if state.problem not in (None, UNCALIBRATED):
        figures["notes"].append(f"The shipped heads were measured, because of {state.problem}.")
    if calibration and (seen := [o.name for o in cells.origins if o.digest in calibration.images]):
        figures["seen_in_calibration"] = len(seen)
        figures["notes"].append(
            f"{len(seen)} of these cells, such as {seen[0]}, are from images that the calibration "
            "was fitted on, so the figures flatter it. Its own report has held-out figures."
        )
    if not cells:
        return figures, []
    measured, suspects = measure_cells(classifier, cells, only, state.um_per_px)
    return figures | measured, suspects


def measure_cells(
    classifier: Classifier,
    cells: LabelledCells,
    only: Sequence[str] = (),
    um_per_px: float | None = None,
) -> tuple[Figures, list[Suspect]]:
    """`um_per_px` is the calibration's scale: cells at any other go to review."""
    model, prediction = classifier.model, classifier.predict(cells.outputs)
    reasons = review_reasons(classifier, prediction, model.predict_set(prediction), cells)
    if um_per_px:
        reasons[UNCALIBRATED] = cells.off_scale(um_per_px)
    cells, labels = cells.without_features(), np.array(cells.labels)
    untyped = np.isin(labels, list(UNTYPED))
    foreign = ~cells.truth(classifier.classes).any(1) & ~untyped
    # A bundle that lacks a standard class is wrong about its cells. Rarer types belong in review.
    lacking = [c for c in REPORTED if c in map(reported_class, set(labels[foreign].tolist()))]
    classes = [*classifier.classes, *lacking]
    admitted = cells.truth(classes)
    unfamiliar = ~admitted.any(1) & ~untyped
    figures: Figures = {"untyped": int(untyped.sum())}
    if unfamiliar.any():
        blasts = np.array([reported_class(name) == "blast" for name in classifier.classes])
        caught = in_review(reasons) | blasts[prediction.labels]
        figures["unfamiliar"] = {
            "cells": int(unfamiliar.sum()),
            "labels": dict(Counter(labels[unfamiliar].tolist())),
            **rate("caught", caught[unfamiliar]),
            **rate("flagged", reasons["unfamiliar"][unfamiliar]),
        }

    kept = np.array([not only or any(admits(name, c) for name in only) for c in classes])
    scored = ~untyped & admitted[:, kept].any(1)
    if not scored.any():
        return figures | {"cells": 0}, []
    prediction, cells, classes = prediction[scored], cells[scored], np.array(classes)[kept].tolist()

    def columns(values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, len(lacking))])[..., kept]

    # The ensemble's mean is renormalised, as published, rather than each member before the mean.
    members, shipped = columns(prediction.members), columns(prediction.shipped)
    shown = replace(
        prediction,
        members=members / (members.mean(1).sum(-1)[:, None, None] + 1e-300),
        shipped=shipped / (shipped.sum(-1, keepdims=True) + 1e-300),
    )
    # A coarse label is right for any class below it; the likeliest of them stands for the cell.
    truth = np.where(admitted[scored][:, kept], shown.probabilities, -1).argmax(1)
    figures |= cell_figures(
        shown,
        truth,
        classes,
        classifier.members,
        lambda alpha: columns(model.predict_set(prediction, alpha)),
        model.conformal.alpha,
        {why: applies[scored] for why, applies in reasons.items()},
    )
    sites = np.array([origin.site or "" for origin in cells.origins])
    if len(set(sites)) > 1:
        figures["sites"] = {
            site: {"cells": int((sites == site).sum())}
            | headline(shown.probabilities[sites == site], truth[sites == site], classes)
            for site in sorted(set(sites.tolist()))
        }
    return figures, gallery(cells, shown.probabilities, truth, classes) if cells.origins else []


def finder_figures(matching: DetectionMatches) -> Figures:
    hit, hit_and_counted = np.array(matching.boxes, bool).reshape(-1, 2).T
    boxed, counted = np.array(matching.found, bool).reshape(-1, 2).T
    return {
        "frames": matching.frames,
        "boxes": len(hit),
        "found": len(boxed),
        **rate("recall", hit),
        **rate("precision", boxed),
        # What reaches a differential: the classifier sets platelets and dirt aside.
        **rate("counted_recall", hit_and_counted),
        **rate("counted_precision", boxed[counted]),
    }
