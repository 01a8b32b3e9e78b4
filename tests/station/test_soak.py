"""The short form of benchmarks/soak.py."""

import pytest

from harness import soak

CLEAN = {"lost": 0, "counted twice": 0, "revisions fell": 0}
pytestmark = pytest.mark.usefixtures("mosquitto")


def test_kills_and_broker_restarts_lose_nothing_and_count_nothing_twice(pictures):
    assert soak.chaos(pictures, captures=200, kills=6, restarts=2) == CLEAN


def test_a_fleet_shares_one_broker(pictures):
    assert soak.fleet(pictures, stations=50, captures=2) == CLEAN
