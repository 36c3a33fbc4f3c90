"""From a policy's jaxpr to a flat list of operations in ONNX's vocabulary."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.expand import open_jaxpr
from jaxrl_gpu.policy import Policy

BATCH = 1_000_003
"""The policy is traced with this prime number of rows, so its multiples mark the free axis."""

Value = str | np.ndarray
"""The name of an input or of a node's result, or a constant."""


class Node(NamedTuple):
    name: str
    op: str
    inputs: Sequence[Value]
    attributes: dict[str, Any]


class Port(NamedTuple):
    """An input or output. `shape` is one row's, and `path` finds an input among the arguments."""

    name: str
    value: Value
    shape: tuple[int, ...]
    dtype: np.dtype
    path: tuple[Any, ...] = ()


class Graph:
    def __init__(self) -> None:
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.nodes: list[Node] = []

    def add(self, op: str, *inputs: Value, **attributes: Any) -> str:
        self.nodes.append(Node(f"v{len(self.nodes)}", op, inputs, attributes))
        return self.nodes[-1].name

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if isinstance(value, np.ndarray):
            return value.reshape(shape)
        return self.add("Reshape", value, shape=[-1 if n and n % BATCH == 0 else n for n in shape])

    def run(self, closed: Any, args: Sequence[Value]) -> list[Value]:
        jaxpr, consts = open_jaxpr(closed)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, consts), *args], strict=True)
        )

        def read(var: Any) -> Value:
            dtype = var.aval.dtype
            return (
                _constant(np.asarray(var.val, dtype))
                if isinstance(var, core.Literal)
                else values[var]
            )

        for eqn in jaxpr.eqns:
            values.update(
                zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars))), strict=True)
            )
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, args: list[Value]) -> list[Value]:
        name, p, avals = eqn.primitive.name, eqn.params, [var.aval for var in eqn.outvars]
        if name in ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"):
            return self.run(p.get("jaxpr") or p["call_jaxpr"], args)
        if name in ("fused", "call_hi_primitive"):

            def plain(*operands: jax.Array) -> Any:
                if name == "fused":
                    return p["program"].mapped(p["size"], operands)
                return eqn.primitive.to_lojax(*operands, **p)

            return self.run(jax.make_jaxpr(plain)(*(var.aval for var in eqn.invars)), args)
        if not any(isinstance(a, str) for a in args) and all(
            a.size % BATCH or not a.size for a in avals
        ):
            operands = (
                jnp.asarray(a, var.aval.dtype) for a, var in zip(args, eqn.invars, strict=True)
            )
            results = eqn.primitive.bind(*operands, **p)
            return list(map(_constant, results if eqn.primitive.multiple_results else [results]))
        if name not in _RULES:
            raise UsageError(f"The policy uses '{name}', which cannot be exported.")
        results = _RULES[name](self, eqn, *args)
        if (
            avals[0].dtype == jnp.bfloat16
        ):  # runtimes hardly compute in it, so only its rounding stays
            results = self.add("Cast", self.add("Cast", results, to="bfloat16"), to="float32")
        return results if eqn.primitive.multiple_results else [results]


def _stored(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)


def _constant(value: Any) -> np.ndarray:
    value = np.asarray(value)
    return value.astype(_stored(jax.dtypes.canonicalize_dtype(value.dtype)))


def graph_of(policy: Policy) -> Graph:
    """Only the entries of the observation that the actor reads become inputs."""
    arguments = {"carry": policy.initial_carry(), "obs": policy.spec.obs}
    rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct((BATCH, *a.shape), a.dtype), arguments)
    closed = jax.make_jaxpr(lambda given: policy.step(**given))(rows)
    jaxpr, read = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    graph = Graph()
    for (path, leaf), used in zip(jax.tree.leaves_with_path(arguments), read, strict=True):
        keys = tuple(getattr(k, "key", getattr(k, "name", getattr(k, "idx", None))) for k in path)
        name = "/".join(
            map(
                str,
                keys[1:] if keys[0] == "obs" and isinstance(keys[-1], str) and keys[1:] else keys,
            )
        )
        name = f"obs/{name}" if keys[1:] and name in ("action", "carry", "next_carry") else name
        if used:
            graph.inputs.append(Port(name, f"x{len(graph.inputs)}", leaf.shape, leaf.dtype, keys))
    if not graph.inputs or len(closed.out_avals) > 2:
        raise UsageError(
            "Only a policy that reads its observation, with one array of memory at most, is exported."
        )
    results = graph.run(
        core.ClosedJaxpr(jaxpr, closed.consts), [port.value for port in graph.inputs]
    )
    for name, value, aval in zip(
        ("action", "next_carry"), results[::-1], closed.out_avals[::-1], strict=False
    ):
        graph.outputs.append(Port(name, value, aval.shape[1:], aval.dtype))
    return graph


def _number(eqn: Any, value: float) -> np.ndarray:
    return np.asarray(value, _stored(eqn.outvars[0].aval.dtype))


def _broadcast(g: Graph, eqn: Any, x: Value) -> Value:
    shape, sizes = eqn.outvars[0].aval.shape, eqn.invars[0].aval.shape
    kept = dict(zip(eqn.params["broadcast_dimensions"], sizes, strict=True))
    x = g.reshape(x, narrow := tuple(kept.get(axis, 1) for axis in range(len(shape))))
    if any(n % BATCH == 0 and n != BATCH for n in shape):
        raise UsageError(
            "The policy broadcasts along a multiple of the batch, which cannot be exported."
        )
    return x if narrow == shape else g.add("Expand", x, shape=shape)


def _dot(g: Graph, eqn: Any, a: Value, b: Value) -> Value:
    (summed, shared), (left, right) = (
        eqn.params["dimension_numbers"],
        (v.aval.ndim for v in eqn.invars),
    )
    if (*summed, *shared) == ((left - 1,), (0,), (), ()) and right == 2:
        return g.add("MatMul", a, b)
    letters = list(string.ascii_lowercase)
    ours, theirs = letters[:left], letters[left : left + right]
    for i, j in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
        theirs[j] = ours[i]
    result = [ours[i] for i in shared[0]] + [
        k for k in ours + theirs if (k in ours) != (k in theirs)
    ]
    return g.add("Einsum", a, b, equation="{},{}->{}".format(*map("".join, (ours, theirs, result))))


def _transposed(g: Graph, x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    return (
        x.transpose(order)
        if isinstance(x, np.ndarray)
        else g.add("Transpose", x, perm=list(map(int, order)))
    )


def _padded(g: Graph, x: Value, padding: Sequence[tuple[int, int]], value: Value) -> Value:
    return (
        g.add("Pad", x, value, padding=[tuple(map(int, p)) for p in padding])
        if np.any(padding)
        else x
    )


def _convolve(g: Graph, eqn: Any, x: Value, kernel: Value) -> Value:
    p = eqn.params
    if set(p["lhs_dilation"]) != {1} or p["batch_group_count"] != 1:
        raise UsageError("The policy uses a transposed convolution, which cannot be exported.")
    inputs, weights, outputs = p["dimension_numbers"]
    x = _padded(g, _transposed(g, x, inputs), [(0, 0), (0, 0), *p["padding"]], _number(eqn, 0))
    sizes = {"strides": list(p["window_strides"]), "dilations": list(p["rhs_dilation"])}
    result = g.add(
        "Conv", x, _transposed(g, kernel, weights), **sizes, group=p["feature_group_count"]
    )
    return _transposed(g, result, np.argsort(outputs).tolist())


def _pool(g: Graph, eqn: Any, x: Value) -> Value:
    p, largest = eqn.params, eqn.primitive.name.endswith("max")
    window, strides = p["window_dimensions"], p["window_strides"]
    if len(window) != 4 or {
        *window[::3],
        *strides[::3],
        *p["base_dilation"],
        *p["window_dilation"],
    } != {1}:
        raise UsageError("Only pooling over the height and width of images can be exported.")
    x = _transposed(
        g, _padded(g, x, p["padding"], _number(eqn, -np.inf if largest else 0)), (0, 3, 1, 2)
    )
    x = g.add(
        "MaxPool" if largest else "AveragePool",
        x,
        kernel_shape=list(window[1:3]),
        strides=list(strides[1:3]),
    )
    x = _transposed(g, x, (0, 2, 3, 1))
    return x if largest else g.add("Mul", x, _number(eqn, window[1] * window[2]))


def _slice(
    g: Graph, x: Value, shape: Sequence[int], cuts: dict[int, tuple[int, int, int]]
) -> Value:
    for axis, (start, stop, step) in cuts.items():
        if (start, stop, step) != (0, shape[axis], 1):
            x = g.add("Slice", x, axis=axis, start=int(start), stop=int(stop), step=int(step))
    return x


def _sliced(g: Graph, eqn: Any, x: Value) -> Value:
    p, shape = eqn.params, eqn.invars[0].aval.shape
    cuts = zip(
        p["start_indices"], p["limit_indices"], p["strides"] or [1] * len(shape), strict=True
    )
    return _slice(g, x, shape, dict(enumerate(cuts)))


def _split(g: Graph, eqn: Any, x: Value) -> list[Value]:
    ends, axis = np.cumsum([0, *eqn.params["sizes"]]), int(eqn.params["axis"])
    shape = eqn.invars[0].aval.shape
    return [_slice(g, x, shape, {axis: (a, b, 1)}) for a, b in zip(ends, ends[1:], strict=False)]


def _select(g: Graph, eqn: Any, which: Value, *cases: Value) -> Value:
    if eqn.invars[0].aval.dtype != bool:
        raise UsageError("The policy selects among more than two values, which cannot be exported.")
    return g.add("Where", which, cases[1], cases[0])


def _simple(op: str) -> Callable[..., Value]:
    return lambda g, eqn, *args: g.add(op, *args)


def _reduction(op: str) -> Callable[..., Value]:
    return lambda g, eqn, x: g.add(op, x, axes=list(map(int, eqn.params["axes"])))


def _cast(g: Graph, eqn: Any, x: Value) -> Value:
    return g.add("Cast", x, to=_stored(eqn.outvars[0].aval.dtype).name)


_SAME_NAME = (
    "Add Sub Mul Div Neg Abs Sign Max Min Exp Log Sqrt Tanh Sin Cos Erf Pow Floor And Or Not"
)
_RENAMED = {"logistic": "Sigmoid", "lt": "Less", "gt": "Greater", "eq": "Equal"}
_RENAMED |= {"le": "LessOrEqual", "ge": "GreaterOrEqual", "add_any": "Add"}
_RULES: dict[str, Callable[..., Any]] = {
    **{op.lower(): _simple(op) for op in _SAME_NAME.split()},
    **{name: _simple(op) for name, op in _RENAMED.items()},
    **{f"reduce_{op.lower()}": _reduction(f"Reduce{op}") for op in ("Sum", "Max", "Min")},
    **dict.fromkeys(("stop_gradient", "copy"), lambda g, eqn, x: x),
    **dict.fromkeys(
        ("reshape", "squeeze"), lambda g, eqn, x: g.reshape(x, eqn.outvars[0].aval.shape)
    ),
    **dict.fromkeys(("reduce_window_max", "reduce_window_sum"), _pool),
    "ne": lambda g, eqn, a, b: g.add("Not", g.add("Equal", a, b)),
    "square": lambda g, eqn, x: g.add("Mul", x, x),
    "integer_pow": lambda g, eqn, x: g.add("Pow", x, _number(eqn, eqn.params["y"])),
    "rsqrt": lambda g, eqn, x: g.add("Div", _number(eqn, 1), g.add("Sqrt", x)),
    "erfc": lambda g, eqn, x: g.add("Sub", _number(eqn, 1), g.add("Erf", x)),
    "expm1": lambda g, eqn, x: g.add("Sub", g.add("Exp", x), _number(eqn, 1)),
    "log1p": lambda g, eqn, x: g.add("Log", g.add("Add", x, _number(eqn, 1))),
    "clamp": lambda g, eqn, low, x, high: g.add("Min", g.add("Max", x, low), high),
    "argmax": lambda g, eqn, x: _cast(g, eqn, g.add("ArgMax", x, axis=int(eqn.params["axes"][0]))),
    "concatenate": lambda g, eqn, *parts: g.add("Concat", *parts, axis=eqn.params["dimension"]),
    "transpose": lambda g, eqn, x: _transposed(g, x, eqn.params["permutation"]),
    "convert_element_type": _cast,
    "select_n": _select,
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "slice": _sliced,
    "split": _split,
}
