"""Labelled cells, as arrays."""

from dataclasses import dataclass

import numpy as np

from calibration.heads import Features, take


@dataclass(frozen=True)
class Sample:
    features: Features
    truth: np.ndarray  # (cells, classes), true for each class that the cell's label admits
    patients: np.ndarray  # integers; a cell of no known patient has one to itself
    opinions: np.ndarray | None = None  # (cells, classes), as `combine.redivide` takes them

    @property
    def labels(self) -> np.ndarray:
        """Each cell's class, or -1 where its label admits several."""
        return np.where(self.truth.sum(1) == 1, self.truth.argmax(1), -1)

    def __getitem__(self, cells: np.ndarray) -> "Sample":
        opinions = None if self.opinions is None else self.opinions[cells]
        return Sample(take(self.features, cells), self.truth[cells], self.patients[cells], opinions)
