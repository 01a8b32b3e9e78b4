"""What the classifier says of one cell."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    label: str
    confidence: float
    probabilities: dict[str, float]
    prediction_set: tuple[str, ...]
    review_reasons: tuple[str, ...]
    entropy: float
    aleatoric: float
    epistemic: float
    calibrated: bool
    calibration_id: str | None
