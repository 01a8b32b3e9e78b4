"""Bagged heads: is a cell mature or immature?"""

from collections.abc import Mapping

import numpy as np

from agent.models.additions import MaturityPlan, Rule
from agent.models.bundle import Bundle
from agent.models.layers import ACTIVATIONS, read_linear

MATURITY_HEADS = "maturity.npz"
MATURITY = "maturity/heads"  # where the heads' answers travel among a cell's features


class Bags:
    def __init__(self, bundle: Bundle, plan: MaturityPlan) -> None:
        arrays = bundle.arrays(MATURITY_HEADS)
        self.plan = plan
        self._weights = arrays["votes"]
        # Weights are (heads, inputs, outputs).
        self._layers = {
            name: [read_linear(arrays, f"{name}.{layer}") for layer in ("hidden", "output")]
            for name in (*plan.networks, *plan.members)
        }

    def answers(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        """(cells, heads) probabilities that the cell is immature."""
        logits = []
        for name, (hidden, output) in self._layers.items():
            units = ACTIVATIONS["relu"](features[name][:, None, None] @ hidden.weight + hidden.bias)
            logits.append(units @ output.weight + output.bias)
        return ACTIVATIONS["sigmoid"](np.hstack(logits)[..., 0, 0])

    def __call__(self, answers: np.ndarray) -> np.ndarray:
        return combine(answers, self.plan.rule, self._weights)


def combine(answers: np.ndarray, rule: Rule, weights: np.ndarray) -> np.ndarray:
    """The heads' mean, or the share of their votes for immature."""
    votes = answers if rule == "mean" else answers >= 0.5
    return np.average(votes, axis=1, weights=weights if rule == "weighted" else None)
