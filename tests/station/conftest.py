from contextlib import closing

import pytest

from agent.store.database import Database


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "state")) as opened:
        yield opened
