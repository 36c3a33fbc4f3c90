"""Calls, branches and loops."""

import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import core

from jaxrl_gpu.kernels.expand import regions
from jaxrl_gpu.kernels.expand.expander import Expander, Ids, rule
from jaxrl_gpu.kernels.expand.planning import plans
from jaxrl_gpu.kernels.graph.nodes import BOOL, I32, Unsupported
from jaxrl_gpu.kernels.jaxprs.traversal import aval_of, open_jaxpr

_LOOP_SHARE = 0.5
"""A loop over rows must take at most this share of the nodes that they take when unrolled."""
_BRANCH_SIZE = 100  # a smaller branch is cheaper to compute than to skip


@rule("call_hi_primitive")
def _composite(x: Expander, eqn: core.JaxprEqn, *args: Ids) -> list[Ids]:
    """Primitives that JAX itself defines by simpler ones."""
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in map(aval_of, eqn.invars)]
    definition = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    return x.call(jax.make_jaxpr(definition)(*shapes), args)


@rule("fused", tables=True)
def _fused(x: Expander, eqn: core.JaxprEqn, *args: Ids) -> list[Ids]:
    """A fused function inside another becomes part of the outer kernel."""
    program = eqn.params["program"]
    if (cause := program.choice.reason_not_to_inline(x.platform)) is not None:
        raise Unsupported(f"it calls {program.name}, which has no kernel ({cause})")
    results = [x.zeros(aval_of(var)) for var in eqn.outvars]
    for k in range(eqn.params["size"]):
        rows = x.call(program.jaxpr, [a[k % len(a), ...] for a in args])
        for result, row in zip(results, rows, strict=True):
            result[k] = row
    return results


@rule("platform_index")
def _platform_index(x: Expander, eqn: core.JaxprEqn) -> Ids:
    platforms = eqn.params["platforms"]
    named = [k for k, names in enumerate(platforms) if names and x.platform in names]
    return x.lift(named[0] if named else platforms.index(None), I32)


@rule("cond", tables=True)
def _cond(x: Expander, eqn: core.JaxprEqn, which: Ids, *args: Ids) -> list[Ids]:
    branches, index = eqn.params["branches"], x.scalar(which)
    if index.known:
        return x.call(branches[int(index.value)], args)
    sizes = list(map(plans.elements, branches))
    result: list[Ids] = []
    for place, k in enumerate(np.argsort(sizes, kind="stable").tolist()):
        taken, outs = index.eq(k).id, x.call(branches[k], args)
        large = sizes[k] > _BRANCH_SIZE and not all(map(x.known, outs))
        if place:
            result = (regions.choose_lazily if large else regions.choose)(x, taken, outs, result)
        elif large:
            result = regions.unflatten(x.graph.branch(taken, regions.flatten(outs)), outs)
        else:
            result = outs
    return result


@rule("while", tables=True)
def _while(x: Expander, eqn: core.JaxprEqn, *args: Ids) -> list[Ids]:
    p = eqn.params
    middle, end = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

    def condition(carries: Sequence[Ids]) -> Ids:
        """One condition, or under an inner vmap one for each row."""
        return x.call(p["cond_jaxpr"], [*args[:middle], *carries])[0]

    def any_of(cond: Ids) -> int:
        return functools.reduce(operator.or_, map(x.scalar, cond.flat)).id

    def body(state: list[Ids]) -> tuple[int, list[Ids]]:
        cond, *carries = state
        nexts = x.call(p["body_jaxpr"], [*args[middle:end], *carries])
        rows = [cond.reshape(cond.shape + (1,) * (a.ndim - cond.ndim)) for a in nexts]
        nexts = list(map(x.select, rows, nexts, carries))
        cond = x.map("and", BOOL, cond, condition(nexts))
        return any_of(cond), [cond, *nexts]

    # With the test at the end, the last iteration skips what only a later one would read.
    inits = list(map(x.nodes, args[end:]))
    first = condition(inits)
    _, (_, *outs) = regions.loop(x, [first, *inits], body)
    return regions.choose_lazily(x, any_of(first), outs, inits)


@rule("scan", tables=True)
def _scan(x: Expander, eqn: core.JaxprEqn, *args: Ids) -> list[Ids]:
    closed, length, reverse = eqn.params["jaxpr"], eqn.params["length"], eqn.params["reverse"]
    jaxpr = open_jaxpr(closed)[0]
    # Ranks tell the operands apart in every version of JAX; the parameters that do so vary.
    num_xs = sum(a.ndim > aval_of(var).ndim for a, var in zip(args, jaxpr.invars, strict=True))
    outs = zip(eqn.outvars, jaxpr.outvars, strict=True)
    num_carries = sum(aval_of(outer).ndim == aval_of(inner).ndim for outer, inner in outs)
    end = len(args) - num_xs
    consts, xs = args[: end - num_carries], args[end:]
    carries = list(map(x.nodes, args[end - num_carries : end]))
    order = slice(None, None, -1 if reverse else 1)

    def step(carries: list[Ids], rows: list[Ids]) -> tuple[list[Ids], list[Ids]]:
        results = x.call(closed, [*consts, *carries, *rows])
        return results[:num_carries], results[num_carries:]

    if plans.stays_a_loop(eqn):
        carries, ys = regions.scan(x, length, step, carries, [a[order] for a in xs])
        return [*carries, *(y[order] for y in ys)]
    ys = [x.zeros(aval_of(var)) for var in eqn.outvars[num_carries:]]
    for k in range(length)[order]:
        carries, rows = step(carries, [a[k, ...] for a in xs])
        for y, row in zip(ys, rows, strict=True):
            y[k] = row
    return [*carries, *ys]


@rule("rows", tables=True)
def _rows(x: Expander, eqn: core.JaxprEqn, *args: Ids) -> list[Ids]:
    """A loop over the rows, unless each row's own constants save more than the loop would."""
    p, graph = eqn.params, x.graph
    split = [k for k, axis in enumerate(p["in_axes"]) if axis is not None]
    xs = [np.moveaxis(args[k], p["in_axes"][k], 0) for k in split]

    def step(_: list[Ids], rows: list[Ids]) -> tuple[list[Ids], list[Ids]]:
        operands = list(args)
        for k, row in zip(split, rows, strict=True):
            operands[k] = np.expand_dims(row, p["in_axes"][k])
        results = x.call(p["body"], operands)
        return [], list(map(np.squeeze, results, p["out_axes"]))

    def unrolled(k: int) -> list[Ids]:
        return step([], [a[k, ...] for a in xs])[1]

    def constants(row: list[Ids]) -> int:
        return sum(a in graph.values for a in regions.flatten(row))

    start = graph.work
    first = unrolled(0)
    middle = graph.work
    _, ys = regions.scan(x, p["length"], step, [], xs)
    each, looped = middle - start, graph.work - middle
    keep_loop = each >= _LOOP_SHARE * looped and constants(first) <= constants([y[0] for y in ys])
    if not keep_loop:
        rows = [first, *map(unrolled, range(1, p["length"]))]
        ys = [np.stack(parts) for parts in zip(*rows, strict=True)]
    return [np.moveaxis(y, 0, axis) for y, axis in zip(ys, p["out_axes"], strict=True)]
