from contextlib import closing

import pytest

from agent.store.database import Database
from tests.support.broker import mosquitto
from tests.support.station import heard, station

__all__ = ["heard", "mosquitto", "station"]


@pytest.fixture(scope="session")
def pictures(sample):
    """JPEG files of different neutrophils, lymphocytes and so on, one cell each."""
    files = sorted((sample / "barcelona").glob("*.jpg"))
    return [file.read_bytes() for file in files if not file.name.startswith("PLATELET")]


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "state")) as opened:
        yield opened
