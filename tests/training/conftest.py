import pytest
import yaml

from agent.demo.smear import Microscope

LABELS = ["neutrophil", "lymphocyte", "blast", "platelet"]


@pytest.fixture(scope="session")
def drawn_labels(tmp_path_factory):
    """Ten patients' cells, with no split, and two frames of red cells."""
    folder, microscope, rows = (
        tmp_path_factory.mktemp("labels"),
        Microscope(),
        ["path,label,patient"],
    )
    for patient in range(10):
        for label in LABELS * 2:
            (folder / f"{len(rows)}.jpg").write_bytes(microscope.single_cell(label).jpeg())
            rows.append(f"{len(rows)}.jpg,{label},p{patient}")
    (folder / "cells.csv").write_text("\n".join(rows))
    for name in "ab":
        (folder / f"{name}.jpg").write_bytes(microscope.field([], 480, 360).jpeg())
    (folder / "fields.csv").write_text(
        "path,x0,y0,x1,y1,label,split\na.jpg,,,,,,unlabelled\nb.jpg,,,,,,unlabelled\n"
    )
    return folder


@pytest.fixture
def recipe_file(tmp_path):
    def write(**changes):
        path = tmp_path / "recipe.yaml"
        path.write_text(yaml.safe_dump(changes))
        return path

    return write
