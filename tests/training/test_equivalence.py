"""One trunk pass with masked heads, against the published method's whole passes in PyTorch."""

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the `train` extra")

from agent.demo.cells import MORPHOLOGIES
from agent.demo.smear import Microscope
from agent.models.classifier import Classifier
from agent.vision.frame import Frame
from training.classifiers import new_network
from training.recipe import load_recipe
from training.restore import restore_member


class GivenMask(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = torch.tensor(mask)

    def forward(self, features):
        return features * self.mask


def test_masked_heads_equal_twenty_whole_passes(pipeline):
    bundle = pipeline.bundle
    result = pipeline.analyse(Frame(Microscope().field(list(MORPHOLOGIES)[:4]).jpeg()))
    crops = np.stack([cell.detection.crop for cell in result.cells])
    images = torch.tensor(crops).permute(0, 3, 1, 2) / 255
    classifier = Classifier.plain(bundle, "fine")

    members = []
    recipes = load_recipe("ensemble").members
    for name, masks in zip(classifier.members, classifier.model.ensemble.masks, strict=True):
        network = new_network(recipes[name].model_copy(update={"weights": None}), 15)
        restore_member(network, name, bundle.manifest.classes, bundle, images)
        assert len(masks) == 20
        assert np.mean(masks == 0) == pytest.approx(network.dropout.p, abs=0.01)
        passes = []
        for mask in masks:
            network.dropout = GivenMask(mask)
            with torch.no_grad():
                passes.append(network.eval()(images).softmax(1).numpy())
        assert np.std(passes, axis=0).max() > 1e-3
        members.append(np.mean(passes, axis=0))

    prediction = classifier.with_post_processors(()).predict(result.outputs)
    np.testing.assert_allclose(prediction.members, np.stack(members, axis=1), atol=5e-4)
    np.testing.assert_allclose(prediction.probabilities, np.mean(members, axis=0), atol=5e-4)
