"""The public sets, in the folders in which they are published."""

from itertools import count

import pytest

pytest.importorskip("torch", reason="needs the `train` extra")

from agent.datasets.labels import read_labels
from agent.errors import UserError
from training.dataset import with_splits
from training.recipe import load_recipe
from training.roots import read_roots


@pytest.fixture
def put(tmp_path):
    numbers = count()

    def write(name, content=None):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content or str(next(numbers)))

    return write


def test_three_sets_are_read_as_one_and_split_by_patient(put, tmp_path):
    for patient in range(20):
        slides = f"hopkins/All/Patient_{patient}/{'2019-03-01/' * (patient % 2)}"
        for name in ("Lymphocyte, variant", "Blast, no lineage spec", "Arifact", "Unidentified"):
            put(f"{slides}Signed slides/{name}/1.jpg")
        put(f"{slides}Unsigned slides/2.jpg")
    put("hopkins/Clinical_Case/Patient_99/Signed slides/Smudge cells/1.jpg")
    put("PBC_dataset_normal_DIB/ig/MY_1.jpg")
    put("PBC_dataset_normal_DIB/neutrophil/.DS_169665.jpg")
    put("PBC_dataset_normal_DIB/neutrophil/BNE_1.jpg", "twice")
    put("PBC_dataset_normal_DIB/eosinophil/EO_1.jpg", "twice")
    put("AML-Cytomorphology/MYO/MYO_0001.tiff")
    put("ours/lymphocytes/MO/1.jpg")
    put("ours/basophils/unidentified/1.jpg")
    records = with_splits(read_roots(sorted(tmp_path.iterdir()), load_recipe("ensemble")))
    assert {(record.site, record.label) for record in records} == {
        ("hopkins", "reactive_lymphocyte"),
        ("hopkins", "blast"),
        ("hopkins", "artefact"),
        ("hopkins", "smudge"),
        ("barcelona", "immature_granulocyte"),
        ("munich", "myeloblast"),
        ("ours", "lymphocyte"),
        ("ours", "basophil"),
    }
    patients = {(r.patient, r.split) for r in records if r.site == "hopkins"}
    assert len(patients) == len(dict(patients)) == 21
    assert {split for _, split in patients} == {"train", "val", "calibration"}


def test_folders_named_for_splits_are_kept(put, tmp_path):
    put("Train/monocyte/1.jpg")
    put("test/monocyte/1.jpg")
    assert {record.split for record in read_labels(tmp_path)} == {"train", "test"}


def test_a_misspelt_class_below_a_patient_is_named(put, tmp_path):
    put("p1/monocyte/1.jpg")
    put("p2/monocite/1.jpg")
    with pytest.raises(UserError, match="monocite"):
        read_roots([tmp_path], load_recipe("tandem"))
