"""Our statistics against MAPIE's and scikit-learn's."""

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from sklearn import metrics as theirs
from sklearn.base import BaseEstimator, ClassifierMixin

from calibration import metrics
from calibration.conformal import CalibrationScores, MondrianPredictor

CLASSES = 4


class GivenProbabilities(ClassifierMixin, BaseEstimator):
    classes_ = np.arange(CLASSES)
    n_features_in_ = CLASSES

    def fit(self, probabilities, truth):
        return self

    def predict_proba(self, probabilities):
        return probabilities

    def predict(self, probabilities):
        return probabilities.argmax(1)


def labelled(seed, cells):
    random = np.random.default_rng(seed)
    probabilities = random.dirichlet(np.full(CLASSES, 0.6), cells)
    return probabilities, np.array([random.choice(CLASSES, p=row) for row in probabilities])


def mapie_sets(probabilities, truth, new, alpha):
    mapie = SplitConformalClassifier(GivenProbabilities(), 1 - alpha, "lac", prefit=True)
    return mapie.conformalize(probabilities, truth).predict_set(new)[1][..., 0]


@pytest.mark.filterwarnings("ignore::UserWarning")  # one class at a time surprises MAPIE
@pytest.mark.parametrize("alpha", [0.05, 0.1, 0.2])
@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_sets_are_mapies(seed, per_class, alpha):
    (probabilities, truth), (new, _) = labelled(seed, 300 + 7 * seed), labelled(99, 2000)
    cells = np.arange(len(truth))
    pool = np.arange(CLASSES) * per_class
    scores = CalibrationScores(probabilities[cells, truth], truth, 0 * truth, cells, pool)
    ours = MondrianPredictor(scores, alpha).predict_set(new[:, None])
    for label in range(CLASSES):
        own = pool[truth] == pool[label]
        expected = mapie_sets(probabilities[own], truth[own], new, alpha)[:, label]
        assert (ours[:, label] == expected).all()


@pytest.mark.parametrize("seed", range(5))
def test_kappa_and_auc_are_scikit_learns(seed):
    probabilities, truth = labelled(seed, 200)
    labels, tied = probabilities.argmax(1), probabilities[:, 0].round(1)
    matrix = metrics.confusion(truth, labels, CLASSES)
    assert (matrix == theirs.confusion_matrix(truth, labels)).all()
    assert metrics.kappa(matrix) == pytest.approx(theirs.cohen_kappa_score(truth, labels))
    assert metrics.auc(tied, truth == 0) == pytest.approx(theirs.roc_auc_score(truth == 0, tied))
    figures = metrics.headline(probabilities, truth, list("abcd"))
    assert figures["auc"] == pytest.approx(
        theirs.roc_auc_score(truth, probabilities, multi_class="ovr")
    )
    assert figures["balanced_accuracy"] == pytest.approx(
        theirs.balanced_accuracy_score(truth, labels)
    )
