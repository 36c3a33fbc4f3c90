"""Builds a graph as a `torch.fx.GraphModule`, whose code calls nothing but torch."""

import io
import operator
import typing
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.export.graph import BATCH, SAME_NAME, Operand, OpGraph, Port

_RENAMED = {"Max": "maximum", "Min": "minimum", "Less": "lt", "Greater": "gt", "Equal": "eq"}
_RENAMED |= {"LessOrEqual": "le", "GreaterOrEqual": "ge"}
_RENAMED |= {op: f"logical_{op.lower()}" for op in ("And", "Or", "Not")}
_OPS: dict[str, Callable[..., Any]] = {
    **{op: getattr(torch, op.lower()) for op in [*SAME_NAME, "Sigmoid", "Where", "MatMul"]},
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
        (*[slice(None)] * axis, slice(start, stop, step))
    ],
    "Einsum": lambda a, b, equation: torch.einsum(equation, a, b),
    "Conv": lambda x, kernel, strides, dilations, group: getattr(torch, f"conv{len(strides)}d")(
        x, kernel, None, strides, [0] * len(strides), dilations, group
    ),
    "MaxPool": lambda x, kernel_shape, strides: torch.max_pool2d(x, kernel_shape, strides),
    "AveragePool": lambda x, kernel_shape, strides: functional.avg_pool2d(x, kernel_shape, strides),
}


def build(graph: OpGraph) -> torch.nn.Module:
    root, code = torch.nn.Module(), torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(code)
    values: dict[Any, Any] = {}

    def read(value: Operand) -> Any:
        if isinstance(value, str):
            return values[value]
        tensor, name = torch.from_numpy(np.array(value)), f"weight{len(root.state_dict())}"
        if tensor.is_floating_point() and tensor.ndim:
            root.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        else:
            root.register_buffer(name, tensor)
        return torch.fx.Proxy(code.get_attr(name), tracer)

    examples = _examples(graph)
    arguments: dict[str, Any] = {
        name: torch.fx.Proxy(code.placeholder(name, _annotation(example)), tracer)
        for name, example in examples.items()
    }
    for port in graph.inputs:
        given, example = (tree[str(port.keys[0])] for tree in (arguments, examples))
        for key in port.keys[1:]:
            mixed = Any in typing.get_args(_annotation(example))
            given, example = operator.getitem(given, key), example[key]
            if mixed and (narrow := _NARROWING.get(_annotation(example))):
                given = torch.fx.Proxy(code.call_function(narrow, (given.node,)), tracer)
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
            x, fill = node.inputs
            values[node.name] = torch.constant_pad_nd(read(x), sides, float(fill))
        else:
            values[node.name] = _OPS[node.op](*map(read, node.inputs), **node.attributes)
    shape = leading.size()
    results = [read(port.value).unflatten(0, shape).squeeze(0).node for port in graph.outputs]
    action, carry = results[: graph.action.num_leaves], results[graph.action.num_leaves :]
    action = graph.action.unflatten(action)
    code.output((*carry, action) if carry else action)
    return torch.fx.GraphModule(root, code, "Policy").eval()


def _dtype(port: Port) -> torch.dtype:
    return getattr(torch, np.dtype(port.dtype).name)


def _examples(graph: OpGraph) -> dict[str, Any]:
    """A batch for each argument. Named fields become dicts, and tuples lists."""
    tree: dict[Any, Any] = {}
    for port in graph.inputs:
        place = tree
        for key in port.keys[:-1]:
            place = place.setdefault(key, {})
        place[port.keys[-1]] = torch.zeros(3, *port.shape, dtype=_dtype(port))

    def listed(node: object) -> Any:
        if not isinstance(node, dict):
            return node
        if all(isinstance(key, int) for key in node):
            return [listed(node.get(k, torch.zeros(3))) for k in range(max(node) + 1)]
        return {key: listed(child) for key, child in node.items()}

    return listed(tree)


def _annotation(example: torch.Tensor | dict | list) -> type:
    if isinstance(example, torch.Tensor):
        return torch.Tensor
    kinds = set(map(_annotation, example.values() if isinstance(example, dict) else example))
    kind: Any = kinds.pop() if len(kinds) == 1 else Any
    return typing.Dict[str, kind] if isinstance(example, dict) else typing.List[kind]  # noqa: UP006


# TorchScript's dicts and lists hold one type. An entry of a mixed one must be narrowed by a check.


def _as_tensor(entry: Any) -> torch.Tensor:
    assert isinstance(entry, torch.Tensor)
    return entry


def _as_dict(entry: Any) -> dict[str, torch.Tensor]:
    assert torch.jit.isinstance(entry, dict[str, torch.Tensor])
    return entry


_NARROWING = {torch.Tensor: _as_tensor, typing.Dict[str, torch.Tensor]: _as_dict}  # noqa: UP006


def serialize(module: torch.nn.Module, graph: OpGraph, as_program: bool) -> bytes:
    """For `torch.export.load` if `as_program`, else for `torch.jit.load`."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, and is still what robots load
        if as_program:
            examples, batch = tuple(_examples(graph).values()), torch.export.Dim("batch")
            free = torch.utils._pytree.tree_map(lambda _: {0: batch}, examples)
            torch.export.save(torch.export.export(module, examples, dynamic_shapes=free), file)
        else:
            try:
                torch.jit.save(torch.jit.script(module), file)
            except RuntimeError as error:
                raise UsageError(
                    "TorchScript has no type for this nesting of observations or actions. Export to a "
                    ".pt2 or an .onnx file."
                ) from error
    return file.getvalue()
