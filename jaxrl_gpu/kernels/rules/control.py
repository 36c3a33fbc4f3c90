"""Calls, branches and loops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jaxrl_gpu.kernels.expand import Expander, Ids, open_jaxpr, rule
from jaxrl_gpu.kernels.graph import BOOL, I32, Unsupported
from jaxrl_gpu.kernels.rules.indexing import read_window

_UNROLL_SIZE = 4000
"""A scan is written out if all its rounds together produce fewer array elements than this."""
_BRANCH_SIZE = 100
"""A smaller branch is cheaper to compute than to skip."""


def _size(jaxpr: Any) -> int:
    """A rough measure of work: the elements that a jaxpr's equations produce."""
    size = 0
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        inner = sum(map(_size, core.jaxprs_in_params(eqn.params)))
        elements = sum(getattr(var.aval, "size", 1) for var in eqn.outvars)
        weight = 100 if eqn.primitive.name in ("random_bits", "random_split", "while") else 1
        size += inner * eqn.params.get("length", 1) + weight * elements
    return size


def _flatten(arrays: Sequence[Ids]) -> list[int]:
    return [a for array in arrays for a in array.ravel().tolist()]


def _unflatten(ids: Sequence[int], like: Sequence[Ids]) -> list[Ids]:
    ends = np.cumsum([array.size for array in like], dtype=int)
    pairs = zip(like, ends, strict=True)
    return [Expander.pack(ids[end - array.size : end], array.shape) for array, end in pairs]


@rule("jit", "closed_call", "eval_jaxpr", "remat2")
@rule("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
def _call(x: Expander, eqn: Any, *args: Ids) -> list[Ids]:
    name = next(name for name in ("jaxpr", "call_jaxpr", "call") if name in eqn.params)
    return x.call(eqn.params[name], args)


@rule("call_hi_primitive")
def _composite(x: Expander, eqn: Any, *args: Ids) -> Any:
    """Primitives that JAX itself defines by simpler ones."""
    return x.call_function(functools.partial(eqn.primitive.to_lojax, **eqn.params), eqn, args)


@rule("fused")
def _fused(x: Expander, eqn: Any, *args: Ids) -> list[Ids]:
    """A fused function inside another becomes part of the outer kernel."""
    program = eqn.params["program"]
    if program.refusal is not None:
        raise Unsupported(f"it calls {program.name}, which has no kernel ({program.refusal})")
    results = [x.zeros(var.aval) for var in eqn.outvars]
    for k in range(eqn.params["size"]):
        rows = x.call(program.jaxpr, [a[k % len(a), ...] for a in args])
        for result, row in zip(results, rows, strict=True):
            result[k] = row
    return results


@rule("platform_index")
def _platform_index(x: Expander, eqn: Any) -> Ids:
    platforms = eqn.params["platforms"]
    named = [k for k, names in enumerate(platforms) if names is not None and "cpu" in names]
    return x.lift(named[0] if named else platforms.index(None), I32)


@rule("cond")
def _cond(x: Expander, eqn: Any, which: Ids, *args: Ids) -> list[Ids]:
    branches, index = eqn.params["branches"], x.scalar(which)
    if index.known:
        return x.call(branches[int(index.value)], args)
    result: list[Ids] = []
    for k, branch in enumerate(branches):
        taken, outs = index.eq(k).id, x.call(branch, args)
        if _size(branch) > _BRANCH_SIZE:
            outs = _unflatten(x.graph.branch(taken, _flatten(outs)), outs)
        result = list(map(functools.partial(x.select, taken), outs, result)) if k else outs
    return result


def _loop(
    x: Expander,
    inits: list[Ids],
    body: Callable[[list[Ids]], tuple[int, list[Ids]]],
) -> list[Ids]:
    """A loop of at least one round. `body(carries)` gives whether to go on, and the next carries.

    Constant elements of carried arrays are assumed to stay constant, which keeps structural zeros
    visible inside the loop. The body is expanded again while that proves wrong for some.
    """
    graph, starts = x.graph, _flatten(inits)
    alone = [array.size == 1 for array in inits for _ in range(array.size)]
    moving = [k for k, a in enumerate(starts) if alone[k] or a not in graph.values]

    def fill(values: Sequence[int]) -> list[Ids]:
        ids = np.array(starts, np.int32)
        ids[moving] = values
        return _unflatten(ids.tolist(), inits)

    while True:
        index, params = graph.open_loop([starts[k] for k in moving])
        go, arrays = body(fill(params))
        nexts = _flatten(arrays)
        results = graph.close_loop(index, go, [nexts[k] for k in moving])
        changed = {k for k, a in enumerate(starts) if nexts[k] != a}
        if changed.issubset(moving):
            return fill(results)
        moving = sorted(changed.union(moving))


@rule("while")
def _while(x: Expander, eqn: Any, *args: Ids) -> list[Ids]:
    p = eqn.params
    middle, end = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

    def going(carries: Sequence[Ids]) -> Ids:
        """One condition, or under an inner vmap one for each row."""
        return x.call(p["cond_jaxpr"], [*args[:middle], *carries])[0]

    def some(go: Ids) -> int:
        return functools.reduce(operator.or_, map(x.scalar, go.flat)).id

    def body(state: list[Ids]) -> tuple[int, list[Ids]]:
        go, *carries = state
        nexts = x.call(p["body_jaxpr"], [*args[middle:end], *carries])
        rows = [go.reshape(go.shape + (1,) * (a.ndim - go.ndim)) for a in nexts]
        nexts = list(map(x.select, rows, nexts, carries))
        go = x.map("and", BOOL, go, going(nexts))
        return some(go), [go, *nexts]

    # With the test at the end, the last round skips what only another round would read.
    inits = list(args[end:])
    first = going(inits)
    outs = _loop(x, [first, *inits], body)[1:]
    outs = _unflatten(x.graph.branch(some(first), _flatten(outs)), outs)
    return list(map(functools.partial(x.select, some(first)), outs, inits))


@rule("scan")
def _scan(x: Expander, eqn: Any, *args: Ids) -> list[Ids]:
    closed, length, reverse = eqn.params["jaxpr"], eqn.params["length"], eqn.params["reverse"]
    jaxpr = open_jaxpr(closed)[0]
    # Ranks tell the operands apart in every version of JAX; the parameters that do so vary.
    num_xs = sum(a.ndim > var.aval.ndim for a, var in zip(args, jaxpr.invars, strict=True))
    outs = zip(eqn.outvars, jaxpr.outvars, strict=True)
    num_carries = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in outs)
    end = len(args) - num_xs
    consts, carries, xs = args[: end - num_carries], list(args[end - num_carries : end]), args[end:]
    ys = [x.zeros(var.aval) for var in eqn.outvars[num_carries:]]

    if length <= 1 or length * _size(closed) <= _UNROLL_SIZE:
        for k in range(length)[:: -1 if reverse else 1]:
            results = x.call(closed, [*consts, *carries, *(a[k, ...] for a in xs)])
            carries = results[:num_carries]
            for y, result in zip(ys, results[num_carries:], strict=True):
                y[k] = result
        return [*carries, *ys]

    def body(state: list[Ids]) -> tuple[int, list[Ids]]:
        count = x.scalar(state[0])
        k = length - 1 - count if reverse else count
        rows = [read_window(x, a, [k, *[0] * (a.ndim - 1)], (1, *a.shape[1:]))[0, ...] for a in xs]
        results = x.call(closed, [*consts, *state[1 : 1 + num_carries], *rows])
        for j, y in enumerate(state[1 + num_carries :], num_carries):
            here = x.pack([k.eq(i).id for i in range(length)], (length,) + (1,) * (y.ndim - 1))
            results[j] = x.select(here, results[j], y)
        return (count + 1 < length).id, [np.asarray((count + 1).id), *results]

    return _loop(x, [x.lift(0, I32), *carries, *ys], body)[1:]
