"""The real TensorRT-RTX compiler, which needs no GPU."""

from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest
import yaml

from agent.models.bundle import Bundle, Member, Network

RECIPES = Path(__file__).parents[2] / "training/recipes"
# Those of the tandem, DLBCNet and the bagged heads.
PUBLISHED_TRUNKS = {("resnet101", 128), ("resnet50", 128), ("efficientnet_b3", 128)}

pytestmark = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_every_shipped_network_compiles_once_with_fp16_weights(agent, tmp_path):
    bundle = Bundle.open()
    first = agent("build", "--compile-only", "--out", tmp_path).stdout
    assert first.count(": built") == len(bundle.manifest.networks)
    for member in bundle.manifest.members.values():
        (engine,) = tmp_path.glob(f"{member.trunk}-*.engine")
        half_weights = len(bundle.graph(member.trunk))
        # FP32 weights alone would take twice their size in the bundle; kernels take up to 4 MB.
        assert half_weights / 2 < engine.stat().st_size < 1.2 * half_weights + 4e6
    second = agent("build", "--compile-only", "--out", tmp_path).stdout
    assert second.count(": current") == len(bundle.manifest.networks)


def test_the_parsers_reason_reaches_the_user(agent, small_bundle, tmp_path):
    model = onnx.load_from_string(small_bundle.graph("left"))
    model.graph.node[-1].op_type = "Det"
    del model.graph.node[-1].input[1:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    Bundle.write(tmp_path, small_bundle.manifest, {"left.onnx": model.SerializeToString()})
    done = agent("build", "--compile-only", "--bundle", tmp_path, "--out", tmp_path, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "could not parse left" in done.stderr


def recipe_trunks():
    """Every architecture that a shipped recipe exports, with its input size. Teachers stay home."""
    found = set()

    def collect(part, side):
        if isinstance(part, dict):
            side = part.get("input_px", side)
            if "architecture" in part:
                found.add((part["architecture"], side))
            for key in part.keys() - {"teacher"}:
                collect(part[key], side)

    for recipe in RECIPES.glob("*.yaml"):
        collect(yaml.safe_load(recipe.read_bytes()), 128)
    return sorted(found | PUBLISHED_TRUNKS)


@pytest.mark.parametrize(("architecture", "side"), recipe_trunks())
def test_every_recipes_trunk_compiles(architecture, side, agent, small_bundle, tmp_path):
    pytest.importorskip("timm", reason="needs the `train` extra")
    from training.export import export_graph
    from training.networks import build_network

    graph = export_graph(build_network(architecture, 2, 0).trunk, side)
    networks = {"trunk": Network(min_px=side, max_px=side, max_batch=32)}
    networks["finder"] = small_bundle.manifest.networks["finder"]
    changes = {"networks": networks, "members": {"only": Member(trunk="trunk", dropout=0)}}
    files = {"trunk.onnx": graph, "finder.onnx": small_bundle.graph("finder")}
    Bundle.write(tmp_path, small_bundle.manifest.model_copy(update=changes), files)
    agent("build", "--compile-only", "--bundle", tmp_path, "--out", tmp_path)
    (engine,) = tmp_path.glob("trunk-*.engine")
    assert engine.stat().st_size > len(graph) / 2
