"""The tree of cell classes."""

from collections.abc import Iterator

PARENTS = {
    "neutrophil_band": "neutrophil",
    "neutrophil_segmented": "neutrophil",
    "metamyelocyte": "immature_granulocyte",
    "myelocyte": "immature_granulocyte",
    "promyelocyte": "immature_granulocyte",
    "myeloblast": "blast",
    "lymphoblast": "blast",
}
UNCOUNTED = ("platelet", "smudge", "artefact")
REPORTED = (
    "neutrophil",
    "lymphocyte",
    "reactive_lymphocyte",
    "monocyte",
    "eosinophil",
    "basophil",
    "immature_granulocyte",
    "blast",
    "erythroblast",
    *UNCOUNTED,
)


def lineage(label: str) -> Iterator[str]:
    """The label, then each coarser class that holds it."""
    yield label
    if label in PARENTS:
        yield from lineage(PARENTS[label])


def reported_class(label: str) -> str:
    return list(lineage(label))[-1]


def related(first: str, second: str) -> bool:
    """Whether one cell could carry both labels."""
    return first in lineage(second) or second in lineage(first)
