"""Cells, as arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from calibration.heads import Features, take


@dataclass(frozen=True)
class Inputs:
    features: Features
    added: Mapping[str, np.ndarray] = field(default_factory=dict)  # for post-processing

    def __len__(self) -> int:
        return len(self.features[0])

    def __getitem__(self, cells: np.ndarray | slice) -> "Inputs":
        added = {name: rows[cells] for name, rows in self.added.items()}
        return Inputs(take(self.features, cells), added)


@dataclass(frozen=True)
class Sample:
    inputs: Inputs
    truth: np.ndarray  # (cells, classes), true for each class that the cell's label admits
    patients: np.ndarray  # integers; a cell of no known patient has one to itself

    @property
    def features(self) -> Features:
        return self.inputs.features

    @property
    def labels(self) -> np.ndarray:
        """Each cell's class, or -1 where its label admits several."""
        return np.where(self.truth.sum(1) == 1, self.truth.argmax(1), -1)

    def __getitem__(self, cells: np.ndarray) -> "Sample":
        return Sample(self.inputs[cells], self.truth[cells], self.patients[cells])
