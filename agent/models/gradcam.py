"""Grad-CAM (Selvaraju et al. 2017) without autograd: a pooled head's gradient has a closed form."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np

from agent.models.classifier import Classifier
from agent.models.heads import Embedding
from agent.models.layers import by_cell
from calibration.heads import softmax

TINY = 1e-12


@dataclass(frozen=True)
class Attention:
    heat_map: list[list[float]]  # rows of the crop from the top, with the strongest place at 1
    attention_entropy: float  # 0 when one place holds all the evidence, 1 when it is spread evenly
    attention_overlap: float  # the members' mean pairwise IoU at half the maximum


class GradCam:
    """A class's score is the log-sum-exp of its outputs' logits, with dropout off.

    At a calibrated site the logits are the mean over its fitted heads.
    """

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        ensemble = classifier.model.ensemble
        heads, fitted = ensemble.heads, ensemble.fitted
        self._weights = [weight[:, fitted].mean(1) for weight in heads.weights]
        self._biases = [bias[fitted].mean(0) for bias in heads.biases]
        masks = np.where(ensemble.merge.T > 0, 0, -np.inf).astype(np.float32)
        self._masks = dict(zip(classifier.classes, masks, strict=True))

    def member_maps(self, embedding: Embedding, labels: Sequence[str]) -> list[np.ndarray]:
        """Each member's (cells, rows, columns) evidence for the cells' labels."""
        own_outputs = np.array([self._masks[label] for label in labels])
        maps = []
        for name, weight, bias in zip(
            self.classifier.members, self._weights, self._biases, strict=True
        ):
            shares = softmax(by_cell(embedding.outputs.features[name], weight) + bias + own_outputs)
            gradient = embedding.necks[name].to_channels(by_cell(shares, weight.T))
            cells, channels, rows, columns = embedding.maps[name].shape
            evidence = gradient[:, None] @ embedding.maps[name].reshape(cells, channels, -1)
            maps.append(np.maximum(evidence, 0).reshape(cells, rows, columns) / (rows * columns))
        return maps

    def __call__(self, embedding: Embedding, labels: Sequence[str]) -> list[Attention]:
        return summarise(self.member_maps(embedding, labels))


def summarise(member_maps: list[np.ndarray]) -> list[Attention]:
    shape = max(maps.shape for maps in member_maps)
    members = _peak_at_one(np.array([_enlarged(maps, shape) for maps in member_maps], float))
    heat = _peak_at_one(members.sum(0))
    total = heat.sum(1, keepdims=True)
    shares = np.where(total > 0, heat / (total + TINY), 1 / heat.shape[1])
    entropy = -(shares * np.log(shares + TINY)).sum(1) / np.log(max(2, heat.shape[1]))
    pairs = np.array(list(combinations(range(len(members)), 2)) or [(0, 0)])
    first, second = (members >= 0.5)[pairs.T]
    overlap = ((first & second).sum(2) / ((first | second).sum(2) + TINY)).sum(0) / len(pairs)
    figures = np.abs([entropy, overlap]).round(3).tolist()
    return list(map(Attention, heat.round(2).reshape(shape).tolist(), *figures))


def _enlarged(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(cells, places), on the finest of the members' grids."""
    if maps.shape != shape:
        maps = np.array([cv2.resize(each, (shape[2], shape[1])) for each in maps])
    return maps.reshape(len(maps), -1)


def _peak_at_one(maps: np.ndarray) -> np.ndarray:
    return maps / (maps.max(-1, keepdims=True) + TINY)
