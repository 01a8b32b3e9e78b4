"""The last stage: output layers refitted on frozen trunks, to cells as they come in service.

Trunks learn best from heavy augmentation and a teacher's soft answers. Both leave the
probabilities too timid on an ordinary cell.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from training.classifiers import Lessons
from training.loop import mixed_precision, optimise, parameter_groups
from training.networks import CellNetwork
from training.recipe import HeadRecipe

BATCH = 256


@dataclass(frozen=True)
class Examples:
    features: dict[str, Tensor]
    rows: Tensor
    chances: Tensor


@torch.no_grad()
def embed_examples(
    lessons: Lessons, recipe: HeadRecipe, members: Mapping[str, CellNetwork]
) -> Examples:
    """Every training cell as it is, and some augmented ones."""
    plain_rows = lessons.chances.nonzero()[:, 0]
    draws = math.ceil(recipe.augmented_share * len(plain_rows) / lessons.batch)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        yield from ((lessons.plain(rows), rows) for rows in plain_rows.split(lessons.batch))
        yield from (lessons.draw() for _ in range(draws))

    torch.manual_seed(0)
    embedded = []
    for images, rows in batches():
        with mixed_precision(lessons.device):
            embedded.append((rows, {name: net.embed(images) for name, net in members.items()}))
    features = {name: torch.cat([part[name] for _, part in embedded]).float() for name in members}
    rows = torch.cat([rows for rows, _ in embedded])
    return Examples(features, rows, example_chances(lessons, recipe, len(rows)))


def example_chances(lessons: Lessons, recipe: HeadRecipe, count: int) -> Tensor:
    """For the plain cells, then the augmented ones, which were already drawn by their chances."""
    plain = lessons.chances[lessons.chances > 0]
    augmented = plain.new_ones(count - len(plain))
    share = recipe.augmented_share
    return torch.cat([plain / plain.sum() * (1 - share), augmented / augmented.sum() * share])


def refit_heads(
    lessons: Lessons,
    recipe: HeadRecipe,
    classes: tuple[str, ...],
    members: Mapping[str, CellNetwork],
    examples: Examples,
    checkpoint: Path,
) -> None:
    heads = nn.ModuleDict(
        {name: nn.Sequential(net.dropout, net.output) for name, net in members.items()}
    )

    def losses(_step: int) -> Iterator[Tensor]:
        drawn = torch.multinomial(examples.chances, BATCH, replacement=True)
        for name, head in heads.items():
            yield lessons.loss(head(examples.features[name][drawn]), examples.rows[drawn], 0)

    optimise(
        "heads",
        heads,
        parameter_groups(heads, recipe.rate, 0.05),
        steps=math.ceil(recipe.epochs * len(examples.rows) / BATCH),
        losses=losses,
        checkpoint=checkpoint,
    )
    shift = np.log([recipe.odds.get(name, 1) for name in classes])
    for network in members.values():
        network.output.bias.data += torch.tensor(shift).to(network.output.bias)
