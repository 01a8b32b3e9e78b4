"""The `bagging` recipe: bags of small heads on frozen features, for mature against immature."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agent.errors import UserError
from agent.models.bundle import pack_arrays
from agent.models.classes import IMMATURE
from agent.models.postprocessors.maturity import MATURITY_HEADS
from agent.models.postprocessors.plans import MaturityPlan
from training.classifiers import new_network
from training.export import export_graph
from training.heads import BATCH, Standardised, embed_examples, member_features
from training.job import Job
from training.loop import optimise
from training.recipe import BaggingRecipe
from training.sampling import BatchSampler, with_taught_classes

UNITS = 256


class Bag(nn.Module):
    """Heads that learn side by side, each from its own bootstrap sample."""

    lowest: Tensor
    accuracy: Tensor

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        shapes = (width, UNITS), (1, UNITS), (UNITS, 1), (1, 1)
        self.layers = nn.ParameterList(torch.randn(heads, *s) / math.sqrt(width) for s in shapes)
        # Each head as it was at its best on the cells that its sample lacks: early stopping.
        self.best = nn.ParameterList(nn.Parameter(p.clone(), False) for p in self.layers)
        self.register_buffer("lowest", torch.full((heads,), math.inf))
        self.register_buffer("accuracy", torch.zeros(heads))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden, hidden_bias, output, bias = self.layers
        return ((inputs @ hidden + hidden_bias).relu() @ output + bias)[..., 0]

    @torch.no_grad()
    def keep_best(self, inputs: Tensor, truth: Tensor, unseen: Tensor) -> None:
        logits = torch.cat([self(part) for part in inputs.split(BATCH)], dim=1)
        shares = unseen / unseen.sum(1, keepdim=True).clamp(min=1)
        losses = (functional.softplus(logits * (1 - 2 * truth)) * shares).sum(1)
        better = losses <= self.lowest
        self.lowest[better] = losses[better]
        self.accuracy[better] = (((logits > 0) == truth) * shares).sum(1)[better]
        for kept, now in zip(self.best, self.layers, strict=True):
            kept[better] = now[better]


def train_bagging(recipe: BaggingRecipe, job: Job) -> str:
    base = job.base.bundle
    recipe = with_taught_classes(recipe, job.sources)
    immature = [name in IMMATURE for name in recipe.classes]
    if all(immature) or not any(immature):
        raise UserError("bagging needs `train` cells that are mature, and some that are immature")
    if base.manifest.maturity:
        raise UserError(f"{base.folder} already has bagged heads: start from one without")
    sampler, name = BatchSampler(job.sources, recipe), recipe.network.architecture
    if name in base.manifest.networks or name in base.manifest.members:
        raise UserError(f"{base.folder} already has a network or member called {name}")
    network = new_network(recipe.network, 1).to(sampler.device).eval()
    members = tuple(base.manifest.members) if recipe.member_heads else ()
    own_features = member_features(job.base)

    def embed(images: Tensor) -> dict[str, Tensor]:
        pooled = {name: network.trunk(images).mean(dim=(2, 3))}
        return pooled | (own_features(images) if members else {})

    examples = embed_examples(sampler, embed, 0, job.work / "examples.pt")
    admitted = sampler.admitted[examples.rows]
    truth, other = admitted[:, immature].any(1), admitted[:, np.logical_not(immature)].any(1)
    known = truth != other
    arrays: dict[str, np.ndarray] = {}
    accuracies = []
    for source, features in examples.features.items():
        inputs = Standardised(features[known])
        heads = recipe.heads if source == name else recipe.member_heads
        bag = fit_bag(recipe, heads, inputs.values, truth[known].float(), job.work / f"{source}.pt")
        hidden, hidden_bias, output, bias = bag.best
        arrays |= inputs.layer_arrays(f"{source}.hidden", hidden, hidden_bias)
        arrays[f"{source}.output.weight"] = output.cpu().numpy()
        arrays[f"{source}.output.bias"] = bias.cpu().numpy()
        accuracies.append(bag.accuracy)
    # The log odds of being right are the best weights for independent voters.
    arrays["votes"] = torch.cat(accuracies).clamp(0.51, 0.999).logit().cpu().numpy()
    return job.write_extended(
        recipe,
        {name: export_graph(network.trunk, recipe.input_px)},
        {MATURITY_HEADS: pack_arrays(arrays)},
        maturity=MaturityPlan(networks=(name,), members=members, rule=recipe.rule),
        inherits=(base.id, *base.manifest.inherits),
    ).id


def fit_bag(
    recipe: BaggingRecipe, heads: int, inputs: Tensor, truth: Tensor, checkpoint: Path
) -> Bag:
    torch.manual_seed(0)
    cells, device = len(inputs), inputs.device
    bag = Bag(heads, inputs.shape[1]).to(device)
    samples = torch.randint(cells, (heads, cells), device=device)
    unseen = torch.ones(heads, cells, device=device).scatter(1, samples, 0)
    epoch = math.ceil(cells / BATCH)

    def losses(step: int) -> Iterator[Tensor]:
        if step and step % epoch == 0:
            bag.keep_best(inputs, truth, unseen)
        drawn = samples[:, torch.randint(cells, (BATCH,), device=device)]
        logits = bag(functional.dropout(inputs[drawn], recipe.network.dropout))
        yield functional.binary_cross_entropy_with_logits(logits, truth[drawn])

    rates = {"lr": recipe.network.rate, "weight_decay": recipe.network.weight_decay}
    optimise(
        f"bag on {checkpoint.stem}",
        bag,
        [{"params": list(bag.layers), **rates}],
        steps=math.ceil(recipe.epochs * epoch),
        losses=losses,
        checkpoint=checkpoint,
    )
    bag.keep_best(inputs, truth, unseen)
    return bag
