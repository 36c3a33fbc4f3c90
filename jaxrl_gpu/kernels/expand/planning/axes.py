"""The axes along which an equation treats each row independently, such as those that `vmap` added."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxrl_gpu.kernels.jaxprs.traversal import aval_of

Dims = tuple[int, ...]
Sources = Sequence[int | None]
"""For each operand, the axis that gives the result's rows, or None if all rows read all of it."""

_Rule = Callable[[dict, list[Dims], Dims, int], Sources | None]
"""Takes an equation's parameters, its operands' shapes, its result's shape, and a result axis."""

_MAX_SHARED = 500
"""A product with a larger matrix that all rows share is not rerolled: its rule makes its own loops."""

_ELEMENTARY = "sin cos tan exp exp2 expm1 log log2 log1p tanh logistic erf erfc erf_inv".split()
_PER_ELEMENT = {"max": 3, "min": 3, "argmax": 6, "argmin": 6, **dict.fromkeys(_ELEMENTARY, 25)}

ELEMENTWISE: set[str] = set()
"""The primitives that act on each element alone. Their rules fill it."""


class ParallelAxis(NamedTuple):
    axis: int
    sources: Sources


def parallel_axes(eqn: JaxprEqn) -> Iterator[ParallelAxis]:
    """Each such axis of the results that has several rows, with its sources."""
    name, result = eqn.primitive.name, aval_of(eqn.outvars[0]).shape
    rule = _elementwise if name in ELEMENTWISE else _RULES.get(name)
    if rule is None or max(result, default=0) < 2:
        return
    shapes = [aval_of(var).shape for var in eqn.invars]
    for axis, rows in enumerate(result):
        if rows > 1 and (sources := rule(eqn.params, shapes, result, axis)) is not None:
            yield ParallelAxis(axis, sources)


def arithmetic(eqn: JaxprEqn) -> int:
    """The operations of an equation that holds no jaxpr, if it is unrolled on unknown values."""
    name, result = eqn.primitive.name, aval_of(eqn.outvars[0])
    each = _PER_ELEMENT.get(name, 1)
    if name in ELEMENTWISE:
        return each * result.size
    if name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return 2 * result.size * math.prod(aval_of(eqn.invars[0]).shape[k] for k in summed)
    combines = name.startswith(("reduce_", "cum", "arg"))
    return each * aval_of(eqn.invars[0]).size if combines else 0


def _others(rank: int, *excluded: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in excluded)]


def _elementwise(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources:
    return [axis if shape and shape[axis] == result[axis] else None for shape in shapes]


def _unless(acts_on: Callable[[dict, int], bool]) -> _Rule:
    """A rule under which an axis is parallel unless the primitive resizes it or `acts_on` it."""

    def rule(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources | None:
        resized = any(shape and shape[axis] != result[axis] for shape in shapes)
        return None if resized or acts_on(p, axis) else _elementwise(p, shapes, result, axis)

    return rule


def _broadcast(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources:
    places = zip(p["broadcast_dimensions"], shapes[0], strict=True)
    return [next((k for k, pair in enumerate(places) if pair == (axis, result[axis])), None)]


def _reshape(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources | None:
    for source, rows in enumerate(shapes[0]):
        if rows == result[axis] and math.prod(shapes[0][:source]) == math.prod(result[:axis]):
            return [source]
    return None


def _stack(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources | None:
    return None if axis == p["axis"] else [axis - (axis > p["axis"])] * len(shapes)


def _reduction(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources:
    return [_others(len(shapes[0]), p["axes"])[axis]]


def _product(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources | None:
    summed, batch = p["dimension_numbers"]
    left, right = (_others(len(shapes[k]), summed[k], batch[k]) for k in (0, 1))
    sources: list[Sources] = [*zip(*batch, strict=True)]
    found = [*sources, *((k, None) for k in left), *((None, k) for k in right)][axis]
    shared = [math.prod(shape) for shape, k in zip(shapes, found, strict=True) if k is None]
    return found if sum(shared) <= _MAX_SHARED else None


def _gather(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources | None:
    n, operand = p["dimension_numbers"], shapes[0]
    if axis not in n.offset_dims:
        of_indices = _others(len(result), n.offset_dims).index(axis)
        paired = dict(zip(n.start_indices_batching_dims, n.operand_batching_dims, strict=True))
        return paired.get(of_indices), of_indices
    windows = _others(len(operand), n.collapsed_slice_dims, n.operand_batching_dims)
    source = windows[n.offset_dims.index(axis)]
    complete = operand[source] == result[axis] and source not in n.start_index_map
    return (source, None) if complete else None


def _scatter(p: dict, shapes: list[Dims], result: Dims, axis: int) -> Sources | None:
    n, updates = p["dimension_numbers"], shapes[2]
    if axis in n.operand_batching_dims:
        of_indices = n.scatter_indices_batching_dims[n.operand_batching_dims.index(axis)]
        return axis, of_indices, _others(len(updates), n.update_window_dims)[of_indices]
    if axis in (*n.inserted_window_dims, *n.scatter_dims_to_operand_dims):
        return None
    windows = _others(len(result), n.inserted_window_dims, n.operand_batching_dims)
    source = n.update_window_dims[windows.index(axis)]
    return (axis, None, source) if updates[source] == result[axis] else None


_unless_along_axis = _unless(lambda p, axis: axis == p["axis"])
_RULES: dict[str, _Rule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda p, *rest: None if p["dimensions"] else _reshape(p, *rest),
    "squeeze": _reshape,
    "transpose": lambda p, shapes, result, axis: [p["permutation"][axis]],
    "stack": _stack,
    "unstack": lambda p, shapes, result, axis: [axis + (axis >= p["axis"])],
    "rev": _unless(lambda p, axis: axis in p["dimensions"]),
    "pad": _unless(lambda p, axis: any(p["padding_config"][axis])),
    "dot_general": _product,
    "gather": _gather,
    **dict.fromkeys(("copy", "stop_gradient", "name"), _elementwise),
    "tile": _unless(lambda p, axis: p["reps"][axis] != 1),
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice"), _unless(lambda *_: False)),
    **dict.fromkeys(("concatenate", "sort"), _unless(lambda p, axis: axis == p["dimension"])),
    **dict.fromkeys(("split", "cumsum", "cumprod", "cummax", "cummin"), _unless_along_axis),
    **dict.fromkeys(("argmax", "argmin"), _reduction),
    **{f"reduce_{kind}": _reduction for kind in ("sum", "prod", "max", "min", "and", "or", "xor")},
    **{f"scatter{kind}": _scatter for kind in ("", "-add", "-sub", "-mul", "-min", "-max")},
}
