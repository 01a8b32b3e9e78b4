from pathlib import Path

import numpy as np
import pytest

from training.sampling import draw_chances
from training.sources import centred_on_red_cell

torch = pytest.importorskip("torch", reason="needs the `train` extra")

from agent.datasets.labels import Record, read_labels
from training.augment.crops import CropMaker
from training.dataset import Dataset, with_splits
from training.recipe import load_recipe
from training.sampling import taught_classes


def test_an_own_split_keeps_each_patient_on_one_side():
    records = [
        Record(Path(f"{n}.jpg"), ["blast", "monocyte"][n % 2], f"p{n % 23}") for n in range(400)
    ]
    sides = {(record.patient, record.split) for record in with_splits(records)}
    assert len(sides) == 23
    assert {split for _, split in sides} == {"train", "val", "calibration"}


def test_reserved_rows_never_become_training_material(pipeline, drawn_labels, tmp_path):
    splits = ["train", "val", "calibration", "test", "external", "unfamiliar"]
    records = [Record(drawn_labels / f"{n}.jpg", "blast", split=s) for n, s in enumerate(splits, 1)]
    records.append(Record(drawn_labels / "9.jpg", "monocyte", split="train", site="bccd"))
    sources = Dataset(records, load_recipe("ensemble"), pipeline).sources(tmp_path / "sources")
    typed = sources.labels != "artefact"
    assert sources.splits[typed].tolist() == ["train", "val"]
    assert set(sources.labels[typed]) == {"blast"}


def test_classes_follow_the_labels():
    wanted = load_recipe("ensemble").classes
    assert taught_classes(wanted, {"myeloblast", "neutrophil"}) == ("blast", "neutrophil")
    fine = taught_classes(wanted, {"neutrophil_band", "neutrophil_segmented", "neutrophil"})
    assert fine == ("neutrophil_band", "neutrophil_segmented")


@pytest.fixture(scope="module")
def sources(pipeline, drawn_labels, tmp_path_factory):
    dataset = Dataset(read_labels(drawn_labels / "cells.csv"), load_recipe("ensemble"), pipeline)
    return dataset.sources(tmp_path_factory.mktemp("work") / "sources")


def test_outlines_match_the_drawn_cells(sources):
    diameters = 2 * np.sqrt((sources.pixels[..., 3] > 0).sum((1, 2)) / np.pi) * 30 / 192
    for label, drawn_um in {"neutrophil": 12.5, "lymphocyte": 8.6, "blast": 14.5}.items():
        assert np.median(diameters[sources.labels == label]) == pytest.approx(drawn_um, rel=0.15)


def test_augmentation_is_seeded_varied_and_in_range(sources):
    same = torch.tensor(sources.pixels[[0] * 24])
    batches = []
    for _ in range(2):
        torch.manual_seed(0)
        batches.append(CropMaker(24, 64, 1.5).augmented(same, torch.ones(24), same))
    assert torch.equal(*batches)
    assert 0 <= batches[0].min() <= batches[0].max() <= 1
    assert batches[0].mean((2, 3)).std(0).min() > 0.03


def test_a_site_with_few_classes_is_drawn_less():
    classes = np.array([*"abcde" * 100, *"ab" * 100])
    sites = np.repeat(["varied", "narrow"], [500, 200])
    chances = draw_chances(classes, sites, np.ones(700, bool), {"e": 2})
    totals = [chances[classes == name].sum() for name in "abcde"]
    assert totals[4] == pytest.approx(2 * totals[3]) and totals[3] < totals[0] < 2 * totals[3]
    narrow, varied = (chances[(classes == "a") & (sites == s)].sum() for s in ("narrow", "varied"))
    assert narrow / varied == pytest.approx(2 / 5)


def test_a_red_cell_takes_the_middle_and_the_white_cell_keeps_its_outline(sources):
    for source in sources.pixels[sources.alone & (sources.labels == "lymphocyte")][:5]:
        moved = centred_on_red_cell(source)
        middle = moved[86:106, 86:106]
        assert not middle[..., 3].any() and middle[..., 1].mean() < 200
        assert (moved[..., 3] > 127).sum() == pytest.approx((source[..., 3] > 127).sum(), rel=0.02)
