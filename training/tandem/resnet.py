"""The `tandem` recipe: the one-step baseline, and the three stages that grow out of it."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from agent.errors import UserError
from agent.models.bundle import HEADS, Bundle, Member, pack_arrays
from agent.models.postprocessors.plans import STAGES, Stage
from agent.models.postprocessors.tandem import TANDEM_HEADS, output_classes
from training.classifiers import fit_members, new_network
from training.ensemble import write_members
from training.export import export_graph
from training.job import Job
from training.loop import mixed_precision, optimise, parameter_groups
from training.networks import CellNetwork
from training.recipe import ClassifierRecipe, TandemRecipe
from training.sampling import BatchSampler, with_taught_classes
from training.tandem.join import choose, first_plan, settle, with_plan
from training.tandem.stages import StageLosses, require_classes

NETWORK = "tandem"
ALONE, ONE_STEP = "alone", "one-step"  # folders inside the bundle, each a bundle itself
COMPARISON_CELLS = 80  # of a class and site, for those two bundles' defaults
FEWEST_IN_BATCH = 2  # batch norm has no statistics below this


class StageNetworks(nn.Module):
    """Three whole ResNets whose first layers are the same, and so are computed once."""

    def __init__(self, one_step: CellNetwork, shared: int, sampler: StageLosses) -> None:
        super().__init__()
        self.trunk = copy.deepcopy(one_step.trunk)
        layers = list(self.trunk.layers.children())
        self.trunk.layers, top = nn.Sequential(*layers[: shared + 1]), layers[shared + 1 :]
        self.tops = nn.ModuleDict({stage: nn.Sequential(*copy.deepcopy(top)) for stage in STAGES})
        self.dropout = one_step.dropout
        self.outputs = nn.ModuleDict()
        for stage, merge in sampler.merges.items():
            mean = (merge / merge.sum(0)).T
            self.outputs[stage] = nn.Linear(one_step.output.in_features, len(mean)).to(mean.device)
            weight, bias = mean @ one_step.output.weight, mean @ one_step.output.bias
            self.outputs[stage].load_state_dict({"weight": weight, "bias": bias})

    def forward(self, images: Tensor) -> Tensor:
        """The stages' last feature maps, one after another along the channels."""
        shared = self.trunk(images)
        return torch.cat([top(shared) for top in self.tops.values()], dim=1)

    def logits(self, stage: Stage, shared: Tensor) -> Tensor:
        return self.outputs[stage](self.dropout(self.tops[stage](shared).mean(dim=(2, 3))))

    def head_arrays(self) -> dict[str, np.ndarray]:
        """Each head reads all the channels, and gives the other stages' no weight."""
        arrays = {}
        for own, stage in zip(np.eye(len(STAGES)), STAGES, strict=True):
            weight, bias = (p.detach().cpu().numpy() for p in self.outputs[stage].parameters())
            arrays[f"{stage}.weight"] = np.kron(own[:, None], weight.T).astype(np.float16)
            arrays[f"{stage}.bias"] = bias
        return arrays


def train_tandem(recipe: TandemRecipe, job: Job) -> str:
    if not recipe.network.architecture.startswith("resnet"):
        raise UserError("the tandem's network must be a ResNet")
    require_classes(recipe, with_taught_classes(recipe, job.sources))
    sampler = BatchSampler(job.sources, recipe)
    one_step = new_network(recipe.network, len(recipe.classes))
    baseline = ClassifierRecipe(
        classes=recipe.classes, epochs=recipe.epochs, members={"one_step": recipe.network}
    )
    fit_members(sampler, baseline, {"one_step": one_step}, None, job.work / "one_step.pt")
    stages = fit_stages(sampler, recipe, one_step, job)

    graphs, arrays = {NETWORK: export_graph(stages, recipe.input_px)}, stages.head_arrays()
    plan, files = first_plan(recipe.join, (*STAGES,), NETWORK), {TANDEM_HEADS: pack_arrays(arrays)}
    joined = job.write_extended(recipe, graphs, files, name=NETWORK, tandem=plan, inherits=())
    joined, _ = settle(joined, recipe.join, job)

    one_step.dropout = nn.Dropout(0)
    for bundle in (
        write_alone(recipe, graphs, arrays, job),
        write_members(recipe, {"one_step": one_step}, job, ONE_STEP, name=ONE_STEP),
    ):
        job.with_defaults(bundle, COMPARISON_CELLS)
    return f"{joined.id}, with the bundles {ALONE} and {ONE_STEP} inside it,"


def fit_stages(
    sampler: BatchSampler, recipe: TandemRecipe, one_step: CellNetwork, job: Job
) -> StageNetworks:
    taught = StageLosses(sampler, recipe.classes, STAGES)
    stages = StageNetworks(one_step, recipe.shared_layers, taught)

    def losses(_step: int) -> Iterator[Tensor]:
        images, rows = sampler.draw()
        with torch.no_grad(), mixed_precision(sampler.device):
            shared = stages.trunk.eval()(images)
        for stage in STAGES:
            own = taught.takes(stage, rows)
            if own.sum() >= FEWEST_IN_BATCH:
                with mixed_precision(sampler.device):
                    logits = stages.logits(stage, shared[own])
                yield taught.loss(stage, logits, rows[own])

    learning = nn.ModuleList([stages.tops, stages.outputs, stages.dropout])
    optimise(
        "stages",
        learning,
        parameter_groups(learning, recipe.stage_rate, recipe.network.weight_decay),
        steps=sampler.steps(recipe.stage_length * recipe.epochs),
        losses=losses,
        checkpoint=job.work / "stages.pt",
    )
    return stages


def write_alone(
    recipe: TandemRecipe, graphs: dict[str, bytes], arrays: dict[str, np.ndarray], job: Job
) -> Bundle:
    """As published: step one is the only member, and the verifiers have the last word."""
    covers = output_classes("step_one", recipe.classes)
    # Step one cannot tell the two kinds of lymphocyte apart, so each gets half.
    shares = np.log((covers / covers.sum(1, keepdims=True)).sum(0))
    head = {
        "step_one.output.weight": arrays["step_one.weight"] @ covers,
        "step_one.output.bias": arrays["step_one.bias"] @ covers + shares,
    }
    join = recipe.join.model_copy(update={"settled": 1, "trusts": (1,), "reactive_odds": (1,)})
    bundle = job.write_new(
        recipe,
        graphs,
        {HEADS: pack_arrays(head), TANDEM_HEADS: pack_arrays(arrays)},
        ALONE,
        name=f"tandem-{ALONE}",
        members={"step_one": Member(trunk=NETWORK, dropout=0)},
        tandem=first_plan(join, (*STAGES,), NETWORK),
    )
    with job.serving(bundle) as pipeline:
        cells = job.dataset.features(pipeline, "val", COMPARISON_CELLS)
    return with_plan(bundle, choose(bundle, join, cells).plan)
