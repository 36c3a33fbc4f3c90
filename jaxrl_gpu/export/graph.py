"""From a policy's jaxpr to a flat list of operations in ONNX's vocabulary."""

import functools
import string
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from jax.typing import ArrayLike, DTypeLike

from jaxrl_gpu.core.policy import Policy, own_obs
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.jaxprs.traversal import CALLS, aval_of, bind, callee, interpret, result_of
from jaxrl_gpu.kernels.traced import vmapped

BATCH = 1_000_003
"""The policy is traced with this prime number of rows, so its multiples mark the free axis."""

Operand = str | np.ndarray
"""The name of an input or of a node's result, or a constant."""


class OpNode(NamedTuple):
    name: str
    op: str
    inputs: Sequence[Operand]
    attributes: dict[str, Any]


class Port(NamedTuple):
    """An input or output. `shape` is one row's, and `keys` find an input among the arguments."""

    name: str
    value: Operand
    shape: tuple[int, ...]
    dtype: np.dtype
    keys: tuple[str | int, ...] = ()


class OpGraph:
    """The first `outputs` are the arrays of the action, whose structure is `action`."""

    action: Any

    def __init__(self) -> None:
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.nodes: list[OpNode] = []

    def add(self, op: str, *inputs: Operand, **attributes: object) -> str:
        self.nodes.append(OpNode(f"v{len(self.nodes)}", op, inputs, attributes))
        return self.nodes[-1].name

    def reshape(self, value: Operand, shape: Sequence[int]) -> Operand:
        if isinstance(value, np.ndarray):
            return value.reshape(shape)
        return self.add("Reshape", value, shape=[-1 if n and n % BATCH == 0 else n for n in shape])

    def run(self, closed: core.ClosedJaxpr, args: Sequence[Operand]) -> list[Operand]:
        return interpret(closed, args, lambda a, aval: _constant(a, aval.dtype), self._equation)

    def _equation(self, eqn: core.JaxprEqn, args: list[Operand]) -> list[Operand]:
        name, p, avals = eqn.primitive.name, eqn.params, [aval_of(var) for var in eqn.outvars]
        if name in CALLS:
            return self.run(callee(eqn), args)
        if name in ("fused", "call_hi_primitive"):

            def plain(*operands: jax.Array) -> object:
                if name == "fused":
                    return vmapped(p["program"].jaxpr, p["size"], operands)
                return eqn.primitive.to_lojax(*operands, **p)

            return self.run(jax.make_jaxpr(plain)(*(aval_of(var) for var in eqn.invars)), args)
        batched = any(aval.size and aval.size % BATCH == 0 for aval in avals)
        if not batched and not any(isinstance(a, str) for a in args):  # a constant
            operands = list(map(jnp.asarray, args, [aval_of(var).dtype for var in eqn.invars]))
            return [_constant(result, result.dtype) for result in bind(eqn, operands)]
        if name not in _RULES:
            raise UsageError(f"The policy uses '{name}', which cannot be exported.")
        results = _RULES[name](self, eqn, *args)
        if avals[0].dtype == jnp.bfloat16:  # runtimes lack it, so only its rounding stays
            results = self.add("Cast", self.add("Cast", results, to="bfloat16"), to="float32")
        return results if eqn.primitive.multiple_results else [results]


def _stored(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)


def _constant(value: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(value, dtype).astype(_stored(dtype))


def graph_of(policy: Policy, one_hot: bool) -> OpGraph:
    """Traces the policy. Only the observation entries that the actor reads become inputs."""
    obs = policy.spec.obs if one_hot else own_obs(policy.spec)
    arguments = {"carry": policy.initial_carry(), "obs": obs}
    rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct((BATCH, *a.shape), a.dtype), arguments)
    trace = jax.make_jaxpr(lambda given: policy.step(**given), return_shape=True)
    closed, (carry, action) = trace(rows)
    jaxpr, read = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    graph = OpGraph()
    for (place, leaf), used in zip(jax.tree.leaves_with_path(arguments), read, strict=True):
        keys = tuple(map(_plain_key, place))
        if used:
            value = f"x{len(graph.inputs)}"
            graph.inputs.append(Port(_input_name(keys), value, leaf.shape, leaf.dtype, keys))
    if not graph.inputs or len(jax.tree.leaves(carry)) > 1:
        raise UsageError(
            "Only a policy that reads its observation, with a carry of one array at most, is exported."
        )
    pruned = core.ClosedJaxpr(jaxpr, closed.consts)
    results = graph.run(pruned, [port.value for port in graph.inputs])
    carries = jax.tree.leaves(carry)
    actions = zip(jax.tree.leaves_with_path(action), results[len(carries) :], strict=True)
    for (place, leaf), result in actions:
        name = "/".join(["action", *(str(_plain_key(key)) for key in place)])
        graph.outputs.append(Port(name, result, leaf.shape[1:], leaf.dtype))
    graph.outputs += [Port("next_carry", results[0], c.shape[1:], c.dtype) for c in carries]
    graph.action = jax.tree.structure(action)
    return graph


def _plain_key(key: Any) -> str | int:
    if isinstance(key, jax.tree_util.SequenceKey):
        return key.idx
    return key.name if isinstance(key, jax.tree_util.GetAttrKey) else key.key


def _input_name(keys: tuple[str | int, ...]) -> str:
    """The input's name: that of the observation's entry, unless another port has it."""
    argument, *entry = keys
    own = "/".join(map(str, entry))
    named = argument == "obs" and entry and isinstance(entry[-1], str)
    taken = own in ("action", "carry", "next_carry") or own.startswith("action/")
    return own if named and not taken else "/".join(map(str, keys))


def _number(eqn: core.JaxprEqn, value: float) -> np.ndarray:
    return np.asarray(value, _stored(result_of(eqn).dtype))


def _broadcast(g: OpGraph, eqn: core.JaxprEqn, x: Operand) -> Operand:
    shape, sizes = result_of(eqn).shape, aval_of(eqn.invars[0]).shape
    kept = dict(zip(eqn.params["broadcast_dimensions"], sizes, strict=True))
    x = g.reshape(x, narrow := tuple(kept.get(axis, 1) for axis in range(len(shape))))
    if any(n % BATCH == 0 and n != BATCH for n in shape):
        raise UsageError("A broadcast along a multiple of the batch cannot be exported.")
    return x if narrow == shape else g.add("Expand", x, shape=shape)


def _dot(g: OpGraph, eqn: core.JaxprEqn, a: Operand, b: Operand) -> Operand:
    contracted, batch = eqn.params["dimension_numbers"]
    left, right = (aval_of(var).ndim for var in eqn.invars)
    if (*contracted, *batch) == ((left - 1,), (0,), (), ()) and right == 2:
        return g.add("MatMul", a, b)
    letters = list(string.ascii_lowercase)
    lhs, rhs = letters[:left], letters[left : left + right]
    for i, j in (*zip(*contracted, strict=True), *zip(*batch, strict=True)):
        rhs[j] = lhs[i]
    free = [k for k in lhs + rhs if (k in lhs) != (k in rhs)]
    result = [lhs[i] for i in batch[0]] + free
    return g.add("Einsum", a, b, equation="{},{}->{}".format(*map("".join, (lhs, rhs, result))))


def _transposed(g: OpGraph, x: Operand, order: Sequence[int]) -> Operand:
    if list(order) == sorted(order):
        return x
    if isinstance(x, np.ndarray):
        return x.transpose(order)
    return g.add("Transpose", x, perm=list(map(int, order)))


def _padded(g: OpGraph, x: Operand, padding: Sequence[tuple[int, int]], value: Operand) -> Operand:
    sides = [(int(before), int(after)) for before, after in padding]
    return g.add("Pad", x, value, padding=sides) if np.any(sides) else x


def _convolve(g: OpGraph, eqn: core.JaxprEqn, x: Operand, kernel: Operand) -> Operand:
    p = eqn.params
    if set(p["lhs_dilation"]) != {1} or p["batch_group_count"] != 1:
        raise UsageError("The policy uses a transposed convolution, which cannot be exported.")
    inputs, weights, outputs = p["dimension_numbers"]
    x = _padded(g, _transposed(g, x, inputs), [(0, 0), (0, 0), *p["padding"]], _number(eqn, 0))
    sizes = {"strides": list(p["window_strides"]), "dilations": list(p["rhs_dilation"])}
    kernel = _transposed(g, kernel, weights)
    result = g.add("Conv", x, kernel, **sizes, group=p["feature_group_count"])
    return _transposed(g, result, np.argsort(outputs).tolist())


def _pool(g: OpGraph, eqn: core.JaxprEqn, x: Operand) -> Operand:
    p, largest = eqn.params, eqn.primitive.name.endswith("max")
    window, strides = p["window_dimensions"], p["window_strides"]
    other_factors = {*window[::3], *strides[::3], *p["base_dilation"], *p["window_dilation"]}
    if len(window) != 4 or other_factors != {1}:
        raise UsageError("Only pooling over the height and width of images can be exported.")
    x = _padded(g, x, p["padding"], _number(eqn, -np.inf if largest else 0))
    x = _transposed(g, x, (0, 3, 1, 2))
    sizes = {"kernel_shape": list(window[1:3]), "strides": list(strides[1:3])}
    x = g.add("MaxPool" if largest else "AveragePool", x, **sizes)
    x = _transposed(g, x, (0, 2, 3, 1))
    return x if largest else g.add("Mul", x, _number(eqn, window[1] * window[2]))


def _slice_axis(g: OpGraph, eqn: core.JaxprEqn, x: Operand, axis: int, cut: range) -> Operand:
    if (cut.start, cut.stop, cut.step) == (0, aval_of(eqn.invars[0]).shape[axis], 1):
        return x
    return g.add("Slice", x, axis=axis, start=cut.start, stop=cut.stop, step=cut.step)


def _slice(g: OpGraph, eqn: core.JaxprEqn, x: Operand) -> Operand:
    starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
    for axis, step in enumerate(eqn.params["strides"] or [1] * len(starts)):
        x = _slice_axis(g, eqn, x, axis, range(starts[axis], stops[axis], step))
    return x


def _split(g: OpGraph, eqn: core.JaxprEqn, x: Operand) -> list[Operand]:
    ends, axis = np.cumsum([0, *eqn.params["sizes"]]), int(eqn.params["axis"])
    return [_slice_axis(g, eqn, x, axis, range(start, stop)) for start, stop in pairwise(ends)]


def _select(g: OpGraph, eqn: core.JaxprEqn, which: Operand, *cases: Operand) -> Operand:
    if aval_of(eqn.invars[0]).dtype != bool:
        raise UsageError("The policy selects among more than two values, which cannot be exported.")
    return g.add("Where", which, cases[1], cases[0])


def _direct(op: str, g: OpGraph, eqn: core.JaxprEqn, *args: Operand) -> Operand:
    axes = {"axes": list(map(int, eqn.params["axes"]))} if op.startswith("Reduce") else {}
    return g.add(op, *args, **axes)


def _cast(g: OpGraph, eqn: core.JaxprEqn, x: Operand) -> Operand:
    return g.add("Cast", x, to=_stored(result_of(eqn).dtype).name)


SAME_NAME = "Add Sub Mul Div Neg Abs Sign Exp Log Sqrt Tanh Sin Cos Erf Pow Floor".split()
"""JAX and torch call these the same, in lower case."""
_NAMES = {op.lower(): op for op in [*SAME_NAME, "Max", "Min", "And", "Or", "Not"]}
_NAMES |= {f"reduce_{op.lower()}": f"Reduce{op}" for op in ("Sum", "Max", "Min")}
_NAMES |= {"logistic": "Sigmoid", "lt": "Less", "gt": "Greater", "eq": "Equal"}
_NAMES |= {"le": "LessOrEqual", "ge": "GreaterOrEqual", "add_any": "Add"}
_RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_direct, op) for name, op in _NAMES.items()},
    **dict.fromkeys(("stop_gradient", "copy"), lambda g, eqn, x: x),
    **dict.fromkeys(("reshape", "squeeze"), lambda g, eqn, x: g.reshape(x, result_of(eqn).shape)),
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
    "slice": _slice,
    "split": _split,
}
