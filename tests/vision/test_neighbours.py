import numpy as np
import pytest

from agent.vision.neighbours import near


@pytest.mark.parametrize("seed", range(20))
def test_it_equals_comparing_every_pair(seed):
    random = np.random.default_rng(seed)
    points, others = (random.uniform(-50, 200, (random.integers(60), 2)) for _ in range(2))
    radius = random.uniform(0, 60)
    close = np.linalg.norm(points[:, None] - others, axis=2) <= radius
    assert near(points, others, radius) == [np.flatnonzero(row).tolist() for row in close]
