"""Several sets of labels, each as it was published, read as one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from agent.datasets.labels import Record, read_training_labels
from agent.models.classes import class_name
from training.loop import console
from training.recipe import BaseRecipe


def read_roots(roots: Sequence[Path], recipe: BaseRecipe) -> list[Record]:
    """A folder is a site, so it has a scale of its own."""
    published = {class_name(folder): site for folder, site in recipe.folders.items()}
    names = Counter(root.absolute().name for root in roots)

    def site_of(record: Record, root: Path) -> Record:
        if record.site or not root.is_dir():
            return record
        known = (published.get(class_name(name)) for name in reversed(record.path.parts[:-1]))
        own = root.name if names[root.name] == 1 else str(root)
        return replace(record, site=next(filter(None, known), own.casefold()))

    records, doubtful = read_training_labels(roots, recipe.taught, site_of)
    if doubtful:
        console.print(
            f"Left out {len(doubtful)} images that also appear with another label or split, "
            f"such as {doubtful[0].where}"
        )
    return records
