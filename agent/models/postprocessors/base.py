"""The one interface through which an added system takes part in classification."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from calibration.ensemble import Prediction

# Gives a network's pooled features for the cells under a mask.
Pool = Callable[[str, np.ndarray], np.ndarray]


class PostProcessor:
    """Each step does nothing until a subclass says otherwise.

    An `output` is a structured array with a row a cell. It does not depend on the calibration, so
    it is kept beside the cell's features, under the post-processor's `name`.
    """

    name: str
    networks: tuple[str, ...] = ()  # that run on every cell, beside the members' trunks
    pool_weight = 0.0  # of its opinion against the members', until a site has fitted its own

    def run(self, features: Mapping[str, np.ndarray], pool: Pool) -> np.ndarray | None:
        return None

    def adjust(
        self, members: np.ndarray, output: np.ndarray | None, pool_weight: np.ndarray | float
    ) -> np.ndarray:
        """New (cells, ..., members, classes) probabilities."""
        return members

    def report(
        self, output: np.ndarray | None, prediction: Prediction, pool_weight: np.ndarray
    ) -> Mapping[int, dict[str, Any]]:
        """Fields of `CellPrediction`, for the cells of which it has something to say."""
        return {}


def structured(**columns: np.ndarray) -> np.ndarray:
    """An output, from (cells, width) arrays."""
    kinds = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
    output = np.empty(len(next(iter(columns.values()))), kinds)
    for name, values in columns.items():
        output[name] = values
    return output


def ensemble_label(members: np.ndarray) -> np.ndarray:
    return members.sum(-2, keepdims=True).argmax(-1)[..., None]
