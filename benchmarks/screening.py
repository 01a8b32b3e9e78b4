"""Sensitivity and specificity of each case flag, under a calibration on all classes.

python -m benchmarks.screening CORPUS CACHE [--bundle DIR]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from agent.cases.differential import Differential, Tally
from agent.cases.screening import screen
from agent.config import Config
from agent.config.cases import ScreeningSettings
from agent.evaluation.calibrate import fit_cells
from agent.evaluation.cells import LabelledCells
from agent.evaluation.defaults import read_rehearsal
from agent.inference.pipeline import open_pipeline
from agent.models.classes import reported_class
from benchmarks.calibration_corpus import Corpus

SETTINGS = ScreeningSettings()
SITES = ("barcelona", "hopkins")
CELLS, CASES = 200, 500
HEALTHY = {"neutrophil": 60, "lymphocyte": 30, "monocyte": 6, "eosinophil": 3, "basophil": 1}
# For each flag, the class that is off, and its share in a case that should raise the flag.
ABNORMAL = {
    "any_blast": ("blast", 1),
    "blast_excess": ("blast", 25),
    "reactive_lymphocytes": ("reactive_lymphocyte", 5),
    "immature_granulocytes": ("immature_granulocyte", 3),
    "erythroblasts": ("erythroblast", 5),
    "neutrophil_high": ("neutrophil", 90),
    "neutrophil_low": ("neutrophil", 35),
    "lymphocyte_high": ("lymphocyte", 55),
    "lymphocyte_low": ("lymphocyte", 10),
    "monocyte_high": ("monocyte", 12),
    "eosinophil_high": ("eosinophil", 9),
    "basophil_high": ("basophil", 4),
}
RAISED = ("positive", "possible")


def shares_with(name, percent):
    others = {other: share for other, share in HEALTHY.items() if other != name}
    scale = (100 - percent) / sum(others.values())
    return {other: share * scale for other, share in others.items()} | {name: percent}


def draw_case(shares, pools, rng):
    picks = (
        rng.choice(pools[name], round(share * CELLS / 100), replace=False)
        for name, share in shares.items()
    )
    return np.concatenate(list(picks))


def pools_of(cells):
    """Barcelona's cells of each class, and Hopkins's of the classes that Barcelona lacks."""
    labels = np.array([reported_class(label) for label in cells.labels])
    first = np.array([origin.site == SITES[0] for origin in cells.origins])
    return {
        name: np.flatnonzero((labels == name) & (first == (name in labels[first])))
        for name in set(labels.tolist())
    }


def as_published(classifier, cells):
    """As much of each cell's message as a case's count reads."""
    return [
        SimpleNamespace(
            **vars(prediction),
            review=bool(prediction.review_reasons or origin.faults),
            standing="counted",
            reviewed_by=None,
        )
        for prediction, origin in zip(classifier(cells.outputs), cells.origins, strict=True)
    ]


def true_flags(labels):
    """Whether the labels' own count crosses each flag's threshold."""
    counts = Counter(labels)
    flags = screen(Differential(Tally(labels=counts, confirmed=counts)), (), SETTINGS)
    return {flag: value in RAISED for flag, value in flags.items()}


def screener(pipeline, labelled, test):
    """From `test` cells to their case's flags, at a site that has calibrated on `labelled`."""
    fitted, fit = fit_cells(pipeline.shipped, labelled, read_rehearsal(pipeline.bundle))
    covered = set(np.array(fitted.classes)[fit.claimed].tolist())
    messages = as_published(fitted, test)

    def flags(cells):
        tally = Tally()
        for cell in cells:
            tally.add(messages[cell])
        return screen(Differential(tally), covered, SETTINGS)

    return flags


def report(pipeline, labelled, test):
    pools, rng = pools_of(test), np.random.default_rng(0)
    by_both_sites = screener(pipeline, labelled, test)
    like_the_drawn = labelled[np.sort(np.concatenate(list(pools_of(labelled).values())))]
    by_like_cells = screener(pipeline, like_the_drawn, test)

    def drawn(shares, flags=by_both_sites):
        return [flags(draw_case(shares, pools, rng)) for _ in range(CASES)]

    def share(cases, flag, *values):
        return f"{np.mean([case[flag] in values for case in cases]):.1%}"

    def count(cases, flag, *values):
        return f"{sum(case[flag] in values for case in cases)}/{len(cases)}"

    patients, labels = np.array(test.patients, str), np.array(test.labels)
    named = (np.flatnonzero(patients == name) for name in set(test.patients) - {None})
    real = [(by_both_sites(c), true_flags(labels[c].tolist())) for c in named if len(c) >= 100]
    healthy = drawn(HEALTHY)
    print("| flag | drawn: share | raised | healthy: `positive` | healthy: `negative` ", end="")
    print("| patients with it: raised | without: not `positive` | without: `negative` |")
    print("|---" * 8 + "|")
    for flag, (name, percent) in ABNORMAL.items():
        ill, well = ([said for said, true in real if true[flag] == has] for has in (True, False))
        columns = [
            f"`{flag}`",
            f"{percent}%",
            share(drawn(shares_with(name, percent)), flag, *RAISED),
            share(healthy, flag, "positive"),
            share(healthy, flag, "negative"),
            count(ill, flag, *RAISED),
            count(well, flag, "possible", "negative", "not_assessed"),
            count(well, flag, "negative"),
        ]
        print(f"| {' | '.join(columns)} |")
    healthy = drawn(HEALTHY, by_like_cells)
    print("\nHealthy and `negative`, with Hopkins only for the classes that Barcelona lacks:")
    print(", ".join(f"{flag} {share(healthy, flag, 'negative')}" for flag in ABNORMAL))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with cells.csv")
    parser.add_argument("cache", type=Path, help="a folder for the cells' features")
    parser.add_argument("--bundle", type=Path)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as state,
        open_pipeline(Config(state=state, bundle=options.bundle)) as pipeline,
    ):
        corpus = Corpus(pipeline, options.corpus, options.cache)
        labelled, test = (
            LabelledCells.join([corpus.cells(site, split) for site in SITES])
            for split in ("calibration", "test")
        )
        report(pipeline, labelled, test)


if __name__ == "__main__":
    main()
