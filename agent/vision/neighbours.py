"""Which cells of a frame are near each other, in time that grows with their number."""

import numpy as np


def near(points: np.ndarray, others: np.ndarray, radius: float) -> list[list[int]]:
    """For each row of x and y in `points`, the indices of the `others` within `radius`."""
    if len(points) * len(others) <= 1:  # most captures; they need not wait for SciPy to load
        close = np.linalg.norm(points[:, None] - others, axis=2) <= radius
        return [np.flatnonzero(row).tolist() for row in close]
    from scipy.spatial import KDTree

    return list(KDTree(others).query_ball_point(points, radius, return_sorted=True))
