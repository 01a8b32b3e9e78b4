from contextlib import closing

import pytest

from agent.evaluation.slides import compare_slide
from agent.messages.schema import CaptureMessage
from harness.builders import ORIGIN, cell
from harness.cases import Bench

# Each image's label, the cells found in its middle and elsewhere, and its repeats.
IMAGES = [
    ("neutrophil_segmented", ["neutrophil"], [], 0),
    ("neutrophil", ["neutrophil"], ["erythroblast", "artefact"], 0),
    ("lymphocyte", ["blast"], ["monocyte"], 0),
    ("lymphocyte", ["artefact"], [], 0),
    ("monocyte", [], [], 1),
]


def test_extra_missed_and_class_errors(tmp_path):
    captures, cells, labels = [], [], {}
    for number, (label, central, others, repeats) in enumerate(IMAGES):
        labels[name := str(number)] = label
        facts = {"width": 400, "height": 400, "um_per_px": 0.1, "repeats": repeats}
        captures.append(
            CaptureMessage(
                **ORIGIN.envelope(name), capture=name, case_id="A", status="done", **facts
            )
        )
        for found, x in [(c, 210) for c in central] + [(c, 20) for c in others]:
            cells.append(
                cell(label=found).model_copy(update={"capture_id": name, "x": x, "y": 200})
            )
    with closing(Bench(tmp_path)) as bench:
        bench.add("A", [each.label for each in cells])
        slide = compare_slide(bench.case(), captures, cells, labels)
    assert (slide.images, slide.extra, slide.missed, slide.right) == (5, 1, 1, 2)
    expected = {"neutrophil": 10, "lymphocyte": -40, "monocyte": 5, "blast": 25, "erythroblast": 25}
    assert {name: error for name, error in slide.errors.items() if error} == pytest.approx(expected)
    assert slide.worst_leukocyte_error == pytest.approx(40)
