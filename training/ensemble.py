"""The `ensemble` recipe: members trained under one teacher, and written as a bundle."""

from collections.abc import Collection, Mapping
from pathlib import Path

from agent.errors import UserError
from agent.models.bundle import (
    FINDER,
    HEADS,
    Bundle,
    Manifest,
    Member,
    Network,
    graph_file,
    pack_arrays,
)
from agent.models.classes import lineage, related
from training.classifiers import Lessons, fit_members, fit_teacher, new_network
from training.export import export_graph, head_arrays
from training.heads import embed_examples, refit_heads
from training.loop import console
from training.networks import MEAN, STD, CellNetwork
from training.recipe import ClassifierRecipe
from training.restore import restore_member
from training.sources import Sources

MAX_BATCH = 32


def taught_classes(wanted: tuple[str, ...], labels: Collection[str]) -> tuple[str, ...]:
    """The wanted classes that have cells. A coarse label stands in where no finer one has."""
    shown = {name for label in labels for name in lineage(label)}
    classes = [name for name in wanted if name in shown]
    for name in (coarser for fine in wanted for coarser in lineage(fine)):
        if name in labels and not any(related(name, other) for other in classes):
            classes.append(name)
    if len(classes) < 2:
        raise UserError("training needs `train` cells of at least two of the recipe's classes")
    return tuple(classes)


def train_ensemble(
    recipe: ClassifierRecipe, sources: Sources, base: Bundle, refine: bool, work: Path, out: Path
) -> Bundle:
    """The finder comes from `base` and, with `refine`, so do the members' first weights."""
    classes = taught_classes(recipe.classes, set(sources.labels[sources.rows("train")]))
    recipe = recipe.model_copy(update={"classes": classes})
    lessons = Lessons(sources, recipe)
    console.print(f"{lessons.count} training cells on {lessons.device}: {', '.join(classes)}")
    members = {}
    for name, member in recipe.members.items():
        first_weights = member.model_copy(update={"weights": None}) if refine else member
        members[name] = new_network(first_weights, len(classes)).to(lessons.device)
        if refine:
            restore_member(members[name], name, classes, base, lessons.draw()[0])
    fit_members(lessons, recipe, members, fit_teacher(lessons, recipe, work), work / "members.pt")
    examples = embed_examples(lessons, recipe.heads, members)
    refit_heads(lessons, recipe.heads, classes, members, examples, work / "heads.pt")
    return write_ensemble(recipe, members, base, out)


def write_ensemble(
    recipe: ClassifierRecipe, members: Mapping[str, CellNetwork], base: Bundle, out: Path
) -> Bundle:
    side = recipe.input_px
    trunk = Network(min_px=side, max_px=side, max_batch=MAX_BATCH)
    manifest = Manifest(
        name=recipe.recipe,
        classes=recipe.classes,
        crop_um=recipe.crop_um,
        input_px=side,
        mean=MEAN,
        std=STD,
        passes=recipe.passes,
        dropout_seed=0,
        networks=dict.fromkeys(members, trunk) | {FINDER: base.manifest.networks[FINDER]},
        members={
            name: Member(trunk=name, dropout=net.dropout.p, hidden_activation=net.hidden_activation)
            for name, net in members.items()
        },
        credits=tuple(dict.fromkeys(base.manifest.credits + recipe.credits)),
    )
    files = {graph_file(name): export_graph(net.trunk, side) for name, net in members.items()}
    heads = {key: a for name, net in members.items() for key, a in head_arrays(name, net).items()}
    files |= {graph_file(FINDER): base.graph(FINDER), HEADS: pack_arrays(heads)}
    return Bundle.write(out, manifest, files)
