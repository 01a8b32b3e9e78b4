"""Scaling logits so that the ensemble's probabilities mean what they say.

With one head this is temperature scaling (Guo et al. 2017).
"""

import numpy as np
from scipy.optimize import minimize

from calibration.heads import softmax

LOG_RANGE = 5.0


def fit_scales(logits: np.ndarray, truth: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """The positive factor on each head that makes their sum predict best, by likelihood.

    `logits` is (cells, members, passes, heads, outputs) and `truth` is (cells, outputs), true for
    each output that the cell's label admits. A weak prior around `usual` keeps the factors finite
    on a few cells that are all right. With one head, the factor is one over the temperature.
    """
    cells, _, _, heads, outputs = logits.shape
    # With outputs leading, sums over them run along long rows, several times faster.
    parts = np.ascontiguousarray(logits.reshape(cells, -1, heads, outputs).transpose(2, 3, 0, 1))
    admitted = truth.T[:, :, None]
    centre = np.log(usual)

    def loss(log_scales: np.ndarray) -> tuple[float, np.ndarray]:
        scales = np.exp(log_scales)
        probabilities = softmax(np.tensordot(scales.astype(np.float32), parts, 1), axis=0)
        right = (probabilities * admitted).sum(0)
        likelihood = right.mean(-1, dtype=np.float64) + 1e-9
        pull = probabilities * (admitted - right) / likelihood[:, None].astype(np.float32)
        slope = parts.reshape(heads, -1) @ pull.ravel() * scales / right.shape[-1]
        offset = log_scales - centre
        return (offset @ offset / 2 - np.log(likelihood).sum()) / cells, (offset - slope) / cells

    bounds = [(middle - LOG_RANGE, middle + LOG_RANGE) for middle in centre]
    found = minimize(loss, centre, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-4)
    return np.exp(found.x)


def fit_temperature(logits: np.ndarray, truth: np.ndarray) -> float:
    """The temperature for one head's (cells, members, passes, 1, outputs) logits."""
    return 1 / float(fit_scales(logits, truth, np.ones(1))[0]) if len(logits) else 1.0


def cell_losses(logits: np.ndarray, scales: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each cell's negative log-likelihood under the scaled sum of the heads."""
    probabilities = softmax(scales.astype(np.float32) @ logits).mean((1, 2))
    return -np.log((probabilities * truth).sum(-1) + 1e-9)
