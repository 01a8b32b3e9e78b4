"""How unlike the known cells of its class a cell is: its distance from their prototype."""

from dataclasses import dataclass

import numpy as np

from calibration.heads import Features

FALSE_ALARMS = 0.01  # the share of known cells that are called unfamiliar
MIN_CELLS = 5  # for a class's centre


def directions(features: Features) -> np.ndarray:
    """A unit vector a cell, to which each member contributes alike."""
    units = [x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-12) for x in features]
    return np.concatenate(units, axis=1) / np.float32(np.sqrt(len(units)))


@dataclass(frozen=True)
class Prototypes:
    centres: np.ndarray  # (classes, width) unit vectors
    radius: np.ndarray  # the cosine distance beyond which a cell is unfamiliar; inf if unknown

    @classmethod
    def unknown(cls, classes: int, width: int) -> "Prototypes":
        return cls(np.zeros((classes, width), np.float32), np.full(classes, np.inf))

    def novelty(self, features: Features, labels: np.ndarray) -> np.ndarray:
        """Above 1, a cell is unfamiliar for its label."""
        return (1 - (directions(features) * self.centres[labels]).sum(1)) / self.radius[labels]

    def refitted(self, features: Features, labels: np.ndarray, folds: np.ndarray) -> "Prototypes":
        """New centres for the classes that have enough cells here. The others are kept."""
        centres, radius, ratios = self.centres.copy(), self.radius.copy(), []
        fitted = np.flatnonzero(np.bincount(labels[labels >= 0]) >= MIN_CELLS)
        for label in fitted:
            cells, fold = directions([x[labels == label] for x in features]), folds[labels == label]
            centres[label] = _unit(cells.sum(0))
            distances = _held_out_distances(cells, fold)
            radius[label] = max(float(np.median(distances)), 1e-4)
            ratios.append(distances / radius[label])
        if ratios:
            # One multiple of each class's typical distance: a class alone has too short a tail.
            radius[fitted] *= max(1, np.quantile(np.concatenate(ratios), 1 - FALSE_ALARMS))
        return Prototypes(centres, radius)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def _held_out_distances(cells: np.ndarray, folds: np.ndarray) -> np.ndarray:
    names, fold = np.unique(folds, return_inverse=True)
    own = cells if len(names) == 1 else (np.eye(len(names), dtype=np.float32)[fold].T @ cells)[fold]
    return 1 - (cells * _unit(cells.sum(0) - own)).sum(1)
