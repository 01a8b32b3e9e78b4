"""The `ensemble` recipe: members trained under one teacher, and written as a bundle."""

from collections.abc import Mapping

import torch

from agent.models.bundle import HEADS, Bundle, Member, pack_arrays
from training.classifiers import fit_members, fit_teacher, new_network
from training.export import export_graph, head_arrays
from training.heads import embed_examples, refit_heads
from training.job import Job
from training.networks import CellNetwork
from training.recipe import CellRecipe, ClassifierRecipe
from training.restore import restore_member
from training.sampling import BatchSampler, with_taught_classes

RESTORING_BATCHES = 4  # for the statistics of the batch norms


def train_ensemble(recipe: ClassifierRecipe, job: Job) -> str:
    """The finder comes from the starting bundle and, to refine, so do the first weights."""
    recipe = with_taught_classes(recipe, job.sources)
    sampler, classes, work = BatchSampler(job.sources, recipe), recipe.classes, job.work
    members = {}
    for name, member in recipe.members.items():
        first_weights = member.model_copy(update={"weights": None}) if job.refine else member
        members[name] = new_network(first_weights, len(classes)).to(sampler.device)
        if job.refine:
            images = torch.cat([sampler.draw()[0] for _ in range(RESTORING_BATCHES)])
            restore_member(members[name], name, classes, job.base.bundle, images)
    teacher = fit_teacher(sampler, recipe, work)
    fit_members(sampler, recipe, members, teacher, work / "members.pt", job.refine)
    examples = embed_examples(
        sampler,
        lambda images: {name: network.embed(images) for name, network in members.items()},
        recipe.heads.augmented_share,
        work / "examples.pt",
    )
    refit_heads(sampler, recipe.heads, classes, members, examples, work / "heads.pt")
    return job.with_defaults(write_members(recipe, members, job, passes=recipe.passes)).id


def write_members(
    recipe: CellRecipe,
    members: Mapping[str, CellNetwork],
    job: Job,
    folder: str = "",
    **manifest: object,
) -> Bundle:
    graphs = {name: export_graph(net.trunk, recipe.input_px) for name, net in members.items()}
    heads = {key: a for name, net in members.items() for key, a in head_arrays(name, net).items()}
    described = {
        name: Member(trunk=name, dropout=net.dropout.p, hidden_activation=net.hidden_activation)
        for name, net in members.items()
    }
    files = {HEADS: pack_arrays(heads)}
    return job.write_new(recipe, graphs, files, folder, members=described, **manifest)
