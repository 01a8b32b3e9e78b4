"""What runs on the host after the trunks: pooling, hidden layers and the dropout passes."""

from dataclasses import dataclass

import numpy as np

from agent.models.backend import Backend
from agent.models.bundle import Bundle, Member
from agent.models.layers import ACTIVATIONS, SLOPES, Linear, by_cell, read_layers
from agent.models.maturity import MATURITY, Bags
from agent.models.tandem import Stages


class Neck:
    """One member's way from its trunk's feature maps to its features, and back."""

    def __init__(self, member: Member, hidden: Linear | None, maps: np.ndarray) -> None:
        self._member, self._hidden = member, hidden
        self._pooled = self.features = _pool(maps)
        if member.pooled_activation:
            self.features = ACTIVATIONS[member.pooled_activation](self._pooled)
        if hidden and member.hidden_activation:
            self._before = hidden(self.features)
            units = ACTIVATIONS[member.hidden_activation](self._before)
            self.features = np.hstack([units, self.features]) if member.direct_link else units

    def to_channels(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient at the features, as one at the pooled channels of the map."""
        member = self._member
        if self._hidden and member.hidden_activation:
            units, direct = np.split(gradient, [len(self._hidden.bias)], axis=1)
            slopes = SLOPES[member.hidden_activation](self._before)
            gradient = by_cell(units * slopes, self._hidden.weight.T)
            if member.direct_link:
                gradient += direct
        if member.pooled_activation:
            gradient = gradient * SLOPES[member.pooled_activation](self._pooled)
        return gradient


@dataclass(frozen=True)
class Embedding:
    features: dict[str, np.ndarray]  # each member's, and the answers of any added system
    maps: dict[str, np.ndarray]
    necks: dict[str, Neck]


class Embedder:
    """Crops to all that the networks say of them. A member's features are where dropout sits."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        manifest = bundle.manifest
        self._members = manifest.members
        self._backend = backend
        self._hidden = read_layers(bundle, "hidden")
        self._stages = Stages(bundle, manifest.tandem) if manifest.tandem else None
        self.bags = Bags(bundle, manifest.maturity) if manifest.maturity else None
        trunks = [member.trunk for member in self._members.values()]
        trunks += self.bags.plan.networks if self.bags else ()
        self._trunks = list(dict.fromkeys(trunks))

    def __call__(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        return self.trace(crops).features

    def trace(self, crops: np.ndarray) -> Embedding:
        maps = dict(zip(self._trunks, self._backend.run(self._trunks, crops), strict=True))
        own_maps = {name: maps[member.trunk] for name, member in self._members.items()}
        necks = {
            name: Neck(member, self._hidden.get(name), own_maps[name])
            for name, member in self._members.items()
        }
        features = {name: neck.features for name, neck in necks.items()}

        def pool(network: str, cells: np.ndarray) -> np.ndarray:
            if network in maps:
                return _pool(maps[network][cells])
            return _pool(self._backend.run([network], crops[cells])[0])

        if self.bags:
            pooled = {network: _pool(maps[network]) for network in self.bags.plan.networks}
            features[MATURITY] = self.bags.answers(features | pooled)
        if self._stages:
            features |= self._stages(features, pool)
        return Embedding(features, own_maps, necks)


def _pool(maps: np.ndarray) -> np.ndarray:
    return maps.mean(axis=(2, 3))


def dropout_masks(seed: int, member: int, passes: int, width: int, rate: float) -> np.ndarray:
    """(passes, width) multipliers. All cells share them, so a batch cannot change a result."""
    # RandomState's stream is frozen across NumPy releases; stored calibrations depend on that.
    kept = np.random.RandomState([seed, member]).random_sample((passes, width)) >= rate
    return (kept / (1 - rate)).astype(np.float32)
