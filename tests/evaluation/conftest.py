import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from agent.config import Config
from agent.datasets.labels import read_labels
from agent.demo.smear import Microscope
from agent.inference.pipeline import Pipeline


@dataclass
class Calibrated:
    state: Path
    figures: dict


@pytest.fixture(scope="session")
def calibrated(sample, agent, tmp_path_factory):
    """A site that has run `agent calibrate` on the sample."""
    state = tmp_path_factory.mktemp("calibrated")
    table = sample / "cells.csv"
    done = agent("calibrate", table, "--split", "calibration", "--state", state, "--json")
    return Calibrated(state, json.loads(done.stdout))


@pytest.fixture
def station(pipeline, tmp_path):
    """Opens pipelines on this test's own state folder, optionally a copy of another."""

    def start(copy_of=None, *, bundle=pipeline.bundle, backend=pipeline.backend, **settings):
        if copy_of:
            shutil.copytree(copy_of.state, tmp_path / "state", dirs_exist_ok=True)
        return Pipeline(Config(state=tmp_path / "state", **settings), bundle, backend)

    return start


@pytest.fixture(scope="session")
def records(sample):
    """Picks the first `each` sample cells with each of some labels."""
    everything = read_labels(sample / "cells.csv")

    def pick(split, each, *labels):
        return [
            record
            for label in labels
            for record in [r for r in everything if (r.split, r.label) == (split, label)][:each]
        ]

    return pick


@pytest.fixture(scope="session")
def drawn_records(tmp_path_factory):
    """Twenty drawn cells of each of four classes, for tests that are not of accuracy."""
    folder, microscope = tmp_path_factory.mktemp("drawn"), Microscope(11)
    for name in ("neutrophil", "lymphocyte", "monocyte", "eosinophil"):
        (folder / name).mkdir()
        for number in range(20):
            (folder / name / f"{number}.jpg").write_bytes(microscope.single_cell(name).jpeg())
    return read_labels(folder)


@pytest.fixture(scope="session")
def drawn_site(drawn_records, agent, tmp_path_factory):
    """A site that has run `agent calibrate` on them."""
    state, folder = tmp_path_factory.mktemp("drawn-site"), drawn_records[0].path.parents[1]
    done = agent("calibrate", folder, "--state", state, "--json")
    return Calibrated(state, json.loads(done.stdout))
