"""Builds a graph as a `torch.fx.GraphModule`, whose code calls nothing but torch."""

from __future__ import annotations

import operator
import typing
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from jaxrl_gpu.export.graph import BATCH, Graph, Port, Value

_SAME_NAME = (
    "Add Sub Mul Div Neg Abs Sign Exp Log Sqrt Tanh Sin Cos Erf Pow Floor Sigmoid Where MatMul"
)
_RENAMED = {"Max": "maximum", "Min": "minimum", "Less": "lt", "Greater": "gt", "Equal": "eq"}
_RENAMED |= {"LessOrEqual": "le", "GreaterOrEqual": "ge"}
_RENAMED |= {op: f"logical_{op.lower()}" for op in ("And", "Or", "Not")}
_OPS: dict[str, Callable[..., Any]] = {
    **{op: getattr(torch, op.lower()) for op in _SAME_NAME.split()},
    **{op: getattr(torch, name) for op, name in _RENAMED.items()},
    "ReduceSum": lambda x, axes: x.sum(axes) if axes else x,
    "ReduceMax": lambda x, axes: x.amax(axes) if axes else x,
    "ReduceMin": lambda x, axes: x.amin(axes) if axes else x,
    "ArgMax": lambda x, axis: x.argmax(axis),
    "Cast": lambda x, to: x.to(getattr(torch, to)),
    "Reshape": lambda x, shape: x.reshape(shape),
    "Transpose": lambda x, perm: x.permute(perm),
    "Concat": lambda *parts, axis: torch.cat(list(parts), axis),
    "Slice": lambda x, axis, start, stop, step: x[
        (slice(None),) * axis + (slice(start, stop, step),)
    ],
    "Einsum": lambda a, b, equation: torch.einsum(equation, a, b),
    "Conv": lambda x, kernel, strides, dilations, group: getattr(torch, f"conv{len(strides)}d")(
        x, kernel, None, strides, [0] * len(strides), dilations, group
    ),
    "MaxPool": lambda x, kernel_shape, strides: torch.max_pool2d(x, kernel_shape, strides),
    "AveragePool": lambda x, kernel_shape, strides: functional.avg_pool2d(x, kernel_shape, strides),
}


def build(graph: Graph) -> torch.nn.Module:
    root, code = torch.nn.Module(), torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(code)
    values: dict[Any, Any] = {}

    def read(value: Value) -> Any:
        if isinstance(value, str):
            return values[value]
        tensor, name = torch.from_numpy(np.array(value)), f"weight{len(root.state_dict())}"
        if tensor.is_floating_point() and tensor.ndim:
            root.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        else:
            root.register_buffer(name, tensor)
        return torch.fx.Proxy(code.get_attr(name), tracer)

    arguments = {
        name: torch.fx.Proxy(code.placeholder(name, _annotation(example)), tracer)
        for name, example in _examples(graph).items()
    }
    for port in graph.inputs:
        given: Any = arguments
        for key in port.path:
            given = operator.getitem(given, key)
        values[port.value] = given.to(_dtype(port)).reshape([-1, *port.shape])
    # Any leading shape is one axis inside. The extra axis lets an empty one be restored too.
    leading, rows = given.unsqueeze(0), values[port.value]
    for _ in port.shape:
        leading = leading.select(-1, 0)

    for node in graph.nodes:
        if node.op == "Expand":
            sizes = [rows.size(0) if n == BATCH else n for n in node.attributes["shape"]]
            values[node.name] = read(node.inputs[0]).expand(sizes)
        elif node.op == "Pad":
            sides = [n for pair in node.attributes["padding"][::-1] for n in pair]
            values[node.name] = torch.constant_pad_nd(
                read(node.inputs[0]), sides, float(node.inputs[1])
            )
        else:
            values[node.name] = _OPS[node.op](*map(read, node.inputs), **node.attributes)
    results = [
        read(port.value).unflatten(0, leading.size()).squeeze(0).node for port in graph.outputs
    ]
    code.output(results[0] if len(results) == 1 else tuple(results[::-1]))
    return torch.fx.GraphModule(root, code, "Policy").eval()


def _dtype(port: Port) -> torch.dtype:
    return getattr(torch, np.dtype(port.dtype).name)


def _examples(graph: Graph) -> dict[str, Any]:
    """A batch for each argument. Named fields become dicts, and tuples lists."""
    tree: dict[Any, Any] = {}
    for port in graph.inputs:
        place = tree
        for key in port.path[:-1]:
            place = place.setdefault(key, {})
        place[port.path[-1]] = torch.zeros(3, *port.shape, dtype=_dtype(port))

    def listed(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if all(isinstance(key, int) for key in node):
            return [listed(node.get(k, torch.zeros(3))) for k in range(max(node) + 1)]
        return {key: listed(child) for key, child in node.items()}

    return listed(tree)


def _annotation(example: Any) -> Any:
    if isinstance(example, dict):
        return typing.Dict[str, _annotation(next(iter(example.values())))]  # type: ignore[misc] # noqa: UP006
    if isinstance(example, list):
        return typing.List[_annotation(example[0])]  # type: ignore[misc] # noqa: UP006
    return torch.Tensor


def save(module: torch.nn.Module, graph: Graph, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, and is still what robots load
        if path.suffix.lower() != ".pt2":
            torch.jit.script(module).save(str(path))
            return
        examples, batch = tuple(_examples(graph).values()), torch.export.Dim("batch")
        free = torch.utils._pytree.tree_map(lambda _: {0: batch}, examples)
        torch.export.save(torch.export.export(module, examples, dynamic_shapes=free), path)
