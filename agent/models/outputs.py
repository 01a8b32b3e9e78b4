"""All that the networks say of some cells, whatever the calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class NetworkOutputs:
    """Every array has a row a cell."""

    features: dict[str, np.ndarray] = field(default_factory=dict)  # by member; dropout sits here
    added: dict[str, np.ndarray] = field(default_factory=dict)  # by post-processor

    def __getitem__(self, cells: np.ndarray | slice | list[int] | list[bool]) -> "NetworkOutputs":
        parts = self.features, self.added
        return NetworkOutputs(*({name: rows[cells] for name, rows in p.items()} for p in parts))

    @classmethod
    def join(cls, parts: Sequence["NetworkOutputs"]) -> "NetworkOutputs":
        def joined(arrays: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
            names = arrays[0] if arrays else ()
            return {name: np.concatenate([each[name] for each in arrays]) for name in names}

        return cls(joined([p.features for p in parts]), joined([p.added for p in parts]))
