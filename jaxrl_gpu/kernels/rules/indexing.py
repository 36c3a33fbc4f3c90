"""Reading and writing windows of an array.

A constant start is free. A start that depends on data becomes a chain of selects over every place
where the window could be.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxrl_gpu.kernels.expand import Expander, Ids, rule, type_of
from jaxrl_gpu.kernels.graph import BOOL, I32
from jaxrl_gpu.kernels.scalar import Scalar, convert, maximum, minimum

Start = Scalar | int


def _start(x: Expander, a: Any) -> Start:
    start = x.scalar(a)
    if start.known:
        return int(start.value)
    return convert(start, I32) if start.type[1] in "12" else start  # wide enough for any size


def _clamp(start: Start, last: int) -> Start:
    if isinstance(start, int) or last == 0:
        return min(max(start, 0), last) if isinstance(start, int) else 0
    return minimum(maximum(start, 0), last)


def _all(x: Expander, conditions: Sequence[Scalar | bool]) -> int:
    return functools.reduce(operator.and_, conditions, x.scalar(x.graph.const(True, BOOL))).id


def read_window(x: Expander, a: Ids, starts: Sequence[Start], sizes: Sequence[int]) -> Ids:
    """The window of `a` at `starts`, which are clamped so that it fits."""
    for axis in sorted(range(a.ndim), key=lambda axis: not isinstance(starts[axis], int)):
        start, size, before = starts[axis], sizes[axis], (slice(None),) * axis
        last = a.shape[axis] - size
        first = min(max(start, 0), last) if isinstance(start, int) else 0
        window = a[(*before, slice(first, first + size))]
        for k in range(0) if isinstance(start, int) else range(1, last + 1):
            assert isinstance(start, Scalar)
            window = x.select((start >= k).id, a[(*before, slice(k, k + size))], window)
        a = window
    return a


def _write_window(
    x: Expander, a: Ids, starts: Sequence[Start], update: Ids, combine: Callable[[Ids, Ids], Ids]
) -> None:
    """Combines `update` into `a` in place. A window that does not fit is dropped."""
    choices: list[list[tuple[slice, Scalar | bool]]] = []
    for start, size, whole in zip(starts, update.shape, a.shape, strict=True):
        places = range(whole - size + 1)
        if isinstance(start, int):
            choices.append([(slice(start, start + size), True)] if start in places else [])
        else:
            choices.append([(slice(k, k + size), start.eq(k)) for k in places])
    for choice in itertools.product(*choices):
        window = tuple(place for place, _ in choice)
        here = _all(x, [on for _, on in choice if on is not True])
        a[window] = x.select(here, combine(a[window], update), a[window])


def _clamp_all(starts: Sequence[Start], a: Ids, sizes: Sequence[int]) -> list[Start]:
    return [_clamp(s, whole - size) for s, whole, size in zip(starts, a.shape, sizes, strict=True)]


def _windows(
    x: Expander, rank: int, indices: Ids, axes: Sequence[int], batching: Sequence[tuple[int, int]]
) -> Iterator[tuple[tuple[int, ...], list[Start]]]:
    """Each position in a gather's or scatter's indices, with the start that it asks for."""
    for position in np.ndindex(indices.shape[:-1]):
        starts: list[Start] = [0] * rank
        for axis, a in zip(axes, indices[position].tolist(), strict=True):
            starts[axis] = _start(x, a)
        for axis, index_axis in batching:
            starts[axis] = position[index_axis]
        yield position, starts


@rule("dynamic_slice")
def _dynamic_slice(x: Expander, eqn: Any, a: Ids, *starts: Ids) -> Ids:
    return read_window(x, a, [_start(x, s) for s in starts], eqn.params["slice_sizes"])


@rule("dynamic_update_slice")
def _dynamic_update_slice(x: Expander, eqn: Any, a: Ids, update: Ids, *starts: Ids) -> Ids:
    result = a.copy()
    clamped = _clamp_all([_start(x, s) for s in starts], a, update.shape)
    _write_window(x, result, clamped, update, lambda old, new: new)
    return result


@rule("gather")
def _gather(x: Expander, eqn: Any, a: Ids, indices: Ids) -> Ids:
    p, aval = eqn.params, eqn.outvars[0].aval
    numbers, sizes = p["dimension_numbers"], p["slice_sizes"]
    result = np.zeros(aval.shape, np.int32)
    if not result.size:
        return result
    offsets = numbers.offset_dims
    by_position = np.moveaxis(result, offsets, range(-len(offsets), 0))
    window_shape = by_position.shape[indices.ndim - 1 :]
    batching = list(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    for position, starts in _windows(x, a.ndim, indices, numbers.start_index_map, batching):
        window = read_window(x, a, starts, sizes)
        if p["mode"] == GatherScatterMode.FILL_OR_DROP:
            limits = zip(starts, np.subtract(a.shape, sizes).tolist(), strict=True)
            fits = _all(x, [ok for s, last in limits for ok in (s >= 0, s <= last)])
            if not x.graph.values.get(fits):
                fill = p["fill_value"] if str(aval.dtype) != "key<fry>" else 2**64 - 1
                window = x.select(fits, window, x.lift(fill, type_of(aval.dtype)))
        by_position[position] = window.reshape(window_shape)
    return result


@rule(*(f"scatter{kind}" for kind in ("", "-add", "-sub", "-mul", "-min", "-max")))
def _scatter(x: Expander, eqn: Any, a: Ids, indices: Ids, updates: Ids) -> Ids:
    numbers, result = eqn.params["dimension_numbers"], a.copy()
    if not a.size or not updates.size:
        return result
    kind = eqn.primitive.name.removeprefix("scatter").lstrip("-")
    if type_of(eqn.outvars[0].aval.dtype) == BOOL:
        kind = {"add": "max", "mul": "min"}.get(kind, kind)

    def combine(old: Ids, new: Ids) -> Ids:
        if kind:
            return x.apply({"min": minimum, "max": maximum}.get(kind) or _OPERATORS[kind], old, new)
        if eqn.params["update_jaxpr"] is None:
            return new
        function = eqn.params["update_jaxpr"]
        return x.each(lambda *ab: int(x.call(function, list(map(np.asarray, ab)))[0]), old, new)

    window_axes = numbers.update_window_dims
    by_position = np.moveaxis(updates, window_axes, range(-len(window_axes), 0))
    collapsed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    batching = list(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    axes = numbers.scatter_dims_to_operand_dims
    for position, starts in _windows(x, a.ndim, indices, axes, batching):
        update = np.expand_dims(by_position[position], collapsed)
        if eqn.params["mode"] == GatherScatterMode.CLIP:
            starts = _clamp_all(starts, a, update.shape)
        _write_window(x, result, starts, update, combine)
    return result


_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
