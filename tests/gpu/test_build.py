"""Building, keeping and proving engines, against the strict doubles."""

import logging
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agent.config.inference import InferenceSettings
from agent.models.bundle import Bundle
from agent.models.gpu.backend import TensorRTBackend
from agent.models.gpu.engines import KeyedFile, engine_folder
from agent.models.gpu.libraries import GpuError, load_tensorrt
from agent.models.selection import open_backend
from build_engines.build import ensure_engine
from build_engines.compiler import Route

GPU_ONLY = InferenceSettings(backend="tensorrt")


def routes_taken(built):
    return [outcome.route for outcome in built[1]]


@pytest.mark.parametrize(
    ("version", "failing", "route"),
    [
        ("10.3.0", "", Route.FLAGGED),
        ("10.3.0", "flagged_build", Route.TYPED),
        ("10.3.0", "accurate_flagged_build", Route.TYPED),
        ("10.16.1.11", "", Route.TYPED),
        ("10.16.1.11", "typed_build", Route.FLAGGED),
        ("11.4.0.106", "", Route.TYPED),
    ],
)
def test_each_release_takes_a_route_to_fp16_that_works(
    use_doubles, fault, build_all, small_bundle, version, failing, route
):
    use_doubles(version)
    fault(failing)
    _, outcomes = build_all(small_bundle)
    assert all(outcome.route is route and 0 < outcome.error < 0.002 for outcome in outcomes)


@pytest.mark.parametrize("version", ["8.6.2", "10.0.1"])
def test_an_old_tensorrt_is_refused(use_doubles, version):
    use_doubles(version)
    with pytest.raises(GpuError, match=rf"{version} is too old.*JetPack 6\.1"):
        load_tensorrt()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        *((call, f"{call} failed") for call in ("Builder", "create_network", "parse")),
        ("create_builder_config", "configure a build"),
        ("create_optimization_profile", "create a profile"),
        ("add_optimization_profile", "accept the shapes"),
        ("create_timing_cache", "timing cache"),
        ("set_timing_cache", "timing cache"),
        ("build_serialized_network", "build_serialized_network failed"),
        ("accurate_typed_build", r"differs from FP32 by 10\.0%"),
        ("finite", "non-finite"),
    ],
)
def test_a_failed_build_says_why_and_leaves_no_engine(
    use_doubles, fault, build_all, small_bundle, tmp_path, call, reason
):
    use_doubles("11.4.0.106")
    fault(call)
    with pytest.raises(GpuError, match=reason):
        build_all(small_bundle)
    assert not list(tmp_path.rglob("*.engine"))


def test_current_engines_are_kept_and_proven_again(engines, build_all, small_bundle):
    _, outcomes = build_all(small_bundle)
    assert all(outcome.route is None and outcome.error > 0 for outcome in outcomes)


@pytest.mark.parametrize("change", ["driver", "gpu", "tensorrt", "max_batch", "workspace_mb"])
def test_a_stale_engine_is_never_loaded_and_is_replaced(
    engines, use_doubles, build_all, small_bundle, monkeypatch, change
):
    options = {"max_batch": {"max_batch": 2}, "workspace_mb": {"workspace_mb": 64}}.get(change, {})
    if change == "driver":
        monkeypatch.setenv("GPU_DOUBLE_DRIVER", "13000")
    elif change == "gpu":
        monkeypatch.setenv("GPU_DOUBLE_NAME", "Another")
    elif change == "tensorrt":
        use_doubles("10.3.0.1")
    assert routes_taken(build_all(small_bundle, **options))[:3] == [Route.FLAGGED] * 3
    assert len(list(engines.folder.glob("*.engine"))) == len(engines.networks)


def test_only_a_changed_network_is_built_again(engines, build_all, small_bundle, tmp_path):
    files = {f"{name}.onnx": small_bundle.graph(name) for name in engines.networks}
    files["left.onnx"] = files["right.onnx"]
    changed = Bundle.write(tmp_path / "changed", small_bundle.manifest, files)
    assert routes_taken(build_all(changed)) == [Route.FLAGGED, None, None, None]
    assert routes_taken(build_all(small_bundle)) == [None] * 4


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(content=st.binary(min_size=1), position=st.integers(0), cut=st.booleans())
def test_any_damage_to_a_kept_file_is_seen(tmp_path, content, position, cut):
    file = KeyedFile(tmp_path, "trunk", "key", ".engine")
    path, position = file.write(content), position % len(content)
    assert file.read() == content
    rest = b"" if cut else bytes([content[position] ^ 1]) + content[position + 1 :]
    path.write_bytes(content[:position] + rest)
    assert file.read() is None


def test_timings_are_reused_and_rejected_ones_replaced(engines):
    assert engines.timing_cache().read() == b"t" * len(engines.networks)
    engines.timing_cache().write(b"from another machine")
    engines.engine("left").discard()
    ensure_engine(engines, "left", check=True)
    assert engines.timing_cache().read() == b"t"


def test_a_build_reports_progress_and_can_be_interrupted(engines):
    def interrupt(share):
        raise KeyboardInterrupt

    engines.engine("left").discard()
    with pytest.raises(KeyboardInterrupt):
        ensure_engine(engines, "left", check=True, progress=interrupt)
    assert engines.engine("left").find() is None
    shares = []
    ensure_engine(engines, "left", check=True, progress=shares.append)
    assert shares == [0.5, 1]


def test_a_folder_that_cannot_be_written_is_named(engines, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(GpuError, match=r"cannot write engines to .*file/engines"):
        ensure_engine(replace(engines, folder=tmp_path / "file/engines"), "left", check=True)


def test_a_start_mends_damaged_and_inaccurate_engines(
    engines, fault, small_bundle, tmp_path, capfd
):
    engines.engine("left").find().write_bytes(b"damaged")
    engines.engine("right").discard()
    fault("accurate_flagged_build")
    ensure_engine(engines, "right", check=False)
    fault("")
    with pytest.raises(GpuError, match="left is missing, stale or damaged"):
        TensorRTBackend(engines)
    with closing(open_backend(small_bundle, GPU_ONLY, tmp_path)) as backend:
        assert (backend.name, backend.precision) == ("tensorrt", "fp16")
    output, progress = capfd.readouterr()
    assert output == ""
    assert all(line in progress for line in ("left: built", "right: built", "finder: current"))


def test_a_first_start_builds_with_its_own_settings(rules, small_bundle, tmp_path):
    with closing(open_backend(small_bundle, InferenceSettings(max_batch=2), tmp_path)) as backend:
        assert backend.name == "tensorrt" and backend.fallback_reason is None
    assert len(list(engine_folder(tmp_path).glob("*.engine"))) == 4


@pytest.mark.parametrize(("call", "reason"), [("init", "no usable GPU"), ("finite", "non-finite")])
def test_the_cpu_takes_over_only_if_allowed_and_says_why(
    engines, fault, small_bundle, tmp_path, caplog, call, reason
):
    fault(call)
    with pytest.raises(GpuError, match=reason):
        open_backend(small_bundle, GPU_ONLY, tmp_path)
    with caplog.at_level(logging.WARNING):
        backend = open_backend(small_bundle, InferenceSettings(), tmp_path)
    assert backend.name == "onnxruntime"
    assert reason in backend.fallback_reason and backend.fallback_reason in caplog.text


def test_a_machine_without_a_gpu_uses_its_cpu_quietly(small_bundle, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pycuda", None)
    monkeypatch.setattr("agent.models.gpu.libraries.DRIVER_RELEASE_FILES", ())
    assert open_backend(small_bundle, InferenceSettings(), tmp_path).fallback_reason is None
    assert not caplog.text


def test_plain_tensorrt_without_a_gpu_points_to_the_compiler_that_needs_none(engines):
    with pytest.raises(GpuError, match=r"create its Builder.*pip install tensorrt-rtx"):
        ensure_engine(replace(engines, gpu=None), "left", check=False)


def test_the_command_says_so_when_there_is_no_gpu(agent, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = agent("build", "--out", tmp_path / "engines", check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "no usable GPU" in done.stderr and "--compile-only" in done.stderr
    assert not (tmp_path / "engines").exists()
