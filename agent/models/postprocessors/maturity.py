"""Bagged heads: is a cell mature or immature?"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agent.models.bundle import Bundle
from agent.models.layers import ACTIVATIONS, read_linear
from agent.models.postprocessors.base import Pool, PostProcessor, structured
from agent.models.postprocessors.plans import MaturityPlan, Rule
from calibration.ensemble import Prediction

MATURITY_HEADS = "maturity.npz"


class BaggedHeads(PostProcessor):
    """Bagging (Breiman 1996). Its output has each of the `heads`' probability of immaturity."""

    name = "maturity"

    def __init__(self, bundle: Bundle, plan: MaturityPlan) -> None:
        arrays = bundle.arrays(MATURITY_HEADS)
        self.plan, self.networks = plan, plan.networks
        self._weights = arrays["votes"]
        # Weights are (heads, inputs, outputs).
        self._layers = {
            name: [read_linear(arrays, f"{name}.{layer}") for layer in ("hidden", "output")]
            for name in (*plan.networks, *plan.members)
        }

    def run(self, features: Mapping[str, np.ndarray], pool: Pool) -> np.ndarray:
        every = np.ones(len(next(iter(features.values()))), bool)
        features = {**features, **{network: pool(network, every) for network in self.networks}}
        logits = []
        for name, (hidden, output) in self._layers.items():
            units = ACTIVATIONS["relu"](features[name][:, None, None] @ hidden.weight + hidden.bias)
            logits.append(units @ output.weight + output.bias)
        return structured(heads=ACTIVATIONS["sigmoid"](np.hstack(logits)[..., 0, 0]))

    def report(
        self, output: np.ndarray | None, prediction: Prediction, pool_weight: np.ndarray
    ) -> Mapping[int, dict[str, Any]]:
        if output is None:
            return {}
        immature = combine(output["heads"], self.plan.rule, self._weights).tolist()
        return {cell: {"immature_probability": value} for cell, value in enumerate(immature)}


def combine(answers: np.ndarray, rule: Rule, weights: np.ndarray) -> np.ndarray:
    """The heads' mean, or the share of their votes for immature."""
    votes = answers if rule == "mean" else answers >= 0.5
    return np.average(votes, axis=1, weights=weights if rule == "weighted" else None)
