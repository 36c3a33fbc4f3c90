"""Reading and writing windows of an array.

A constant start is free. A read at a start that depends on data is a load from an array, or a chain
of selects where that is shorter. A write there is a select for every place where it could land.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxrl_gpu.kernels.expand.expander import Expander, Ids, Table, rule, type_of
from jaxrl_gpu.kernels.graph.nodes import BOOL, I32
from jaxrl_gpu.kernels.graph.scalar import Scalar, convert, maximum, minimum
from jaxrl_gpu.kernels.jaxprs.traversal import result_of

Offset = Scalar | int

MAX_SELECTS = 8  # a gather takes about as long as this many selects

_COMBINE = dict(add=operator.add, sub=operator.sub, mul=operator.mul, min=minimum, max=maximum)


def _start(x: Expander, a: Ids) -> Offset:
    start = x.scalar(a)
    if start.known:
        return int(start.value)
    return convert(start, I32) if start.type[1] in "12" else start  # wide enough for any size


def _clamp(start: Offset, last: int) -> Offset:
    if isinstance(start, int):
        return min(max(start, 0), last)
    return minimum(maximum(start, 0), last) if last else 0


def _all(x: Expander, conditions: Sequence[Scalar | bool]) -> int:
    return functools.reduce(operator.and_, conditions, x.scalar(x.graph.const(True, BOOL))).id


def _read_window(
    x: Expander, a: Ids, starts: Sequence[Offset], sizes: Sequence[int], reads: int = 1
) -> Ids:
    """The window of `a` at `starts`, clamped to fit. It shares the cost of an array with so many `reads`."""
    dynamic: dict[int, Scalar] = {}
    fixed = [slice(None)] * a.ndim
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if isinstance(start, int):
            first = min(max(start, 0), a.shape[axis] - size)
            fixed[axis] = slice(first, first + size)
        elif size < a.shape[axis]:
            dynamic[axis] = start
    a = a[tuple(fixed)] if fixed else a
    if not dynamic or not math.prod(sizes):
        return x.nodes(a[tuple(map(slice, sizes))] if dynamic else a)
    # A column is all that one place on the other axes could give.
    columns = np.moveaxis(a, list(dynamic), range(-len(dynamic), 0))
    shape, window = columns.shape[-len(dynamic) :], [sizes[k] for k in dynamic]
    lookup = _Lookup(x, starts=list(dynamic.values()), shape=shape, sizes=window)
    windows = [lookup.read(column, reads) for column in columns.reshape(-1, *lookup.shape)]
    result = np.reshape(windows, (*columns.shape[: -len(dynamic)], *lookup.sizes))
    return np.moveaxis(result, range(-len(dynamic), 0), list(dynamic))


class _Lookup:
    """Reads a window of `sizes` from columns of `shape`, at starts that all depend on data."""

    def __init__(
        self, x: Expander, starts: list[Scalar], shape: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self.x, self.starts, self.shape, self.sizes = x, starts, shape, sizes

    def read(self, column: Ids, reads: int) -> Ids:
        graph = self.x.graph
        if not isinstance(column, Table):
            elements = column.ravel().tolist()
            selects = sum(a != b for a, b in itertools.pairwise(elements))
            if selects > MAX_SELECTS and not (self.x.known(column) or graph.loaded_from(elements)):
                selects -= len(elements) / (reads * math.prod(self.sizes))  # the stores
            if selects <= MAX_SELECTS:
                return self._select(column)
        return self.x.each(functools.partial(graph.gather, self.x.array(column)), self._indices)

    def _select(self, column: Ids, axis: int = 0) -> Ids:
        if axis == column.ndim:
            return column
        size, start = self.sizes[axis], self.starts[axis]
        if size == 1 and column.ndim == 1:  # the usual case, with no arrays in between
            chosen, *_ = elements = column.tolist()
            for k, (last, this) in enumerate(itertools.pairwise(elements), 1):
                if this != last:
                    chosen = self.x.graph.select((start >= k).id, this, chosen)
            return np.array([chosen], np.int32)
        places = range(self.shape[axis] - size + 1)
        window, *later = (column.take(range(k, k + size), axis) for k in places)
        for k, other in enumerate(later, 1):
            window = self.x.select((start >= k).id, other, window)
        return self._select(window, axis + 1)

    @functools.cached_property
    def _indices(self) -> Ids:
        """The indices of the window's elements in a flat column."""
        first = self.x.scalar(self.x.graph.const(0, I32))
        for start, bound, size in zip(self.starts, self.shape, self.sizes, strict=True):
            first = first * bound + convert(minimum(maximum(start, 0), bound - size), I32)
        offsets = np.ravel_multi_index(tuple(np.indices(self.sizes)), self.shape)
        return self.x.map("add", I32, np.asarray(first.id), self.x.lift(offsets, I32))


def _write_window(
    x: Expander, a: Ids, starts: Sequence[Offset], update: Ids, combine: Callable[[Ids, Ids], Ids]
) -> None:
    """Combines `update` into `a` in place. A window that does not fit is dropped."""
    choices: list[list[tuple[slice, Scalar | bool]]] = []
    for start, size, bound in zip(starts, update.shape, a.shape, strict=True):
        places = range(bound - size + 1)
        if isinstance(start, int):
            choices.append([(slice(start, start + size), True)] if start in places else [])
        else:
            choices.append([(slice(k, k + size), start.eq(k)) for k in places])
    for choice in itertools.product(*choices):
        window = tuple(place for place, _ in choice)
        here = _all(x, [on for _, on in choice if on is not True])
        a[window] = x.select(here, combine(a[window], update), a[window])


def _clamp_all(starts: Sequence[Offset], a: Ids, sizes: Sequence[int]) -> list[Offset]:
    return [_clamp(s, bound - size) for s, bound, size in zip(starts, a.shape, sizes, strict=True)]


def _windows(
    x: Expander, rank: int, indices: Ids, axes: Sequence[int], batching: Sequence[Sequence[int]]
) -> Iterator[tuple[tuple[int, ...], list[Offset]]]:
    """Each position in a gather's or scatter's indices, with the start that it asks for."""
    for position in np.ndindex(indices.shape[:-1]):
        starts: list[Offset] = [0] * rank
        for axis, a in zip(axes, indices[position].tolist(), strict=True):
            starts[axis] = _start(x, a)
        for axis, index_axis in zip(*batching, strict=True):
            starts[axis] = position[index_axis]
        yield position, starts


@rule("dynamic_slice", tables=True)
def _dynamic_slice(x: Expander, eqn: JaxprEqn, a: Ids, *starts: Ids) -> Ids:
    return _read_window(x, a, [_start(x, s) for s in starts], result_of(eqn).shape)


@rule("dynamic_update_slice")
def _dynamic_update_slice(x: Expander, eqn: JaxprEqn, a: Ids, update: Ids, *starts: Ids) -> Ids:
    result = a.copy()
    clamped = _clamp_all([_start(x, s) for s in starts], a, update.shape)
    _write_window(x, result, clamped, update, lambda old, new: new)
    return result


@rule("gather", tables=True)
def _gather(x: Expander, eqn: JaxprEqn, a: Ids, indices: Ids) -> Ids:
    p, aval = eqn.params, result_of(eqn)
    numbers, indices = p["dimension_numbers"], x.nodes(indices)
    sizes = np.minimum(p["slice_sizes"], a.shape).tolist()  # the body of `rows` has one row
    result = np.zeros(aval.shape, np.int32)
    if not result.size:
        return result
    offsets = numbers.offset_dims
    by_position = np.moveaxis(result, offsets, range(-len(offsets), 0))
    window_shape = by_position.shape[indices.ndim - 1 :]
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    reads = math.prod(n for k, n in enumerate(indices.shape[:-1]) if k not in batching[1])
    for position, starts in _windows(x, a.ndim, indices, numbers.start_index_map, batching):
        window = _read_window(x, a, starts, sizes, reads)
        if p["mode"] == GatherScatterMode.FILL_OR_DROP:
            limits = zip(starts, np.subtract(a.shape, sizes).tolist(), strict=True)
            fits = _all(x, [ok for s, last in limits for ok in (s >= 0, s <= last)])
            if not x.graph.values.get(fits):
                fill = p["fill_value"] if str(aval.dtype) != "key<fry>" else 2**64 - 1
                window = x.select(fits, window, x.lift(fill, type_of(aval.dtype)))
        by_position[position] = window.reshape(window_shape)
    return result


@rule(*(f"scatter{kind}" for kind in ("", "-add", "-sub", "-mul", "-min", "-max")))
def _scatter(x: Expander, eqn: JaxprEqn, a: Ids, indices: Ids, updates: Ids) -> Ids:
    numbers, result = eqn.params["dimension_numbers"], a.copy()
    if not a.size or not updates.size:
        return result
    kind = eqn.primitive.name.removeprefix("scatter").lstrip("-")
    if type_of(result_of(eqn).dtype) == BOOL:
        kind = {"add": "max", "mul": "min"}.get(kind, kind)

    def combine(old: Ids, new: Ids) -> Ids:
        if kind:
            return x.apply(_COMBINE[kind], old, new)
        if eqn.params["update_jaxpr"] is None:
            return new
        function = eqn.params["update_jaxpr"]
        return x.each(lambda *ab: int(x.call(function, list(map(np.asarray, ab)))[0]), old, new)

    window_axes = numbers.update_window_dims
    by_position = np.moveaxis(updates, window_axes, range(-len(window_axes), 0))
    collapsed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    axes = numbers.scatter_dims_to_operand_dims
    for position, starts in _windows(x, a.ndim, indices, axes, batching):
        update = np.expand_dims(by_position[position], collapsed)
        if eqn.params["mode"] == GatherScatterMode.CLIP:
            starts = _clamp_all(starts, a, update.shape)
        _write_window(x, result, starts, update, combine)
    return result
