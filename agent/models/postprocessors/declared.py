"""The post-processors that a bundle's manifest declares, in the order in which they act."""

from collections.abc import Mapping, Sequence

import numpy as np

from agent.models.bundle import Bundle
from agent.models.postprocessors.base import PostProcessor
from agent.models.postprocessors.maturity import BaggedHeads
from agent.models.postprocessors.tandem import Tandem
from agent.models.postprocessors.voting import Voting


def declared_by(bundle: Bundle, classes: Sequence[str]) -> tuple[PostProcessor, ...]:
    """`classes` are those in which probabilities are reported."""
    manifest = bundle.manifest
    declared = (
        manifest.voting and Voting(),
        manifest.tandem and Tandem(bundle, manifest.tandem, classes),
        manifest.maturity and BaggedHeads(bundle, manifest.maturity),
    )
    return tuple(each for each in declared if each)


def adjust_in_turn(
    post_processors: Sequence[PostProcessor],
    members: np.ndarray,
    outputs: Mapping[str, np.ndarray],
    pool_weight: np.ndarray | float,
) -> np.ndarray:
    for each in post_processors:
        members = each.adjust(members, outputs.get(each.name), pool_weight)
    return members
