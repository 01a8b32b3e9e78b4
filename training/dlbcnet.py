"""The `dlbcnet` recipe: a frozen ResNet-50, a briefly trained top, and three randomised voters."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from agent.models.bundle import HEADS, Member, pack_arrays
from training.classifiers import new_network
from training.export import export_graph
from training.heads import BATCH, Examples, embed_examples
from training.job import Job
from training.loop import optimise, parameter_groups
from training.recipe import DlbcnetRecipe
from training.sampling import BatchSampler, with_taught_classes

TRUNK = "backbone"
# Each voter's direct link and output bias. The first decides when there is no majority.
VOTERS = {"elm": (False, False), "rvfl": (True, False), "schmidt": (False, True)}
SHARPNESS = 8  # turns outputs near 0 and 1 into logits; the temperature then corrects it
SMALLEST_SINGULAR = 1e-4  # relative; the directions below it would magnify FP16's rounding
DEFAULTS_CELLS = 60  # of a class and site


def train_dlbcnet(recipe: DlbcnetRecipe, job: Job) -> str:
    recipe = with_taught_classes(recipe, job.sources)
    sampler = BatchSampler(job.sources, recipe)
    trunk = new_network(recipe.network, 1).trunk.to(sampler.device).eval()
    examples = embed_examples(
        sampler, lambda images: {TRUNK: trunk(images).mean(dim=(2, 3))}, 0, job.work / "examples.pt"
    )
    linear, norm = fit_top(sampler, recipe, examples, job)
    with torch.no_grad():
        inputs = linear(examples.features[TRUNK]).relu()
        arrays = fit_voters(recipe, inputs, norm, sampler.admitted[examples.rows].float())
    # A linear layer commutes with the pooling. Ahead of it, it leaves a map for Grad-CAM.
    reduction = nn.Conv2d(linear.in_features, linear.out_features, 1)
    reduction.load_state_dict({"weight": linear.weight[..., None, None], "bias": linear.bias})
    members = {
        name: Member(
            trunk=TRUNK,
            dropout=0,
            pooled_activation="relu",
            hidden_activation="sigmoid",
            direct_link=direct_link,
        )
        for name, (direct_link, _) in VOTERS.items()
    }
    graphs = {TRUNK: export_graph(nn.Sequential(trunk, reduction), recipe.input_px)}
    files = {HEADS: pack_arrays(arrays)}
    bundle = job.write_new(recipe, graphs, files, members=members, voting=True)
    return job.with_defaults(bundle, DEFAULTS_CELLS).id


def fit_top(
    sampler: BatchSampler, recipe: DlbcnetRecipe, examples: Examples, job: Job
) -> tuple[nn.Linear, nn.BatchNorm1d]:
    torch.manual_seed(0)
    features = examples.features[TRUNK]
    linear, norm = nn.Linear(features.shape[1], recipe.width), nn.BatchNorm1d(recipe.width)
    output = nn.Linear(recipe.width, len(recipe.classes))
    top = nn.Sequential(nn.Dropout(recipe.network.dropout), linear, nn.ReLU(), norm, output)
    top.to(sampler.device)

    def losses(_step: int) -> Iterator[Tensor]:
        drawn = torch.multinomial(examples.chances, BATCH, replacement=True)
        yield sampler.loss(top(features[drawn]), examples.rows[drawn])

    optimise(
        "top",
        top,
        parameter_groups(top, recipe.network.rate, recipe.network.weight_decay),
        steps=math.ceil(recipe.epochs * len(features) / BATCH),
        losses=losses,
        checkpoint=job.work / "top.pt",
    )
    return linear, norm


def fit_voters(
    recipe: DlbcnetRecipe, inputs: Tensor, norm: nn.BatchNorm1d, admitted: Tensor
) -> dict[str, np.ndarray]:
    """Fixed random hidden units, with the batch norm folded in, and outputs by pseudo-inverse."""
    torch.manual_seed(0)
    shift = norm(torch.zeros_like(inputs[:1]))
    scale = norm(torch.ones_like(inputs[:1])) - shift
    targets = (admitted / admitted.sum(1, keepdim=True)).double()
    arrays: dict[str, np.ndarray] = {}
    for name, (direct_link, has_bias) in VOTERS.items():
        random = torch.randn(recipe.width, recipe.units).to(inputs) / math.sqrt(recipe.width)
        weight, bias = scale.T * random, (shift @ random)[0] + torch.randn(recipe.units).to(inputs)
        columns = [(inputs @ weight + bias).sigmoid(), *[inputs] * direct_link]
        columns.append(torch.full_like(inputs[:, :1], has_bias))
        solved = torch.linalg.pinv(torch.hstack(columns).double(), rtol=SMALLEST_SINGULAR) @ targets
        solved = SHARPNESS * solved.float()
        layers = {"hidden.weight": weight, "hidden.bias": bias}
        layers |= {"output.weight": solved[:-1], "output.bias": solved[-1] * has_bias}
        arrays |= {f"{name}.{key}": values.cpu().numpy() for key, values in layers.items()}
    return arrays
