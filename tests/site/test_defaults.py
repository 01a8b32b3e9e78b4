import shutil

import numpy as np
import pytest

from agent.models.bundle import Bundle
from agent.models.classifier import DEFAULTS, Classifier
from agent.site.calibrate import fit_cells
from agent.site.collect import collect
from agent.site.defaults import REHEARSAL, add_defaults, read_rehearsal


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
    assert all(found.label in found.prediction_set for found in shipped(cells.features))
    fitted, _ = fit_cells(shipped, cells, read_rehearsal(bare))
    assert (fitted.model.ranks > 0).sum() == 3


@pytest.mark.parametrize("level", ["standard", "fine"])
def test_shipped_thresholds_cover_their_own_cells(bare, cells, level):
    bundle = add_defaults(bare, train=cells, val=cells, calibration=cells)
    verdicts = Classifier.shipped(Bundle.open(bundle.folder), level)(cells.features)
    pairs = zip(cells.labels, verdicts, strict=True)
    assert np.mean([label in found.prediction_set for label, found in pairs]) >= 0.95
    assert {found.review_reasons[0] for found in verdicts} == {"uncalibrated"}
    assert 0 < np.median([found.novelty for found in verdicts]) < 1


@pytest.mark.parametrize("count", [0, 1, 3])
def test_tiny_splits_are_enough(bare, cells, count):
    few = cells[np.arange(count)]
    bundle = add_defaults(bare, train=few, val=few, calibration=few)
    verdicts = Classifier.shipped(bundle)(cells.features)
    assert np.isfinite([(found.confidence, found.novelty) for found in verdicts]).all()


def test_rehearsed_cells_survive_storage(bare, cells):
    rehearsal = read_rehearsal(add_defaults(bare, train=cells))
    assert set(rehearsal.labels) == set(cells.labels)
    for member, stored in rehearsal.features.items():
        nearest = np.linalg.norm(stored[:, None] - cells.features[member], axis=2).min(1)
        assert (nearest < 0.02 * np.linalg.norm(stored, axis=1)).all()
