"""A correction to the shipped heads, fitted to a site's cells by ridge regression.

Cells from the bundle's own training are rehearsed beside the site's, so that every class keeps
examples. One matrix inverse a member yields the exact fit without any subset of the cells.
"""

import numpy as np
from scipy.linalg import inv

from calibration.heads import Features, Heads

RIDGE = 0.5  # relative to a cell's mean squared distance from the centre
REHEARSAL_WEIGHT = 0.1  # of a rehearsed cell, where a site's cell has 1


class Refit:
    def __init__(self, features: Features, truth: np.ndarray, rehearsed: int) -> None:
        """`truth` is (cells, classes). The last `rehearsed` cells are not the site's."""
        weights = np.ones(len(truth))
        weights[len(truth) - rehearsed :] = REHEARSAL_WEIGHT
        self._members = [_Ridge(x, truth.astype(float), weights, rehearsed) for x in features]

    def without(self, cells: np.ndarray) -> Heads:
        """The head that the other cells give, with an output for each class."""
        fits = [member.without(cells) for member in self._members]
        return Heads([weight[:, None] for weight, _ in fits], [bias[None] for _, bias in fits])


class _Ridge:
    def __init__(
        self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray, rehearsed: int
    ) -> None:
        # Rehearsed cells set the units where there are any, so held-out cells have no say in them.
        standard = features[-rehearsed:]
        self._centre = standard.mean(0)
        self._scale = np.sqrt(standard.var(0).sum()) + np.float32(1e-6)
        self._inputs = (features - self._centre) / self._scale
        kernel = (self._inputs @ self._inputs.T).astype(float)
        kernel[np.diag_indices_from(kernel)] += RIDGE / weights
        kernel += 1
        # The largest array of a calibration: inverted in place, and kept in single precision.
        inverse = inv(kernel.T, overwrite_a=True)
        self._dual = (inverse @ targets).astype(np.float32)
        self._inverse = inverse.astype(np.float32)

    def without(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = self._inverse[cells]
        dual = self._dual - rows.T @ np.linalg.solve(rows[:, cells], self._dual[cells])
        weight = self._inputs.T @ dual / self._scale
        return weight, (dual.sum(0) - self._centre @ weight).astype(np.float32)
