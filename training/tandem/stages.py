"""Each stage's loss."""

from collections.abc import Iterable

import torch
from torch import Tensor

from agent.errors import UserError
from agent.models.postprocessors.plans import LOOKALIKES, Stage
from agent.models.postprocessors.tandem import output_classes
from training.recipe import CellRecipe
from training.sampling import BatchSampler


def require_classes(wanted: CellRecipe, taught: CellRecipe) -> None:
    missing = [name for name in wanted.classes if name not in taught.classes]
    if missing or not set(LOOKALIKES) <= set(wanted.classes):
        raise UserError(f"the tandem needs `train` cells of {', '.join(missing or LOOKALIKES)}")


class StageLosses:
    """Each stage learns from the cells of its own classes only."""

    def __init__(
        self, sampler: BatchSampler, classes: tuple[str, ...], stages: Iterable[Stage]
    ) -> None:
        self._sampler = sampler
        self.merges = {  # (classes, outputs)
            stage: torch.tensor(output_classes(stage, classes).T, device=sampler.device).float()
            for stage in stages
        }

    def takes(self, stage: Stage, rows: Tensor) -> Tensor:
        return self._admitted(stage, rows).any(1)

    def loss(self, stage: Stage, logits: Tensor, rows: Tensor) -> Tensor:
        return self._sampler.loss(logits, rows, admitted=self._admitted(stage, rows))

    def _admitted(self, stage: Stage, rows: Tensor) -> Tensor:
        return self._sampler.admitted[rows].float() @ self.merges[stage] > 0
