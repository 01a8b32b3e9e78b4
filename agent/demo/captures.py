"""What lands in the demo's capture folder: simulated cases, or a replay of real images."""

import shutil
from pathlib import Path

import numpy as np

from agent.demo.smear import Microscope
from agent.errors import UserError
from agent.inference.files import find_pictures

CELLS_PER_CLASS = 30
CELLS_PER_FIELD = 6
TARGET_COUNT = 100
CASES = {
    "simulated-normal": {
        "neutrophil": 62, "lymphocyte": 31, "monocyte": 7, "eosinophil": 3, "basophil": 1,
    },
    "simulated-blasts": {
        "neutrophil": 32, "lymphocyte": 24, "reactive_lymphocyte": 1, "monocyte": 4,
        "immature_granulocyte": 6, "blast": 37, "erythroblast": 5,
    },
}  # fmt: skip


def write_labelled_cells(microscope: Microscope, folder: Path) -> None:
    """Class folders, as a laboratory would give them to `agent calibrate`."""
    for label in sorted({label for counts in CASES.values() for label in counts}):
        (folder / label).mkdir(parents=True)
        for number in range(CELLS_PER_CLASS):
            (folder / label / f"{number}.jpg").write_bytes(microscope.single_cell(label).jpeg())


def simulate(microscope: Microscope, folder: Path) -> None:
    rng = np.random.default_rng(0)
    for case, counts in CASES.items():
        (folder / case).mkdir()
        labels = rng.permutation(np.repeat(list(counts), list(counts.values()))).tolist()
        for number, start in enumerate(range(0, len(labels), CELLS_PER_FIELD), 1):
            field = microscope.field(labels[start : start + CELLS_PER_FIELD])
            (folder / case / f"field-{number:02}.jpg").write_bytes(field.jpeg())


def list_images(images: Path) -> list[Path]:
    if not images.is_dir():
        raise UserError(f"--images: {images} is not a folder")
    return [Path(file) for file in find_pictures([str(images.resolve())])]


def replay(images: Path, files: list[Path], folder: Path) -> None:
    """The folder itself, and each one below it, becomes a case."""
    for file in files:
        copy = folder / file.relative_to(images.resolve().parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(file, copy)
        except OSError as error:
            raise UserError(f"{file}: {error.strerror}") from error
