"""Dividing cells so that no patient is on both sides."""

import numpy as np

FOLDS = 5


def assign_folds(labels: np.ndarray, patients: np.ndarray, count: int) -> np.ndarray:
    """Each cell's fold, with every class spread as evenly as whole patients allow.

    There are fewer folds where there are fewer patients. A lone patient has to be divided.
    """
    names, patient = np.unique(patients, return_inverse=True)
    if len(names) < 2:
        names = patient = np.arange(len(labels))
    label = np.unique(labels, return_inverse=True)[1]
    shares = np.zeros((len(names), label.max() + 1))
    np.add.at(shares, (patient, label), 1)
    shares /= shares.sum(0)
    filled = np.zeros((min(count, len(names)), shares.shape[1]))
    fold_of = np.empty(len(names), int)
    # Files come sorted by slide or by time; shuffling keeps that order out of the folds.
    shuffled = np.random.default_rng(0).permutation(len(names))
    for one in shuffled[np.argsort(-shares.max(1)[shuffled], kind="stable")]:
        fold_of[one] = np.argmin(filled @ (shares[one] + 1e-9))
        filled[fold_of[one]] += shares[one]
    return fold_of[patient]


def sample_evenly(labels: np.ndarray, patients: np.ndarray, most: int) -> np.ndarray:
    """Indices of at most `most` cells of each class, taken from its patients in turn."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    chosen = [shuffled[:0]]
    for label in np.unique(labels):
        cells = shuffled[labels[shuffled] == label]
        cells = cells[np.argsort(patients[cells], kind="stable")]
        turn = np.arange(len(cells)) - np.searchsorted(patients[cells], patients[cells])
        luck = np.random.default_rng(0).random(len(cells))
        chosen.append(cells[np.argsort(turn + luck)[:most]])
    return np.sort(np.concatenate(chosen))
