"""From a recipe and LABELS to a finished bundle."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits

from agent.config import Config
from agent.errors import UserError
from agent.models.bundle import MANIFEST, Bundle
from agent.models.selection import InferenceSettings
from agent.parallel import core_count
from agent.pipeline import open_pipeline
from agent.site.defaults import add_defaults
from agent.site.labels import Record, read_labels
from training.dataset import Dataset
from training.ensemble import train_ensemble
from training.finder.fit import train_finder
from training.loop import console
from training.recipe import ClassifierRecipe, Recipe


def train(recipe: Recipe, data: Sequence[Path], out: Path, config: Config, refine: bool) -> Bundle:
    """Run again after a kill, with the same arguments, it carries on from its last checkpoint."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        held = "a bundle" if (out / MANIFEST).exists() else "other files"
        raise UserError(f"{out} already holds {held}: give --out a new or empty folder")
    taught = recipe.classes if isinstance(recipe, ClassifierRecipe) else ()
    records = [record for source in data for record in read_labels(source, extra_classes=taught)]
    run = _fingerprint(records, recipe, Bundle.open(config.bundle).id, config.um_per_px, refine)
    work = config.state / "training" / run
    try:
        out.mkdir(parents=True, exist_ok=True)
        work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from error
    console.print(f"Checkpoints are kept in {work} until the run has ended")

    # Its own state folder keeps the station's calibration out of what is learnt.
    on_cpu = InferenceSettings(backend="cpu")
    config = config.model_copy(update={"state": work, "inference": on_cpu})
    staged = work / "bundle"
    with open_pipeline(config) as pipeline:
        dataset = Dataset(records, recipe, pipeline)
        sources = dataset.sources(work / "sources")
        with threadpool_limits(core_count()):
            if isinstance(recipe, ClassifierRecipe):
                bundle = train_ensemble(recipe, sources, pipeline.bundle, refine, work, staged)
            else:
                bundle = train_finder(
                    recipe, sources, dataset.fields, pipeline.bundle, work, staged
                )
        if isinstance(recipe, ClassifierRecipe):
            with open_pipeline(config.model_copy(update={"bundle": staged})) as trained:
                cells = {s: dataset.features(trained, s) for s in ("train", "val", "calibration")}
            bundle = add_defaults(bundle, **cells)
    bundle = bundle.copy(out)
    shutil.rmtree(work)
    return bundle


def _fingerprint(records: Sequence[Record], *settings: object) -> str:
    """Equal only for runs whose checkpoints are interchangeable."""
    files = [(record, record.path.stat().st_mtime_ns) for record in records]
    return hashlib.sha256(repr([files, settings]).encode()).hexdigest()[:16]
