"""Which cells of a frame are near each other, in time that grows with their number."""

import math
from collections import defaultdict
from itertools import product

import numpy as np


def near(points: np.ndarray, others: np.ndarray, radius: float) -> list[list[int]]:
    """For each row of x and y in `points`, the indices of the `others` within `radius`."""
    # A grid, because loading SciPy's k-d tree takes as long as classifying fifty cells.
    side, places, grid = max(radius, 1), others.tolist(), defaultdict(list)
    for index, (x, y) in enumerate(places):
        grid[x // side, y // side].append(index)
    return [
        sorted(
            index
            for across, down in product((-1, 0, 1), repeat=2)
            for index in grid.get((x // side + across, y // side + down), ())
            if math.dist(places[index], (x, y)) <= radius
        )
        for x, y in points.tolist()
    ]
