"""`agent calibrate`: from a site's labelled cells to a calibration in force."""

import secrets
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from agent.datasets.labels import Record
from agent.errors import UserError
from agent.evaluation.cells import LabelledCells
from agent.evaluation.claims import calibration_figures
from agent.evaluation.collect import (
    LabelledCrop,
    Progress,
    collect,
    embed_crops,
    measure_scale,
    quietly,
)
from agent.evaluation.defaults import read_rehearsal
from agent.evaluation.figures import describe_setup, gallery
from agent.inference.calibration_store import Calibration, Summary
from agent.inference.drift import fit_limits
from agent.inference.pipeline import Pipeline
from agent.models.classes import UNTYPED, reported_class
from agent.models.classifier import Classifier
from agent.system.parallel import ordered_map
from calibration.check import failures
from calibration.fit import Fit, Method, fit_site, with_new_classes
from calibration.metrics import Figures
from calibration.novelty import MIN_CELLS
from calibration.report import render_report

DEFAULT_METHOD = Method()
UNLIKE_BLASTS = ("neutrophil", "eosinophil", "basophil", "platelet")


@dataclass(frozen=True)
class Outcome:
    summary: Summary
    figures: Figures  # from held-out cells; `agent evaluate --json` has the same keys
    report: Path


def calibrate(
    pipeline: Pipeline,
    records: Sequence[Record] = (),
    crops: Sequence[LabelledCrop] = (),
    *,
    method: Method = DEFAULT_METHOD,
    progress: Progress = quietly,
) -> Outcome:
    """Fit, check, store and put in force. After a `UserError`, the earlier calibration stands."""
    cells, scale, notes = _gather(pipeline.uncalibrated(), records, crops, progress)
    shipped, cells = _teachable(pipeline.shipped, cells, method, notes)
    if len(cells) < 2:
        raise _refusal(["there are too few usable cells", *notes])
    fitted, fit = fit_cells(shipped, cells, read_rehearsal(pipeline.bundle), method, progress)
    if problems := failures(fit, fitted.classes):
        raise _refusal([*problems, *notes])

    created = datetime.now(timezone.utc)
    covered = np.array(fitted.classes)[fit.claimed]
    colours = np.array([origin.appearance for origin in cells.origins])
    summary = Summary(
        id=f"{created:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
        created=created,
        bundle=pipeline.bundle.id,
        precision=pipeline.backend.precision,
        class_level=pipeline.config.class_level,
        um_per_px=scale,
        alpha=method.alpha,
        cells=len(cells),
        classes=fitted.classes,
        covered=tuple(covered.tolist()),
        drift_limits=fit_limits(cells.labels, colours),
    )
    held_out = cells.without_features()[fit.cells]
    figures = describe_setup(pipeline, summary) | calibration_figures(fitted, fit, cells)
    figures["notes"] = notes + figures["notes"]
    suspects = gallery(
        held_out, fit.prediction.probabilities, fit.model.conformal.scores.label, fitted.classes
    )
    images = frozenset(origin.digest for origin in cells.origins)
    pipeline.calibrations.save(
        Calibration(summary, fit.model.to_arrays(), images),
        render_report("Calibration", figures, suspects),
    )
    pipeline.refresh()
    return Outcome(summary, figures, pipeline.calibrations.report(summary.id))


def fit_cells(
    shipped: Classifier,
    cells: LabelledCells,
    rehearsal: LabelledCells | None,
    method: Method = DEFAULT_METHOD,
    progress: Progress = quietly,
) -> tuple[Classifier, Fit]:
    """The statistics alone. Each cell's label must admit one of the classifier's classes."""
    kinds = np.array([reported_class(name) for name in shipped.classes])
    fit = fit_site(
        shipped.model,
        cells.sample(shipped),
        (rehearsal or cells[np.arange(0)]).sample(shipped),
        np.outer(~np.isin(kinds, (*UNLIKE_BLASTS, "blast")), kinds == "blast"),
        method,
        lambda work, folds: progress(ordered_map(work, folds), "Fitting heads", len(folds)),
    )
    return replace(shipped, model=fit.model, calibration_id="unsaved"), fit


def _gather(
    pipeline: Pipeline, records: Sequence[Record], crops: Sequence[LabelledCrop], progress: Progress
) -> tuple[LabelledCells, float, list[str]]:
    """The cells that are at the site's scale, that scale, and notes on what was left out."""
    notes = []
    labels = [record.label for record in records] + [crop.label for crop in crops]
    if untyped := sum(label in UNTYPED for label in labels):
        notes.append(f"Left out {untyped} cells whose label names no type.")
    records = [record for record in records if record.label and record.label not in UNTYPED]
    crops = [crop for crop in crops if crop.label not in UNTYPED]
    scale = measure_scale(pipeline, records)
    scales = {record.site: scale for record in records}
    collected = collect(pipeline, records, scales, progress, cut_missed=True)
    cells = LabelledCells.join([collected.cells, embed_crops(pipeline, crops, progress)])
    if collected.missed:
        names = _some([record.where for record in collected.missed])
        notes.append(f"Left out {len(collected.missed)} images that show no blood smear: {names}.")
    if not cells:
        raise _refusal(["there are no usable cells", *notes])
    scale = scale or statistics.median_low(origin.um_per_px for origin in cells.origins)
    if (off := cells.off_scale(scale)).any():
        names = _some([origin.name for origin in cells[off].origins])
        notes.append(f"Left out {off.sum()} cells that are not at {scale:.3g} µm a pixel: {names}.")
        cells = cells[~off]
    return cells, scale, notes


def _teachable(
    shipped: Classifier, cells: LabelledCells, method: Method, notes: list[str]
) -> tuple[Classifier, LabelledCells]:
    """The classifier with room for the site's own classes, and the cells that it can learn from."""
    foreign = ~cells.truth(shipped.classes).any(1)
    counts = Counter(reported_class(label) for label in np.array(cells.labels)[foreign].tolist())
    new = sorted(name for name, count in counts.items() if count >= MIN_CELLS and method.adapt)
    notes += [
        f"Left out {count} cells of {name}, which the bundle lacks: teaching a class takes "
        + (f"at least {MIN_CELLS} cells." if method.adapt else "--adapt.")
        for name, count in counts.items()
        if name not in new
    ]
    notes += [f"Taught the new class {name}." for name in new]
    grown = replace(
        shipped, classes=(*shipped.classes, *new), model=with_new_classes(shipped.model, len(new))
    )
    usable = np.flatnonzero(cells.truth(grown.classes).any(1))
    return grown, cells if len(usable) == len(cells) else cells[usable]


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (" and others" if names[5:] else "")


def _refusal(reasons: list[str]) -> UserError:
    opening = "calibration refused; whatever was in force stays in force:"
    return UserError("\n  ".join([opening, *reasons]))
