"""Features to verdicts."""

import numpy as np

from agent.models.bundle import Bundle
from agent.models.classes import REPORTED, reported_class
from agent.models.heads import DropoutPasses, read_layers
from agent.models.verdict import Verdict


class Classifier:
    def __init__(self, bundle: Bundle) -> None:
        self._passes = DropoutPasses(bundle, read_layers(bundle, "output"))
        self.classes = REPORTED
        self._merge = np.array(
            [[reported_class(f) == c for c in REPORTED] for f in bundle.manifest.classes]
        )

    def __call__(self, features: dict[str, np.ndarray]) -> list[Verdict]:
        logits = self._passes(features)
        passes = np.exp(logits - logits.max(-1, keepdims=True))
        members = (passes / passes.sum(-1, keepdims=True)).mean(2) @ self._merge
        verdicts = []
        for by_member in members:
            p = by_member.mean(0)
            entropy = float(-(p * np.log(p + 1e-12)).sum())
            aleatoric = float(-(by_member * np.log(by_member + 1e-12)).sum(1).mean())
            label = self.classes[p.argmax()]
            verdicts.append(
                Verdict(
                    label=label,
                    confidence=float(p.max()),
                    probabilities=dict(zip(self.classes, p.tolist(), strict=True)),
                    prediction_set=(label,),
                    review_reasons=("uncalibrated",),
                    entropy=entropy,
                    aleatoric=aleatoric,
                    epistemic=entropy - aleatoric,
                    calibrated=False,
                    calibration_id=None,
                )
            )
        return verdicts
