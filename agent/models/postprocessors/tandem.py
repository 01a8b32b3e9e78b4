"""The two-step tandem: a second opinion on cells that look like lymphocytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agent.models.bundle import Bundle
from agent.models.classes import reported_class
from agent.models.layers import read_layers, read_linear
from agent.models.postprocessors.base import Pool, PostProcessor, ensemble_label, structured
from agent.models.postprocessors.plans import LOOKALIKES, STAGES, Stage, TandemPlan
from calibration.ensemble import Prediction
from calibration.heads import softmax

TANDEM_HEADS = "tandem.npz"
TINY = 1e-12


def output_classes(stage: Stage, classes: Sequence[str]) -> np.ndarray:
    """(outputs, classes): true where the stage's output stands for the class."""
    return np.array([[name in output for name in classes] for output in STAGES[stage]])


_COVERS = {stage: output_classes(stage, LOOKALIKES) for stage in STAGES}


class Tandem(PostProcessor):
    """Its output has the members' `start` among the lookalikes, and each stage's probabilities.

    All are zero for a cell that is not in question. The bundle's own heads choose the cells, so
    that calibrating does not change the choice.
    """

    name = "tandem"

    def __init__(self, bundle: Bundle, plan: TandemPlan, classes: Sequence[str]) -> None:
        self.plan, self.pool_weight = plan, plan.trust
        self._members = read_layers(bundle, "output")
        arrays = bundle.arrays(TANDEM_HEADS)
        self._heads = {stage: read_linear(arrays, stage) for stage in plan.stages}
        self._outputs = [bundle.manifest.classes.index(name) for name in LOOKALIKES]
        self._lookalikes = [classes.index(name) for name in LOOKALIKES]
        self._blasts = [n for n, name in enumerate(classes) if reported_class(name) == "blast"]

    def run(self, features: Mapping[str, np.ndarray], pool: Pool) -> np.ndarray:
        plan = self.plan
        logits = [layer(features[name]) for name, layer in self._members.items()]
        start = softmax(np.array(logits)).mean(0)[:, self._outputs]
        asked = (start.sum(1) >= plan.in_question) & (start.max(1) <= plan.settled)
        answers = {str(stage): np.zeros((len(asked), len(STAGES[stage]))) for stage in self._heads}
        if asked.any():
            if plan.network:
                inputs = pool(plan.network, asked)
            else:
                inputs = np.hstack([features[name][asked] for name in self._members])
            for stage, head in self._heads.items():
                answers[stage][asked] = softmax(head(inputs))
        return structured(start=start * asked[:, None], **answers)

    def adjust(
        self, members: np.ndarray, output: np.ndarray | None, pool_weight: np.ndarray | float
    ) -> np.ndarray:
        if (verified := self._consult(output, pool_weight)) is None:
            return members
        opinion = np.zeros((len(members), *[1] * (members.ndim - 2), members.shape[-1]))
        opinion.reshape(len(members), -1)[:, self._lookalikes] = verified.probabilities
        return log_linear_pool(members, opinion, pool_weight, self._blasts)

    def report(
        self, output: np.ndarray | None, prediction: Prediction, pool_weight: np.ndarray
    ) -> Mapping[int, dict[str, Any]]:
        if (verified := self._consult(output, pool_weight)) is None:
            return {}
        labels = verified.probabilities.argmax(1)
        disagreed = labels != prediction.raw[:, self._lookalikes].argmax(1)
        return {
            cell: {
                "tandem_stages": tuple(stage for stage, ran in verified.ran.items() if ran[cell]),
                "tandem_label": LOOKALIKES[labels[cell]],
                "tandem_disagreed": bool(disagreed[cell]),
            }
            for cell in np.flatnonzero(verified.probabilities.any(1)).tolist()
        }

    def _consult(
        self, output: np.ndarray | None, pool_weight: np.ndarray | float
    ) -> "VerifierProbabilities | None":
        """None if the tandem has no say in any of these cells."""
        if output is None or not np.any(pool_weight) or not output["start"].any():
            return None
        return verifier_probabilities(self.plan, output)


def log_linear_pool(
    members: np.ndarray, opinion: np.ndarray, weight: np.ndarray | float, protected: Sequence[int]
) -> np.ndarray:
    """Pool an opinion with each member's (Genest and Zidek 1986).

    The shares go as own^(1 − weight) × opinion^weight. Classes on which the opinion is zero keep
    their probability. A `protected` label is never displaced.
    """
    asked = opinion > 0
    pooled = (members + TINY) ** (1 - weight) * opinion**weight * asked
    mass = (members * asked).sum(-1, keepdims=True)
    shares = pooled / (pooled.sum(-1, keepdims=True) + ~asked.any(-1, keepdims=True))
    after = np.where(asked, mass * shares, members)
    was, now = ensemble_label(members), ensemble_label(after)
    return np.where((was[..., None] == protected).any(-1) & (was != now), members, after)


@dataclass(frozen=True)
class VerifierProbabilities:
    probabilities: np.ndarray  # (cells, lookalikes); zero for a cell that no stage took
    ran: dict[Stage, np.ndarray]  # the cells that each stage took


def verifier_probabilities(plan: TandemPlan, output: np.ndarray) -> VerifierProbabilities:
    """Follow each cell's route. Each stage on it re-divides the probability of its classes."""
    shares = output["start"]
    asked = shares.sum(1) > 0
    shares = shares + TINY
    ran = {stage: np.zeros_like(asked) for stage in plan.stages}

    def put(stage: Stage, cells: np.ndarray) -> None:
        covers = _COVERS[stage]
        own = covers.any(1)
        covers, answers = covers[own], output[stage][cells][:, own] + TINY
        before = shares[cells] @ covers.T
        after = answers / answers.sum(1, keepdims=True) * before.sum(1, keepdims=True)
        shares[cells] *= (after / before) @ covers + ~covers.any(0)
        ran[stage] |= cells

    if "step_one" in plan.stages:
        put("step_one", asked)
    first_names = np.array([output[0] for output in STAGES["step_one"]])
    leading = first_names[(shares @ _COVERS["step_one"].T).argmax(1)]
    for name, route in plan.routes.items():
        for verifier in route:
            put(verifier, asked & (leading == name))
    shares *= [plan.odds.get(name, 1) for name in LOOKALIKES]
    taken = np.any(list(ran.values()), axis=0)
    return VerifierProbabilities(shares / shares.sum(1, keepdims=True) * taken[:, None], ran)
