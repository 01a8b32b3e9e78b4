"""Choosing, on validation cells, how a tandem joins a bundle's members."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from agent.evaluation.cells import LabelledCells
from agent.evaluation.defaults import add_defaults
from agent.models.bundle import Bundle
from agent.models.classifier import Classifier
from agent.models.postprocessors.plans import LOOKALIKES, Stage, TandemPlan
from agent.models.postprocessors.tandem import Tandem
from training.job import Job
from training.loop import console
from training.recipe import JoinRecipe


@dataclass(frozen=True)
class Choice:
    plan: TandemPlan
    gain: float  # in the lookalikes' mean F1 score; negative if it costs too much accuracy


def first_plan(join: JoinRecipe, stages: tuple[Stage, ...], network: str | None) -> TandemPlan:
    return TandemPlan(
        network=network,
        stages=stages,
        routes=join.routes[0],
        in_question=join.in_question,
        settled=join.settled,
        trust=join.trusts[0],
    )


def choose(bundle: Bundle, join: JoinRecipe, cells: LabelledCells) -> Choice:
    """Of the recipe's routes, odds and trusts, the best F1 at an accuracy that it allows."""
    first = bundle.manifest.tandem
    assert first
    if not cells:
        return Choice(first, 0)
    classifier = Classifier.shipped(bundle).with_post_processors(())
    members, truth = classifier.predict(cells.outputs).members, cells.truth(classifier.classes)
    lookalikes = np.isin(classifier.classes, LOOKALIKES)

    def marks(members: np.ndarray) -> tuple[float, float]:
        said = members.mean(1).argmax(1)[:, None] == np.arange(truth.shape[1])
        f1 = 2 * (said & truth).sum(0) / (said.sum(0) + truth.sum(0)).clip(min=1)
        return f1[lookalikes].mean(), truth[said].mean()

    plain_f1, plain_accuracy = marks(members)

    def merit(plan: TandemPlan) -> tuple[float, float, float]:
        tandem = Tandem(bundle, plan, classifier.classes)
        f1, accuracy = marks(tandem.adjust(members, cells.outputs.added[tandem.name], plan.trust))
        return min(0, accuracy - plain_accuracy + join.accuracy_price), f1, accuracy

    plans = [
        first.model_copy(
            update={"routes": routes, "odds": {"reactive_lymphocyte": odds}, "trust": trust}
        )
        for trust, odds, routes in product(join.trusts, join.reactive_odds, join.routes)
    ]
    best = max(plans, key=merit)
    overspent, f1, accuracy = merit(best)
    console.print(
        f"{bundle.manifest.name}, on {len(cells)} validation cells: the four classes' mean F1 goes "
        f"from {plain_f1:.3f} to {f1:.3f}, and accuracy from {plain_accuracy:.1%} to {accuracy:.1%}"
    )
    return Choice(best, overspent or f1 - plain_f1)


def settle(bundle: Bundle, join: JoinRecipe, job: Job) -> tuple[Bundle, float]:
    """The bundle with its chosen plan and new thresholds, and what validation says it gains."""
    with job.serving(bundle) as pipeline:
        choice = choose(bundle, join, job.dataset.features(pipeline, "val"))
        calibration = job.dataset.features(pipeline, "calibration")
    return add_defaults(with_plan(bundle, choice.plan), calibration=calibration), choice.gain


def with_plan(bundle: Bundle, plan: TandemPlan) -> Bundle:
    return Bundle.write(bundle.folder, bundle.manifest.model_copy(update={"tandem": plan}), {})
