"""Torch networks to the files of a bundle."""

import copy
import io
import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from training.networks import CellNetwork

OPSET = 17


class FromBytes(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        # TensorRT takes uint8 only if the cast comes before the transpose.
        return self.network(image.float().permute(0, 3, 1, 2) / 255)


def export_graph(network: nn.Module, side: int, *, any_size: bool = False) -> bytes:
    """A graph with a dynamic batch or, with `any_size`, a dynamic height and width."""
    axes = (
        {"image": {1: "height", 2: "width"}, "features": {2: "rows", 3: "columns"}}
        if any_size
        else {"image": {0: "batch"}, "features": {0: "batch"}}
    )
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracing exporter is the one that writes opset 17
        torch.onnx.export(
            FromBytes(copy.deepcopy(network).cpu()).eval(),
            (torch.zeros(1, side, side, 3, dtype=torch.uint8),),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=["features"],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    store_as_half(model.graph)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def store_as_half(graph: onnx.GraphProto) -> None:
    casts = []
    learnt = {name for node in graph.node if node.op_type == "Conv" for name in node.input[1:]}
    for weight in graph.initializer:
        values, name = numpy_helper.to_array(weight), weight.name
        if name in learnt:
            weight.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
            casts.append(helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT))
    nodes = [*casts, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)


def head_arrays(member: str, network: CellNetwork) -> dict[str, np.ndarray]:
    return {
        f"{member}.{layer}.{name}": values.detach().cpu().half().numpy().T
        for layer, linear in (("hidden", network.hidden), ("output", network.output))
        if linear is not None
        for name, values in linear.named_parameters()
    }
