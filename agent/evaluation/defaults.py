"""What a bundle ships for use before a site has calibrated, and for its calibration."""

from dataclasses import replace
from typing import get_args

import numpy as np

from agent.evaluation.cells import LabelledCells
from agent.models.bundle import Bundle, pack_arrays
from agent.models.classifier import DEFAULTS, Classifier, Level
from agent.models.outputs import NetworkOutputs
from calibration.fit import conformalize
from calibration.folds import FOLDS, assign_folds, sample_evenly
from calibration.temperature import fit_temperature

REHEARSAL = "rehearsal.npz"
MAX_REHEARSAL_BYTES = 2_400_000  # one a feature
MAX_REHEARSED_PER_CLASS = 40
MAX_THRESHOLD_CELLS_PER_CLASS = 1000


def add_defaults(
    bundle: Bundle,
    *,
    train: LabelledCells | None = None,
    val: LabelledCells | None = None,
    calibration: LabelledCells | None = None,
) -> Bundle:
    """Add a temperature from `val`, thresholds from `calibration` and examples from `train`.

    Any of them may be small or missing. Without `val` or `train`, what they gave before stays.
    """
    earlier = bundle.arrays(DEFAULTS) if DEFAULTS in bundle.manifest.sha256 else {}
    temperature = float(earlier.get("temperature", 1))
    if val:
        temperature = _temperature(Classifier.plain(bundle), val)
    arrays = {"temperature": np.array(temperature)}
    for level in get_args(Level):
        classifier = Classifier.plain(bundle, level, temperature)
        model = classifier.model
        if not train:
            model = replace(model, prototypes=Classifier.shipped(bundle, level).model.prototypes)
        if train:
            known = train.sample(classifier)
            folds = assign_folds(known.labels, known.patients, FOLDS)
            prototypes = model.prototypes.refitted(known.features, known.labels, folds)
            model = replace(model, prototypes=prototypes)
        if calibration:
            sample = calibration.sample(classifier)
            kept = sample_evenly(sample.labels, sample.patients, MAX_THRESHOLD_CELLS_PER_CLASS)
            model = conformalize(model, sample[kept])
        arrays |= {
            f"{level}.{name}": array
            for name, array in model.to_arrays().items()
            if not name.startswith(("weight.", "bias.", "trust"))
        }
    files = {DEFAULTS: pack_arrays(arrays)}
    if train:
        files[REHEARSAL] = pack_arrays(_rehearsal_arrays(Classifier.plain(bundle, "fine"), train))
    return Bundle.write(bundle.folder, bundle.manifest, files)


def read_rehearsal(bundle: Bundle) -> LabelledCells | None:
    if REHEARSAL not in bundle.manifest.sha256:
        return None
    stored = bundle.arrays(REHEARSAL)
    features = {
        member: stored[f"{member}.low"] + stored[f"{member}.codes"] * stored[f"{member}.step"]
        for member in bundle.manifest.members
    }
    return LabelledCells(
        NetworkOutputs(features), stored["labels"].tolist(), [None] * len(stored["labels"])
    )


def _temperature(classifier: Classifier, val: LabelledCells) -> float:
    sample = val.sample(classifier)
    sample = sample[np.flatnonzero(sample.truth.any(1))]
    ensemble = classifier.model.ensemble
    logits = ensemble.heads.logits(sample.features, ensemble.masks)
    return fit_temperature(logits, sample.truth @ ensemble.merge.T > 0)


def _rehearsal_arrays(classifier: Classifier, train: LabelledCells) -> dict[str, np.ndarray]:
    sample = train.sample(classifier)
    typed = sample.labels >= 0
    # A wrong label, rehearsed, would be taught at every site.
    agreed = typed & (classifier.predict(train.outputs).labels == sample.labels)
    usable = np.flatnonzero(agreed | (typed & ~np.isin(sample.labels, sample.labels[agreed])))
    room = MAX_REHEARSAL_BYTES // (
        sum(x.shape[1] for x in sample.features) * len(classifier.classes)
    )
    most = max(1, min(room, MAX_REHEARSED_PER_CLASS))
    chosen = usable[sample_evenly(sample.labels[usable], sample.patients[usable], most)]
    arrays = {"labels": np.array(classifier.classes)[sample.labels[chosen]]}
    for member, features in zip(classifier.members, sample.features, strict=True):
        low, step = features.min(0), np.ptp(features, axis=0) / 255 + np.float32(1e-12)
        codes = np.rint((features[chosen] - low) / step).astype(np.uint8)
        arrays |= {f"{member}.low": low, f"{member}.step": step, f"{member}.codes": codes}
    return arrays
