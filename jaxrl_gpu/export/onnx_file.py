"""Writes a graph as an ONNX model."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxrl_gpu.export.graph import BATCH, Operand, OpGraph, OpNode, Port

_OPSET, _IR_VERSION = 18, 8


def build(graph: OpGraph, metadata: Mapping[str, object]) -> onnx.ModelProto:
    nodes, constants = list[onnx.NodeProto](), list[onnx.TensorProto]()
    names: dict[Any, str] = {port.value: port.name for port in graph.inputs}

    def name_of(value: Operand) -> str:
        if isinstance(value, str):
            return names.get(value, f"/{value}")
        constants.append(numpy_helper.from_array(value, f"/c{len(constants)}"))
        return constants[-1].name

    def add(op: str, inputs: Sequence[Operand], name: str, **attributes: Any) -> str:
        operands = list(map(name_of, inputs))
        nodes.append(helper.make_node(op, operands, [name_of(name)], **attributes))
        return name

    def operands(node: OpNode) -> tuple[list[Operand], dict[str, Any]]:
        """ONNX takes most sizes as inputs, not attributes."""
        op, inputs, given = node.op, list(node.inputs), node.attributes
        if op == "Expand":
            rows = add("Shape", [graph.inputs[0].value], f"{node.name}.rows", end=1)
            sizes = [rows if n == BATCH else np.array([n], np.int64) for n in given["shape"]]
            return [*inputs, add("Concat", sizes, f"{node.name}.shape", axis=0)], {}
        if op == "Reshape":
            return [*inputs, np.array(given["shape"], np.int64)], {}
        if op == "Slice":
            cut = [np.array([given[k]], np.int64) for k in ("start", "stop", "axis", "step")]
            return inputs + cut, {}
        if op == "Pad":
            return [inputs[0], np.array(given["padding"], np.int64).T.ravel(), inputs[1]], {}
        if op.startswith("Reduce"):
            axes = np.array(given["axes"], np.int64)
            return [*inputs, axes], {"keepdims": 0, "noop_with_empty_axes": 1}
        if op == "Cast":
            return inputs, {"to": _type(given["to"])}
        return inputs, given | ({"keepdims": 0} if op == "ArgMax" else {})

    for node in graph.nodes:
        inputs, attributes = operands(node)
        add(node.op, inputs, node.name, **attributes)
    for port in graph.outputs:
        nodes.append(helper.make_node("Identity", [name_of(port.value)], [port.name]))
    ports = {"inputs": graph.inputs, "outputs": graph.outputs}
    infos = {side: list(map(_describe, ports[side])) for side in ports}
    model = helper.make_model(
        helper.make_graph(nodes, "policy", infos["inputs"], infos["outputs"], constants),
        producer_name="jaxrl-gpu",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    layout = {side: list(map(_layout, ports[side])) for side in ports}
    helper.set_model_props(model, {k: json.dumps(v) for k, v in {**layout, **metadata}.items()})
    onnx.checker.check_model(model, full_check=True)
    return model


def _type(dtype: str | np.dtype) -> int:
    if dtype == "bfloat16":
        return onnx.TensorProto.BFLOAT16
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _layout(port: Port) -> dict[str, object]:
    return {"name": port.name, "shape": port.shape, "dtype": str(port.dtype)}


def _describe(port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, _type(port.dtype), ["batch", *port.shape])
