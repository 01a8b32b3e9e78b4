"""A bundle's graph in plain FP32, and in FP16."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Sums over a whole feature map can pass 65,504 on the way to a modest mean.
ACCUMULATING = {"GlobalAveragePool", "ReduceMean", "ReduceSum", "Softmax"}
WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These read a float input, or all but their first, as geometry and not as activations.
GEOMETRY_FROM = {"Resize": 1, "Cast": 0}


def fold_weights(graph: bytes) -> onnx.ModelProto:
    """Make every constant a plain weight, and each FP16 weight with its Cast an FP32 one."""
    model = onnx.load_from_string(graph)
    weights = {weight.name: weight for weight in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Cast" and node.input[0] in weights:
            dtype = helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))
            values = numpy_helper.to_array(weights[node.input[0]]).astype(dtype)
        elif node.op_type == "Identity" and node.input[0] in weights:
            values = numpy_helper.to_array(weights[node.input[0]])
        elif node.op_type == "Constant" and node.attribute[0].name == "value":
            values = numpy_helper.to_array(node.attribute[0].t)
        else:
            nodes.append(node)
            continue
        weights[node.output[0]] = numpy_helper.from_array(values, node.output[0])
    return _with_body(model, nodes, weights)


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """FP16 from the first weighted layer on. Normalisation, sums and the output stay FP32."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    weights = {weight.name: weight for weight in graph.initializer}
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {value.name: value.type.tensor_type.elem_type for value in graph.output}
    types |= {name: weight.data_type for name, weight in weights.items()}
    floats = {name for name, kind in types.items() if kind == TensorProto.FLOAT}
    # Each float tensor exists as itself, as its FP16 twin, or as both.
    present = set(floats)
    activations: set[str] = set()
    nodes: list[onnx.NodeProto] = []

    def twin(name: str) -> str:
        return f"{name}::half"

    def provide(name: str, *, half: bool) -> str:
        wanted, other = (twin(name), name) if half else (name, twin(name))
        if wanted not in present:
            present.add(wanted)
            if name in weights:
                values = numpy_helper.to_array(weights[name]).astype(np.float16)
                weights[wanted] = numpy_helper.from_array(values, wanted)
            else:
                kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [other], [wanted], to=kind))
        return wanted

    for node in graph.node:
        active = node.op_type in WEIGHTED or not activations.isdisjoint(node.input)
        if active:
            activations.update(floats.intersection(node.output))
        halved = GEOMETRY_FROM.get(node.op_type, len(node.input))
        if not active or node.op_type in ACCUMULATING:
            halved = 0
        for index, name in enumerate(node.input):
            if name in floats:
                node.input[index] = provide(name, half=index < halved)
        for index, name in enumerate(node.output):
            if halved and name in floats:
                present.remove(name)
                present.add(twin(name))
                node.output[index] = twin(name)
        nodes.append(node)
    for output in graph.output:
        provide(output.name, half=False)
    return _with_body(model, nodes, weights)


def _with_body(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], weights: dict[str, TensorProto]
) -> onnx.ModelProto:
    used = {name for node in nodes for name in node.input}
    kept = [weight for name, weight in weights.items() if name in used]
    graph = helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, kept)
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
