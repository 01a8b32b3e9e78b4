"""Features to verdicts."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from agent.models.additions import LOOKALIKES, TandemPlan
from agent.models.bundle import Bundle
from agent.models.classes import REPORTED, reported_class
from agent.models.heads import dropout_masks
from agent.models.layers import read_layers
from agent.models.tandem import START, Opinions, answer_key, consult
from agent.models.verdict import Verdict
from calibration.heads import Heads
from calibration.model import Model, Prediction
from calibration.uncertainty import uncertainty

DEFAULTS = "defaults.npz"  # the shipped temperature, thresholds and class centres
UNCALIBRATED = "uncalibrated"

Level = Literal["standard", "fine"]


@dataclass(frozen=True)
class Classifier:
    classes: tuple[str, ...]
    members: tuple[str, ...]
    masks: list[np.ndarray] = field(repr=False)
    model: Model = field(repr=False)
    tandem: TandemPlan | None = None
    calibration_id: str | None = None  # None for the bundle as it ships

    @classmethod
    def plain(
        cls, bundle: Bundle, level: Level = "standard", temperature: float = 1
    ) -> "Classifier":
        """The bundle's heads and nothing else."""
        manifest, layers = bundle.manifest, read_layers(bundle, "output")
        names = [name if level == "fine" else reported_class(name) for name in manifest.classes]
        order = names if level == "fine" else [*REPORTED, *names]
        classes = tuple(name for name in dict.fromkeys(order) if name in names)
        masks = [
            dropout_masks(
                manifest.dropout_seed, index, manifest.passes, len(layers[name].weight), m.dropout
            )
            for index, (name, m) in enumerate(manifest.members.items())
        ]
        head = Heads(
            [layer.weight[:, None] for layer in layers.values()],
            [layer.bias[None] for layer in layers.values()],
        )
        merge = np.array(names)[:, None] == np.array(classes)
        model = replace(
            Model.plain(head * (1 / temperature), merge),
            trust=np.array([manifest.tandem.trust if manifest.tandem else 0]),
            protected=np.array([reported_class(name) == "blast" for name in classes]),
            voting=manifest.voting,
        )
        return cls(classes, tuple(layers), masks, model, manifest.tandem)

    @classmethod
    def shipped(cls, bundle: Bundle, level: Level = "standard") -> "Classifier":
        """The bundle's heads with its temperature and thresholds, where it has any."""
        if DEFAULTS not in bundle.manifest.sha256:
            return cls.plain(bundle, level)
        stored = bundle.arrays(DEFAULTS)
        plain = cls.plain(bundle, level, float(stored["temperature"]))
        own = {name.removeprefix(f"{level}."): array for name, array in stored.items()}
        return replace(plain, model=Model.from_arrays(plain.model.to_arrays() | own))

    def ordered(self, features: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(features[member], np.float32) for member in self.members]

    def opinions(self, features: dict[str, np.ndarray]) -> np.ndarray | None:
        """The tandem's, over this classifier's classes."""
        if self.tandem is None or answer_key(START) not in features:
            return None
        return consult(self.tandem, features).over(self.classes)

    def predict(self, features: dict[str, np.ndarray]) -> Prediction:
        return self.model.predict(self.ordered(features), self.masks, self.opinions(features))

    def doubts(self, prediction: Prediction, sets: np.ndarray) -> dict[str, np.ndarray]:
        """For each of the classifier's own reasons for review, the cells that it applies to."""
        sizes = sets.sum(1)
        unlabelled = ~self.model.labelled[prediction.labels]
        return {
            "uncalibrated_class": unlabelled & (self.calibration_id is not None),
            "empty_set": sizes == 0,
            "ambiguous": sizes > 1,
            "unfamiliar": ~(prediction.novelty <= 1),
        }

    def __call__(self, features: dict[str, np.ndarray]) -> list[Verdict]:
        heeded = self.tandem if self.model.trust.any() else None
        second = consult(heeded, features) if heeded else None
        opinions = second.over(self.classes) if second else None
        prediction = self.model.predict(self.ordered(features), self.masks, opinions)
        sets = self.model.sets(prediction)
        doubts = self.doubts(prediction, sets)
        calibrated = self.calibration_id is not None
        standing = () if calibrated else (UNCALIBRATED,)
        figures = np.stack(
            [*uncertainty(prediction.members), prediction.pass_variance, prediction.novelty], axis=1
        )
        verdicts = []
        for cell, row in enumerate(prediction.probabilities.tolist()):
            ranked = sorted(range(len(row)), key=row.__getitem__, reverse=True)
            entropy, aleatoric, epistemic, disagreement, variance, novelty = figures[cell].tolist()
            verdicts.append(
                Verdict(
                    label=self.classes[ranked[0]],
                    confidence=row[ranked[0]],
                    probabilities=dict(zip(self.classes, row, strict=True)),
                    prediction_set=tuple(self.classes[i] for i in ranked if sets[cell, i]),
                    review_reasons=(*standing, *(why for why in doubts if doubts[why][cell])),
                    entropy=entropy,
                    aleatoric=aleatoric,
                    epistemic=epistemic,
                    calibrated=calibrated,
                    calibration_id=self.calibration_id,
                    disagreement=disagreement,
                    pass_variance=variance,
                    novelty=novelty,
                    **(self._account(second, prediction, cell) if second else {}),
                )
            )
        return verdicts

    def _account(self, second: Opinions, prediction: Prediction, cell: int) -> dict[str, Any]:
        """What the tandem did with a cell."""
        if not second.shares[cell].any():
            return {}
        label = LOOKALIKES[second.shares[cell].argmax()]
        unaided = dict(zip(self.classes, prediction.unaided[cell].tolist(), strict=True))
        return {
            "tandem_stages": tuple(stage for stage, cells in second.ran.items() if cells[cell]),
            "tandem_label": label,
            "tandem_disagreed": label != max(LOOKALIKES, key=unaided.__getitem__),
        }
