"""Plays each site of the corpus over random splits, and prints the tables of docs/statistics.md.

python -m benchmarks.calibration_sites CORPUS [raabin curve rvpbs barcelona hopkins drift]
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from agent.config import Config
from agent.evaluation.calibrate import fit_cells
from agent.evaluation.cells import LabelledCells
from agent.evaluation.defaults import read_rehearsal
from agent.evaluation.figures import in_review, review_reasons
from agent.inference.drift import DriftWatch, fit_limits
from agent.inference.pipeline import Pipeline, open_pipeline
from agent.models.classes import reported_class
from agent.system.parallel import ordered_map
from benchmarks.calibration_corpus import Corpus
from calibration.conformal import conformal_threshold
from calibration.fit import Method
from calibration.metrics import ALPHAS

NORMAL = ("neutrophil", "lymphocyte", "monocyte", "eosinophil", "basophil")
Rows = dict[str, dict[str, float]]  # a table: row name, column name, value
Random = np.random.Generator


def classes_of(cells: LabelledCells) -> np.ndarray:
    return np.array([reported_class(label) for label in cells.labels])


def draw(random: Random, labels: np.ndarray, allowed: np.ndarray, each: int) -> np.ndarray:
    """A mask of up to `each` allowed cells of every class."""
    chosen = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        chosen[random.permutation(np.flatnonzero(allowed & (labels == label)))[:each]] = True
    return chosen


class Trial:
    """One calibration, and what it makes of other cells."""

    def __init__(self, sites: "Sites", labelled: LabelledCells, test: LabelledCells) -> None:
        scale = statistics.median_low(origin.um_per_px for origin in labelled.origins)
        self.labelled = labelled[~labelled.off_scale(scale)]
        self.shipped, self.test, self.truth = sites.shipped, test, classes_of(test)
        self.fitted, self.fit = fit_cells(
            self.shipped, self.labelled, sites.rehearsal, sites.method
        )
        self.prediction = self.fitted.predict(test.outputs)
        self.labels = np.array(self.fitted.classes)[self.prediction.labels]
        self.sets = self.fitted.model.predict_set(self.prediction)
        self.reasons = review_reasons(self.fitted, self.prediction, self.sets, test)
        self.review = in_review(self.reasons) | test.off_scale(scale)

    def covered(self, sets: np.ndarray) -> np.ndarray:
        return (sets & self.test.truth(self.fitted.classes)).any(1)

    def figures(self, labels: np.ndarray, sets: np.ndarray, review: np.ndarray) -> dict[str, float]:
        right, covered = labels == self.truth, self.covered(sets)
        return {
            "accuracy": right.mean(),
            "accepted": 1 - review.mean(),
            "right if accepted": right[~review].mean() if not review.all() else np.nan,
            "coverage": covered.mean(),
            **{f"{c} coverage": covered[self.truth == c].mean() for c in np.unique(self.truth)},
        }

    def ours(self) -> dict[str, float]:
        return self.figures(self.labels, self.sets, self.review)

    def threshold_only(self) -> dict[str, float]:
        """The published method: the shipped heads, and one threshold from the site's cells."""
        own = self.shipped.predict(self.labelled.outputs).probabilities
        scores = 1 - own[self.labelled.truth(self.shipped.classes)]
        sets = 1 - self.prediction.shipped <= conformal_threshold(scores, 0.05)
        labels = np.array(self.shipped.classes)[self.prediction.shipped.argmax(1)]
        return self.figures(labels, sets, sets.sum(1) != 1)

    def tuned_review(self, probabilities: np.ndarray, coverage: float) -> float:
        """The review rate of one threshold that is set on the test cells to reach `coverage`."""
        own = probabilities[self.test.truth(self.fitted.classes)]
        return ((probabilities >= np.quantile(own, 1 - coverage)).sum(1) != 1).mean()

    def drifting(self, cells: LabelledCells, random: Random) -> float:
        """The share of a stream of cells, a patient at a time, during which drift is reported."""
        known = self.fitted.model.policy.labelled
        looks = np.array([origin.appearance for origin in self.labelled.origins])
        watch = DriftWatch(fit_limits(self.labelled.labels, looks))
        cells = cells[random.permutation(len(cells))[:1000]]
        prediction = self.fitted.predict(cells.outputs)
        novelty = np.where(known[prediction.labels], prediction.novelty, np.nan)
        reported = []
        for index in np.argsort(cells.patient_numbers(), kind="stable"):
            label = self.fitted.classes[prediction.labels[index]]
            watch.add(label, cells.origins[index].appearance, novelty[index])
            reported.append(watch.problem is not None)
        return np.mean(reported)


class Sites:
    def __init__(self, pipeline: Pipeline, corpus: Corpus, *, tuning: bool = False) -> None:
        self.shipped, self.rehearsal = pipeline.shipped, read_rehearsal(pipeline.bundle)
        self.cells, self.method = corpus.cells, Method()
        self._pool = ("calibration", "val" if tuning else "test")

    def raabin(self, random: Random) -> Rows:
        trial = self._raabin_trial(random, 60)
        return {"calibrate": trial.ours(), "threshold only": trial.threshold_only()}

    def curve(self, random: Random) -> Rows:
        seed, rows = random.integers(1 << 32), {}
        for each in (20, 40, 60, 110, 280):
            trial = self._raabin_trial(np.random.default_rng(seed), each)
            rows[f"up to {each} a class"] = {
                "labels": len(trial.labelled),
                **dict(list(trial.ours().items())[:4]),
                "accepted by threshold only": trial.threshold_only()["accepted"],
            }
        return rows

    def rvpbs(self, random: Random) -> Rows:
        """Two thirds of each normal class are labelled. No blast or immature cell is."""
        cells = self.cells("rvpbs", "external")
        labels, chosen = classes_of(cells), np.zeros(len(cells), bool)
        for name in NORMAL:
            chosen |= draw(random, labels, labels == name, round((labels == name).sum() * 2 / 3))
        trial = Trial(self, cells[chosen], cells[~chosen])
        normal, caught = np.isin(trial.truth, NORMAL), trial.review | (trial.labels == trial.truth)
        right = trial.labels == trial.truth
        return {
            "calibrate": {
                "blasts called blast or in review": caught[trial.truth == "blast"].mean(),
                "the same for immature granulocytes": caught[
                    trial.truth == "immature_granulocyte"
                ].mean(),
                "normal cells accepted": 1 - trial.review[normal].mean(),
                "right if accepted": right[normal & ~trial.review].mean(),
            }
        }

    def barcelona(self, random: Random) -> Rows:
        trial = self._barcelona_trial(random)
        rows = {}
        for alpha in ALPHAS:
            sets = trial.fitted.model.predict_set(trial.prediction, alpha)
            rows[f"α = {alpha}"] = trial.figures(trial.labels, sets, sets.sum(1) != 1)
        return rows

    def hopkins(self, random: Random) -> Rows:
        trial = self._hopkins_trial(random)
        ours = trial.ours()
        strange = self.cells("hopkins", "unfamiliar")
        prediction = trial.fitted.predict(strange.outputs)
        reasons = review_reasons(
            trial.fitted, prediction, trial.fitted.model.predict_set(prediction), strange
        )
        blast = prediction.labels == trial.fitted.classes.index("blast")
        return {
            "calibrate": ours
            | {
                "mean set size": trial.sets.sum(1).mean(),
                "in review for its set": (trial.sets.sum(1) != 1).mean(),
                "one tuned threshold, shipped heads": trial.tuned_review(
                    trial.prediction.shipped, ours["coverage"]
                ),
                "one tuned threshold, our heads": trial.tuned_review(
                    trial.prediction.probabilities, ours["coverage"]
                ),
                "unfamiliar types in review or blast": (in_review(reasons) | blast).mean(),
                "unfamiliar types flagged unfamiliar": reasons["unfamiliar"].mean(),
                "known types flagged unfamiliar": trial.reasons["unfamiliar"].mean(),
            }
        }

    def drift(self, random: Random) -> Rows:
        trials = {
            "raabin": self._raabin_trial(random, 60),
            "barcelona": self._barcelona_trial(random),
            "hopkins": self._hopkins_trial(random),
        }
        return {
            f"calibrated on {site}": {
                f"drift on {other}": trial.drifting(trials[other].test, random) for other in trials
            }
            for site, trial in trials.items()
        }

    def _raabin_trial(self, random: Random, each: int) -> Trial:
        """Labels come from half of the slides, one with basophils; the other half are tested."""
        cells = self.cells("raabin", "external")
        labels, slides = classes_of(cells), np.array(cells.patients)
        basophil = np.unique(slides[labels == "basophil"])
        others = np.setdiff1d(slides, basophil)
        while True:
            ours = [random.choice(basophil), *random.permutation(others)[: len(others) // 2]]
            allowed = np.isin(slides, ours)
            if all((allowed & (labels == name)).sum() >= 60 for name in NORMAL[:4]):
                return Trial(self, cells[draw(random, labels, allowed, each)], cells[~allowed])

    def _barcelona_trial(self, random: Random) -> Trial:
        cells = self.cells("barcelona", *self._pool)
        chosen = draw(random, classes_of(cells), np.ones(len(cells), bool), 40)
        return Trial(self, cells[chosen], cells[random.permutation(np.flatnonzero(~chosen))[:600]])

    def _hopkins_trial(self, random: Random) -> Trial:
        """All cells of 14 patients are labelled; the other patients are tested."""
        cells = self.cells("hopkins", *self._pool)
        chosen = np.isin(cells.patients, random.permutation(np.unique(cells.patients))[:14])
        return Trial(self, cells[chosen], cells[~chosen])


def repeat(experiment: Callable[[Random], Rows], splits: int, seed: int) -> None:
    """Print the mean and its standard error over the splits, as a Markdown table."""
    randoms = [np.random.default_rng([seed, split]) for split in range(splits)]
    results = [experiment(randoms[0]), *ordered_map(experiment, randoms[1:])]
    names = list(results[0])
    print(f"\n{experiment.__name__}, {splits} splits\n\n| | {' | '.join(names)} |")
    print("|---" * (len(names) + 1) + "|")
    for column in dict.fromkeys(column for rows in results for column in rows[names[0]]):
        shown = []
        for name in names:
            values = np.array([rows[name].get(column, np.nan) for rows in results], float)
            mean, error = np.nanmean(values), np.nanstd(values) / np.sqrt(splits)
            shown.append(f"{mean:.4g}" if mean > 1 else f"{mean:.1%} ± {100 * error:.1f}")
        print(f"| {column} | {' | '.join(shown)} |", flush=True)


SPLITS = {"raabin": 30, "curve": 6, "rvpbs": 30, "barcelona": 200, "hopkins": 12, "drift": 3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with cells.csv and fields.csv")
    parser.add_argument("experiments", nargs="*", default=list(SPLITS))
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/wbc-agent/features")
    parser.add_argument("--splits", type=int, help="for every experiment, in place of its own")
    parser.add_argument("--tuning", action="store_true", help="other splits, and no test rows")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as state,
        open_pipeline(Config(state=Path(state), bundle=options.bundle)) as pipeline,
    ):
        print(f"Bundle {pipeline.bundle.id}")
        corpus = Corpus(pipeline, options.corpus, options.cache)
        sites = Sites(pipeline, corpus, tuning=options.tuning)
        for name in options.experiments:
            repeat(getattr(sites, name), options.splits or SPLITS[name], int(not options.tuning))


if __name__ == "__main__":
    main()
