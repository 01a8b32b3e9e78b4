"""What each stage is taught."""

from collections.abc import Iterable

import torch
from torch import Tensor

from agent.errors import UserError
from agent.models.additions import LOOKALIKES, Stage
from agent.models.tandem import output_classes
from training.lessons import Lessons
from training.recipe import CellRecipe


def require_classes(wanted: CellRecipe, taught: CellRecipe) -> None:
    missing = [name for name in wanted.classes if name not in taught.classes]
    if missing or not set(LOOKALIKES) <= set(wanted.classes):
        raise UserError(f"the tandem needs `train` cells of {', '.join(missing or LOOKALIKES)}")


class StageLessons:
    """Each stage learns from the cells of its own classes only."""

    def __init__(self, lessons: Lessons, classes: tuple[str, ...], stages: Iterable[Stage]) -> None:
        self._lessons = lessons
        self.merges = {  # (classes, outputs)
            stage: torch.tensor(output_classes(stage, classes).T, device=lessons.device).float()
            for stage in stages
        }

    def takes(self, stage: Stage, rows: Tensor) -> Tensor:
        return self._admitted(stage, rows).any(1)

    def loss(self, stage: Stage, logits: Tensor, rows: Tensor) -> Tensor:
        return self._lessons.loss(logits, rows, admitted=self._admitted(stage, rows))

    def _admitted(self, stage: Stage, rows: Tensor) -> Tensor:
        return self._lessons.admitted[rows].float() @ self.merges[stage] > 0
