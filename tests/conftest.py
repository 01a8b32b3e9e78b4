import subprocess
import sys
from pathlib import Path

import pytest

from agent.config import Config
from agent.pipeline import open_pipeline

SAMPLE = Path(__file__).parents[2] / "shared/data/sample"


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """No test reads or writes the user's own state folder."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.fixture(scope="session")
def sample():
    if not SAMPLE.is_dir():
        pytest.skip("needs the sample smear images in ../shared/data/sample")
    return SAMPLE


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """The shipped bundle at a site that has not calibrated."""
    with open_pipeline(Config(state=tmp_path_factory.mktemp("state"))) as opened:
        yield opened


@pytest.fixture(scope="session")
def agent():
    """Runs the real command in its own process."""

    def run(*arguments, check=True, **options):
        command = [sys.executable, "-m", "agent.cli", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run
