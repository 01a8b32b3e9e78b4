"""What the product is measured against. Each peer is a function from files to seconds taken.

The published method and the plain script use random weights, which cost the same as trained ones.
"""

import io
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnxruntime
import openvino
import torch
import torchvision

from agent.inference.batching import BATCH_CELLS
from agent.system.parallel import core_count
from agent.vision.crop import cut_square
from agent.vision.finder import Finder
from agent.vision.scale import run_at_scale

ARCHITECTURES = ("mobilenet_v3_large", "efficientnet_b0", "shufflenet_v2_x1_0")
PASSES = 20


def timed(work):
    def peer(files):
        began = time.perf_counter()
        work(files)
        return time.perf_counter() - began

    return peer


def on_all_cores(work, items):
    with ThreadPoolExecutor(core_count()) as pool:
        return list(pool.map(work, items))


def load_224(files):
    images = [cv2.resize(cv2.imread(str(file)), (224, 224)) for file in files]
    return cv2.dnn.blobFromImages(images, 1 / 58, mean=(124, 116, 104), swapRB=True)


def networks():
    return [torchvision.models.get_model(name, num_classes=9).eval() for name in ARCHITECTURES]


def published_method():
    """Three networks, 20 whole passes each. A cell's passes go as one batch, which helps it."""
    members = networks()
    for member in members:
        for layer in member.modules():
            layer.train(isinstance(layer, torch.nn.Dropout))

    @torch.inference_mode()
    def work(files):
        torch.set_num_threads(core_count())
        for file in files:
            passes = torch.from_numpy(load_224([file])).repeat(PASSES, 1, 1, 1)
            torch.stack([member(passes).softmax(1) for member in members]).mean((0, 1))

    return timed(work)


def _graphs():
    for network in networks():
        buffer = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            example, axes = (torch.zeros(1, 3, 224, 224),), {"x": {0: "batch"}}
            torch.onnx.export(
                network, example, buffer, input_names=["x"], dynamic_axes=axes, dynamo=False
            )
        yield buffer.getvalue()


def plain_scripts():
    """The three architectures once each, in every sensible arrangement. The best one counts."""
    graphs, core = list(_graphs()), openvino.Core()

    def onnx_runtime(threads, size):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_free_dimension_override_by_name("batch", size)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        sessions = [onnxruntime.InferenceSession(graph, options) for graph in graphs]
        return lambda batch: [session.run(None, {"x": batch}) for session in sessions]

    def open_vino(hint):
        settings = {"PERFORMANCE_HINT": hint}
        models = [core.compile_model(core.read_model(graph), "CPU", settings) for graph in graphs]
        return lambda batch: [model(batch) for model in models]

    def script(infer, size, spread=lambda work, batches: list(map(work, batches))):
        def work(files):
            batches = [files[start : start + size] for start in range(0, len(files), size)]
            spread(lambda batch: infer(load_224(batch)), batches)

        return timed(work)

    return {
        "ONNX Runtime, batches of 4": script(onnx_runtime(core_count(), 4), 4),
        "ONNX Runtime, a thread a core": script(onnx_runtime(1, 1), 1, on_all_cores),
        "OpenVINO, batches of 4": script(open_vino("LATENCY"), 4),
    }


def own_trunks(pipeline):
    """The limit: nothing but the product's trunks, on all cores."""
    manifest = pipeline.bundle.manifest
    trunks = [member.trunk for member in manifest.members.values()]
    crops = np.full((BATCH_CELLS, manifest.input_px, manifest.input_px, 3), 128, np.uint8)

    def work(files):
        on_all_cores(lambda _: pipeline.backend.run(trunks, crops), files[::BATCH_CELLS])

    return timed(work)


class _Decoded:
    def __init__(self, file):
        self._pixels = cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)
        self.height, self.width = self._pixels.shape[:2]

    def pixels(self, zoom=1):
        return self._pixels


def plain_field_script(pipeline, um_per_px):
    """Full decode, the product's finder at a known scale, its trunks; one frame after another."""
    finder, manifest = Finder(pipeline.bundle, pipeline.backend), pipeline.bundle.manifest

    def work(files):
        for frame in map(_Decoded, files):
            scaled = run_at_scale(frame, finder, um_per_px)
            for x, y in scaled.output.cells()[:, :2] / scaled.zoom:
                side = manifest.crop_um / um_per_px
                pipeline.embed(cut_square(frame.pixels(), x, y, side, manifest.input_px)[None])

    return timed(work)


bare_decoding = timed(lambda files: [cv2.imread(str(file)) is None for file in files])
