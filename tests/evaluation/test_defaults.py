import shutil

import numpy as np
import pytest

from agent.evaluation.calibrate import fit_cells
from agent.evaluation.collect import collect
from agent.evaluation.defaults import REHEARSAL, add_defaults, read_rehearsal
from agent.models.bundle import Bundle
from agent.models.classifier import DEFAULTS, Classifier


@pytest.fixture(scope="module")
def cells(pipeline, records):
    chosen = records("calibration", 20, "monocyte", "eosinophil", "blast")
    return collect(pipeline, chosen, {record.site: 0.1 for record in chosen}).cells


@pytest.fixture
def bare(pipeline, tmp_path):
    """The shipped bundle as it is straight after export."""
    manifest = pipeline.bundle.manifest
    hashes = {name: h for name, h in manifest.sha256.items() if name not in (DEFAULTS, REHEARSAL)}
    folder = shutil.copytree(pipeline.bundle.folder, tmp_path / "bundle")
    return Bundle.write(folder, manifest.model_copy(update={"sha256": hashes}), {})


def test_a_bundle_without_defaults_classifies_and_calibrates(bare, cells):
    shipped = Classifier.shipped(bare)
    assert all(found.label in found.prediction_set for found in shipped(cells.outputs))
    _, fit = fit_cells(shipped, cells, read_rehearsal(bare))
    assert fit.claimed.sum() == 3


@pytest.mark.parametrize("level", ["standard", "fine"])
def test_shipped_thresholds_cover_their_own_cells(bare, cells, level):
    bundle = add_defaults(bare, train=cells, val=cells, calibration=cells)
    predictions = Classifier.shipped(Bundle.open(bundle.folder), level)(cells.outputs)
    pairs = zip(cells.labels, predictions, strict=True)
    assert np.mean([label in found.prediction_set for label, found in pairs]) >= 0.95
    assert {found.review_reasons[0] for found in predictions} == {"uncalibrated"}
    assert 0 < np.median([found.novelty for found in predictions]) < 1


@pytest.mark.parametrize("count", [0, 1, 3])
def test_tiny_splits_are_enough(bare, cells, count):
    few = cells[np.arange(count)]
    bundle = add_defaults(bare, train=few, val=few, calibration=few)
    predictions = Classifier.shipped(bundle)(cells.outputs)
    assert np.isfinite([(found.confidence, found.novelty) for found in predictions]).all()


def test_rehearsed_cells_survive_storage(bare, cells):
    rehearsal = read_rehearsal(add_defaults(bare, train=cells))
    assert set(rehearsal.labels) == set(cells.labels)
    for member, stored in rehearsal.outputs.features.items():
        nearest = np.linalg.norm(stored[:, None] - cells.outputs.features[member], axis=2).min(1)
        assert (nearest < 0.02 * np.linalg.norm(stored, axis=1)).all()
