"""The two-step tandem: a second opinion on cells that look like lymphocytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from agent.models.additions import LOOKALIKES, STAGES, Stage, TandemPlan
from agent.models.bundle import Bundle
from agent.models.layers import read_layers, read_linear
from calibration.combine import TINY
from calibration.heads import softmax

TANDEM_HEADS = "tandem.npz"
START = "start"


def output_classes(stage: Stage, classes: Sequence[str]) -> np.ndarray:
    """(outputs, classes): true where the stage's output stands for the class."""
    return np.array([[name in output for name in classes] for output in STAGES[stage]])


_COVERS = {stage: output_classes(stage, LOOKALIKES) for stage in STAGES}


def answer_key(stage: str) -> str:
    """Where a stage's answers travel among a cell's features. No member can have this name."""
    return f"tandem/{stage}"


class Stages:
    """Puts the cells that are in question to the stages. The other cells' answers are zero.

    The bundle's own heads choose the cells, so that calibrating does not change the choice.
    """

    def __init__(self, bundle: Bundle, plan: TandemPlan) -> None:
        self._plan = plan
        self._members = read_layers(bundle, "output")
        arrays = bundle.arrays(TANDEM_HEADS)
        self._heads = {stage: read_linear(arrays, stage) for stage in plan.stages}
        self._lookalikes = [bundle.manifest.classes.index(name) for name in LOOKALIKES]

    def __call__(
        self, features: Mapping[str, np.ndarray], pool: Callable[[str, np.ndarray], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """`pool(network, cells)` gives a network's pooled features for the cells under a mask."""
        plan = self._plan
        logits = [layer(features[name]) for name, layer in self._members.items()]
        start = softmax(np.array(logits)).mean(0)[:, self._lookalikes]
        asked = (start.sum(1) >= plan.in_question) & (start.max(1) <= plan.settled)
        answers = {stage: np.zeros((len(asked), len(STAGES[stage]))) for stage in self._heads}
        if asked.any():
            if plan.network:
                inputs = pool(plan.network, asked)
            else:
                inputs = np.hstack([features[name][asked] for name in self._members])
            for stage, head in self._heads.items():
                answers[stage][asked] = softmax(head(inputs))
        named = [(START, start * asked[:, None]), *answers.items()]
        return {answer_key(stage): values for stage, values in named}


@dataclass(frozen=True)
class Opinions:
    shares: np.ndarray  # (cells, lookalikes); zero for a cell that no stage took
    ran: dict[Stage, np.ndarray]  # the cells that each stage took

    def over(self, classes: tuple[str, ...]) -> np.ndarray:
        return self.shares @ (np.array(LOOKALIKES)[:, None] == np.array(classes))


def consult(plan: TandemPlan, features: Mapping[str, np.ndarray]) -> Opinions:
    """Follow each cell's route. Each stage on it re-divides the probability of its classes."""
    shares = features[answer_key(START)]
    asked = shares.sum(1) > 0
    shares = shares + TINY
    ran = {stage: np.zeros_like(asked) for stage in plan.stages}

    def put(stage: Stage, cells: np.ndarray) -> None:
        covers = _COVERS[stage]
        own = covers.any(1)
        covers, answers = covers[own], features[answer_key(stage)][cells][:, own] + TINY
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
    return Opinions(shares / shares.sum(1, keepdims=True) * taken[:, None], ran)
