import json

import numpy as np
import pytest
from PIL import Image

from agent.models.classes import reported_class
from agent.models.classifier import Classifier
from agent.models.gradcam import GradCam, summarise
from agent.vision.frame import Frame

ARCHITECTURES = {
    "mobilenet": "mobilenetv3_large_100",
    "efficientnet": "efficientnet_b0",
    "shufflenet": "shufflenet_v2_x1_0",
}


@pytest.fixture(scope="module")
def cells(pipeline, fields):
    return [cell for field in fields for cell in pipeline.analyse(Frame(field)).cells]


@pytest.mark.parametrize("member", ARCHITECTURES)
def test_each_members_map_equals_autograds(pipeline, cells, member):
    torch = pytest.importorskip("torch")
    from training.networks import build_network
    from training.restore import restore_member

    bundle, crops = pipeline.bundle, np.stack([cell.detection.crop for cell in cells])
    classes, labels = bundle.manifest.classes, [cell.prediction.label for cell in cells]
    images = torch.tensor(crops).permute(0, 3, 1, 2) / 255
    network = build_network(ARCHITECTURES[member], len(classes), 0.3)
    restore_member(network, member, classes, bundle, images)
    seen = []
    network.trunk.register_forward_hook(lambda _layer, _inputs, output: seen.append(output))
    logits = network.eval()(images)
    own = torch.tensor([[reported_class(name) == label for name in classes] for label in labels])
    score = logits.masked_fill(~own, -torch.inf).logsumexp(1).sum()
    [gradient] = torch.autograd.grad(score, seen)
    expected = (gradient.mean((2, 3), keepdim=True) * seen[0]).sum(1).relu().detach().numpy()

    classifier = Classifier.plain(bundle)
    maps = GradCam(classifier).member_maps(pipeline.embed.trace(crops), labels)
    assert "neutrophil" in labels and expected.max() > 0.1
    np.testing.assert_allclose(maps[classifier.members.index(member)], expected, atol=2e-3)


def test_entropy_and_overlap():
    left, right, flat = np.array([[[[3.0, 0], [0, 0]]], [[[0, 9], [0, 0]]], [[[1, 1], [1, 1]]]])
    for members, heat, entropy, overlap in (
        ([left, left], [[1, 0], [0, 0]], 0, 1),
        ([left, right], [[1, 1], [0, 0]], 0.5, 0),
        ([left, right, left + right / 3], [[1, 1], [0, 0]], 0.5, 0.333),
        ([flat, np.ones((1, 1, 1))], [[1, 1], [1, 1]], 1, 1),
        ([0 * flat], [[0, 0], [0, 0]], 1, 0),
    ):
        [attention] = summarise(members)
        assert tuple(vars(attention).values()) == (heat, entropy, overlap)


def test_the_evidence_is_on_the_cell(cells):
    heat = np.mean([cell.attention.heat_map for cell in cells], axis=0)
    assert heat[1:-1, 1:-1].mean() > 1.5 * heat.mean()


def test_classify_writes_the_frame_and_the_overlays(agent, fields, tmp_path):
    for name, field in zip("ab", fields, strict=True):
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "snap.jpg").write_bytes(field)
    done = agent("classify", tmp_path / "in", "--json", "--annotate", tmp_path / "out")
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert all(np.max(cell["heat_map"]) == 1 and cell["attention_entropy"] > 0 for cell in found)
    assert len(list(tmp_path.glob("out/snap-*-cell-*.jpg"))) == len(found) >= 5
    frames = list(tmp_path.glob("out/snap-*-annotated.jpg"))
    assert [Image.open(file).size for file in frames] == [(800, 600)] * 2
