"""The real TensorRT-RTX compiler, which needs no GPU."""

from importlib.util import find_spec

import onnx
import pytest

from agent.models.bundle import Bundle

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
