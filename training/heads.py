"""Small layers on frozen trunks."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from agent.inference.pipeline import Pipeline
from agent.system.parallel import ordered_map
from agent.system.progress import progress_bar
from training.loop import mixed_precision, optimise, parameter_groups, save_whole
from training.networks import CellNetwork
from training.recipe import HeadRecipe
from training.sampling import BatchSampler

BATCH = 256

Embed = Callable[[Tensor], dict[str, Tensor]]


@dataclass(frozen=True)
class Examples:
    features: dict[str, Tensor]
    rows: Tensor
    chances: Tensor


@torch.no_grad()
def embed_examples(
    sampler: BatchSampler, embed: Embed, augmented_share: float, kept: Path
) -> Examples:
    """Every training cell as it is, and some augmented ones. A resumed run finds them `kept`."""
    if kept.exists():
        return Examples(**torch.load(kept, map_location=sampler.device, weights_only=True))
    plain_rows = sampler.chances.nonzero()[:, 0]
    plain = plain_rows.split(sampler.batch)
    draws = math.ceil(augmented_share * len(plain_rows) / sampler.batch)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        yield from ((sampler.plain(rows), rows) for rows in plain)
        yield from (sampler.draw() for _ in range(draws))

    torch.manual_seed(0)
    embedded = []
    for images, rows in progress_bar(batches(), "Reading features", len(plain) + draws):
        with mixed_precision(sampler.device):
            embedded.append((rows, embed(images.contiguous(memory_format=torch.channels_last))))
    names = embedded[0][1]
    features = {name: torch.cat([part[name] for _, part in embedded]).float() for name in names}
    rows = torch.cat([rows for rows, _ in embedded])
    examples = Examples(features, rows, example_chances(sampler, augmented_share, len(rows)))
    save_whole(vars(examples), kept)
    return examples


def example_chances(sampler: BatchSampler, share: float, count: int) -> Tensor:
    """For the plain cells, then the augmented ones, which were already drawn by their chances."""
    plain = sampler.chances[sampler.chances > 0]
    augmented = plain.new_ones(count - len(plain))
    return torch.cat([plain / plain.sum() * (1 - share), augmented / augmented.sum() * share])


def member_features(pipeline: Pipeline) -> Embed:
    """The features of a finished bundle's members, as they will be in service."""

    def embed(images: Tensor) -> dict[str, Tensor]:
        crops = (255 * images.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).contiguous()
        parts = list(ordered_map(pipeline.embed, [part.numpy() for part in crops.cpu().split(4)]))
        return {
            name: torch.tensor(np.concatenate([part.features[name] for part in parts])).to(
                images.device
            )
            for name in pipeline.bundle.manifest.members
        }

    return embed


class Standardised:
    """Features side by side: centred, and each source's at a mean variance of one."""

    def __init__(self, *sources: Tensor) -> None:
        joined = torch.hstack(sources)
        self.width = joined.shape[1]
        self._centre = joined.mean(0)
        spreads = [x.var(0, correction=0).mean().sqrt().expand(x.shape[1]) for x in sources]
        self._spread = torch.cat(spreads) + 1e-3
        self.values = (joined - self._centre) / self._spread

    @torch.no_grad()
    def layer_arrays(self, name: str, weight: Tensor, bias: Tensor) -> dict[str, np.ndarray]:
        """A layer that was fitted to `values`, as one that reads the features themselves."""
        weight = (weight / self._spread[:, None]).half()
        bias = bias - (self._centre @ weight.float()).reshape(bias.shape)
        return {f"{name}.weight": weight.cpu().numpy(), f"{name}.bias": bias.cpu().numpy()}


def refit_heads(
    sampler: BatchSampler,
    recipe: HeadRecipe,
    classes: tuple[str, ...],
    members: Mapping[str, CellNetwork],
    examples: Examples,
    checkpoint: Path,
) -> None:
    """Augmentation and a teacher's soft answers leave the members too timid on a plain cell."""
    heads = nn.ModuleDict(
        {name: nn.Sequential(net.dropout, net.output) for name, net in members.items()}
    )

    def losses(_step: int) -> Iterator[Tensor]:
        drawn = torch.multinomial(examples.chances, BATCH, replacement=True)
        for name, head in heads.items():
            yield sampler.loss(head(examples.features[name][drawn]), examples.rows[drawn], 0)

    optimise(
        "heads",
        heads,
        parameter_groups(heads, recipe.rate, 0.05),
        steps=math.ceil(recipe.epochs * len(examples.rows) / BATCH),
        losses=losses,
        checkpoint=checkpoint,
    )
    shift = np.log([recipe.odds.get(name, 1) for name in classes])
    for name, network in members.items():
        network.output.bias.data += torch.tensor(shift).to(network.output.bias)
        for values in network.output.parameters():
            values.data /= recipe.temperatures.get(name, 1)
