"""Primitives that combine or order the elements along axes."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrl_gpu.kernels.expand import regions
from jaxrl_gpu.kernels.expand.expander import Expander, Ids, rule, type_of
from jaxrl_gpu.kernels.expand.rules.elementwise import ordered
from jaxrl_gpu.kernels.graph.nodes import BOOL, I32
from jaxrl_gpu.kernels.graph.scalar import Scalar, maximum, minimum, where
from jaxrl_gpu.kernels.jaxprs.traversal import result_of

MAX_UNROLLED_SEARCH = 24  # a search for the largest among more elements than this is a loop

_COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {"max": maximum, "min": minimum}
_COMBINE |= {"sum": operator.add, "prod": operator.mul}
_COMBINE |= {kind: getattr(operator, f"__{kind}__") for kind in ("and", "or", "xor")}


def _identity(kind: str, type_: str) -> float:
    if kind not in ("max", "min"):
        return {"prod": 1, "and": -1}.get(kind, 0)
    if type_[0] in "iu":
        return np.iinfo(type_).min if kind == "max" else np.iinfo(type_).max
    if type_ == BOOL:
        return kind == "min"
    return -math.inf if kind == "max" else math.inf


def leading(a: Ids, axes: Sequence[int]) -> Ids:
    """`a` with `axes` merged into one first axis."""
    a = np.moveaxis(a, axes, range(len(axes)))
    return a.reshape(math.prod(a.shape[: len(axes)]), *a.shape[len(axes) :])


def total(x: Expander, rows: Ids, type_: str) -> Ids:
    """The sum over the first axis."""
    zero = np.full(rows.shape[1:], x.graph.const(0, type_), np.int32)
    add = functools.partial(x.map, "or" if type_ == BOOL else "add", type_)
    return functools.reduce(add, rows) if len(rows) else zero


@rule(*(f"reduce_{kind}" for kind in _COMBINE))
def _reduce(x: Expander, eqn: JaxprEqn, a: Ids) -> Ids:
    kind, type_ = eqn.primitive.name.removeprefix("reduce_"), type_of(result_of(eqn).dtype)
    rows = leading(a, eqn.params["axes"])
    if kind == "sum":
        return total(x, rows, type_)
    if not len(rows):
        return np.full(rows.shape[1:], x.graph.const(_identity(kind, type_), type_), np.int32)
    return functools.reduce(functools.partial(x.apply, _COMBINE[kind]), rows)


@rule("cumsum", "cumprod", "cummax", "cummin")
def _cumulative(x: Expander, eqn: JaxprEqn, a: Ids) -> Ids:
    if not a.size:
        return a
    axis, direction = eqn.params["axis"], -1 if eqn.params["reverse"] else 1
    combine = functools.partial(x.apply, _COMBINE[eqn.primitive.name.removeprefix("cum")])
    rows = list(itertools.accumulate(np.moveaxis(a, axis, 0)[::direction], combine))
    return np.stack(rows[::direction], axis)


@rule("argmax", "argmin")
def _arg_extreme(x: Expander, eqn: JaxprEqn, a: Ids) -> Ids:
    loses = operator.le if eqn.primitive.name == "argmax" else operator.ge
    type_ = type_of(result_of(eqn).dtype)
    rows = leading(a, eqn.params["axes"])

    def is_better(value: Scalar, best: Scalar) -> Scalar:
        """The first NaN wins."""
        return ~loses(value, best) & best.eq(best) if value.type[0] == "f" else ~loses(value, best)

    def keep_best(best: list[Ids], row: list[Ids]) -> tuple[list[Ids], list[Ids]]:
        better = x.apply(is_better, row[0], best[0])
        return [x.select(better, new, old) for new, old in zip(row, best, strict=True)], []

    indices = x.lift(np.indices(rows.shape)[0], type_)
    best = [rows[0, ...], indices[0, ...]]
    if len(rows) > MAX_UNROLLED_SEARCH and not x.known(rows):
        later = [rows[1:], indices[1:]]
        best, _ = regions.scan(x, len(rows) - 1, keep_best, best, later, changing=True)
    else:
        for k in range(1, len(rows)):
            best, _ = keep_best(best, [rows[k, ...], indices[k, ...]])
    return best[1]


def _comparators(n: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort, as the pairs of places to compare."""
    for p in (1 << bit for bit in range((n - 1).bit_length())):
        for k in (p >> bit for bit in range(p.bit_length())):
            for j in range(k % p, n - k, 2 * k):
                for i in range(j, min(j + k, n - k)):
                    if i // (2 * p) == (i + k) // (2 * p):
                        yield i, i + k


def _sort_rows(x: Expander, keys: list[Ids], payloads: list[Ids]) -> list[Ids]:
    """Sorts along the first axis by integer `keys`, stably. Returns the order, then `payloads`."""
    order = x.lift(np.indices(keys[0].shape)[0], I32)
    table = np.stack([*keys, order, *payloads], 1)
    count = len(keys) + 1

    def precedes(*both: Scalar) -> Scalar:
        result = both[count - 1] < both[-1]
        for a, b in reversed(list(zip(both[: count - 1], both[count:], strict=False))):
            result = (a < b) | (a.eq(b) & result)
        return result

    for i, j in _comparators(len(table)):
        swap = x.apply(precedes, *table[j, :count], *table[i, :count])
        table[i], table[j] = x.select(swap, table[j], table[i]), x.select(swap, table[i], table[j])
    return list(np.moveaxis(table, 1, 0)[count - 1 :])


def _sort_key(a: Scalar) -> Scalar:
    if a.type[0] == "f":  # JAX sorts both zeros as equal, and every NaN last
        a = where(a.is_nan(), math.nan, where(a.eq(0), 0, a))
    return ordered(a)


@rule("sort")
def _sort(x: Expander, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    axis = eqn.params["dimension"]
    rows = [np.moveaxis(a, axis, 0) for a in args]
    keys = [x.apply(_sort_key, a) for a in rows[: eqn.params["num_keys"]]]
    return [np.moveaxis(a, 0, axis) for a in _sort_rows(x, keys, rows)[1:]]


def _least_rows(x: Expander, keys: Ids, values: Ids, count: int) -> list[Ids]:
    """The first `count` of `_sort_rows`: each later row is inserted among the least so far."""

    def insert(least: list[Ids], row: list[Ids]) -> tuple[list[Ids], list[Ids]]:
        beats = x.apply(operator.lt, row[0], least[0])
        result = []
        for old, new in zip(least, row, strict=True):
            arriving = np.concatenate([new[None], x.select(beats[:-1], old[:-1], new)])
            result.append(x.select(beats, arriving, old))
        return result, []

    order, *first = _sort_rows(x, [keys[:count]], [keys[:count], values[:count]])
    later = [a[count:] for a in (keys, x.lift(np.indices(keys.shape)[0], I32), values)]
    start = [first[0], order, first[1]]
    return regions.scan(x, len(keys) - count, insert, start, later, changing=True)[0][1:]


@rule("top_k")
def _top_k(x: Expander, eqn: JaxprEqn, a: Ids) -> list[Ids]:
    axis, count = eqn.params.get("axis", -1), eqn.params["k"]
    rows = np.moveaxis(a, axis, 0)
    keys = x.apply(lambda value: ~ordered(value), rows)
    if len(rows) > MAX_UNROLLED_SEARCH and 0 < count <= len(rows) // 2 and not x.known(rows):
        order, values = _least_rows(x, keys, rows, count)
    else:
        order, values = _sort_rows(x, [keys], [rows])
    return [np.moveaxis(result[:count], 0, axis) for result in (values, order)]
