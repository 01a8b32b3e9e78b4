"""Choosing, on validation cells, how a tandem joins a bundle's members."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from agent.models.additions import LOOKALIKES, Stage, TandemPlan
from agent.models.bundle import Bundle
from agent.models.classifier import Classifier
from agent.models.tandem import consult
from agent.site.cells import LabelledCells
from agent.site.defaults import add_defaults
from calibration.combine import redivide
from training.job import Job
from training.loop import console
from training.recipe import JoinRecipe


@dataclass(frozen=True)
class Choice:
    plan: TandemPlan
    gain: float  # in the lookalikes' mean F1 score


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
    """The best of the recipe's routes, odds and trusts. Among equals, the first."""
    first = bundle.manifest.tandem
    assert first
    if not cells:
        return Choice(first, 0)
    classifier = replace(Classifier.shipped(bundle), tandem=None)
    members, truth = classifier.predict(cells.features).members, cells.truth(classifier.classes)
    lookalikes = [classifier.classes.index(name) for name in LOOKALIKES]

    def mean_f1(members: np.ndarray) -> float:
        said = members.mean(1).argmax(1)[:, None] == lookalikes
        real = truth[:, lookalikes]
        return float(np.mean(2 * (said & real).sum(0) / (said.sum(0) + real.sum(0)).clip(min=1)))

    def score(plan: TandemPlan) -> float:
        opinions = consult(plan, cells.features).over(classifier.classes)[:, None]
        return mean_f1(redivide(members, opinions, plan.trust, classifier.model.protected))

    plans = [
        first.model_copy(
            update={"routes": routes, "odds": {"reactive_lymphocyte": odds}, "trust": trust}
        )
        for trust, odds, routes in product(join.trusts, join.reactive_odds, join.routes)
    ]
    best, before = max(plans, key=score), mean_f1(members)
    console.print(
        f"{bundle.manifest.name}: the four classes' mean F1 on {len(cells)} validation cells is "
        f"{score(best):.3f} with the verifiers and {before:.3f} without"
    )
    return Choice(best, score(best) - before)


def settle(bundle: Bundle, join: JoinRecipe, job: Job) -> tuple[Bundle, float]:
    """The bundle with its chosen plan and new thresholds, and what validation says it gains."""
    with job.serving(bundle) as pipeline:
        choice = choose(bundle, join, job.dataset.features(pipeline, "val"))
        calibration = job.dataset.features(pipeline, "calibration")
    return add_defaults(with_plan(bundle, choice.plan), calibration=calibration), choice.gain


def with_plan(bundle: Bundle, plan: TandemPlan) -> Bundle:
    return Bundle.write(bundle.folder, bundle.manifest.model_copy(update={"tandem": plan}), {})
