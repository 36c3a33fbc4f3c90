"""Reading, interpreting and rewriting jaxprs, in every version of JAX that we support."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax.extend import core

T = TypeVar("T")
Atom = core.Var | core.Literal

CALLS = "jit closed_call eval_jaxpr remat2 custom_jvp_call custom_vjp_call custom_vmap_call".split()
PLACEMENTS = "pvary", "reshard", "sharding_constraint", "device_put"


class FlatJaxpr(NamedTuple):
    """A jaxpr with all calls inlined, and its constants."""

    invars: Sequence[core.Var]
    eqns: Sequence[core.JaxprEqn]
    outvars: Sequence[Atom]
    constvars: Sequence[core.Var] = ()
    consts: Sequence[object] = ()


def callee(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    return next(eqn.params[k] for k in ("jaxpr", "call_jaxpr", "call") if k in eqn.params)


def aval_of(var: Atom) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, var.aval)


def result_of(eqn: core.JaxprEqn) -> jax.core.ShapedArray:
    """The shape and the dtype of an equation's first result."""
    return aval_of(eqn.outvars[0])


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and its constants, whether or not this version of JAX wraps the two together."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def live_equations(
    eqns: Sequence[core.JaxprEqn], outvars: Sequence[Atom], keep_effects: bool = False
) -> list[core.JaxprEqn]:
    """Dead-code elimination."""
    wanted, live = set(map(id, outvars)), []
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)) or (keep_effects and eqn.effects):
            wanted.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def varying_values(jaxpr: core.Jaxpr | FlatJaxpr, known: Sequence[bool] = ()) -> set[int]:
    """The `id`s of the values that depend on an effect, or on an argument that is not `known`."""
    found = {id(var) for var, constant in zip_longest(jaxpr.invars, known) if not constant}
    for eqn in jaxpr.eqns:
        if eqn.effects or not found.isdisjoint(map(id, eqn.invars)):
            found.update(map(id, eqn.outvars))
    return found


def interpret(
    closed: core.ClosedJaxpr | FlatJaxpr,
    args: Sequence[T],
    constant: Callable[[Any, jax.core.ShapedArray], T],
    equation: Callable[[core.JaxprEqn, list[T]], Sequence[T]],
    keep_effects: bool = False,
) -> list[T]:
    """Runs the equations that the results need, on values of any kind."""
    jaxpr, consts = open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, args, strict=True))
    values |= {v: constant(c, aval_of(v)) for v, c in zip(jaxpr.constvars, consts, strict=True)}

    def read(var: Atom) -> T:
        return constant(var.val, aval_of(var)) if isinstance(var, core.Literal) else values[var]

    for eqn in live_equations(jaxpr.eqns, jaxpr.outvars, keep_effects):
        values.update(zip(eqn.outvars, equation(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def rewrite(
    closed: core.ClosedJaxpr,
    args: Sequence[jax.Array],
    rule: Callable[[core.JaxprEqn, list[jax.Array]], Sequence[jax.Array]],
    matches: Callable[[core.JaxprEqn], bool],
    keep_effects: bool = False,
) -> list[jax.Array]:
    """Evaluates a jaxpr, with `rule` for each equation that `matches` or contains a match.

    Calls are inlined, except a `jit` with no match: JAX cannot bind the other kinds as they are.
    """

    def equation(eqn: core.JaxprEqn, operands: list[jax.Array]) -> Sequence[jax.Array]:
        inner = (each for jaxpr in inner_jaxprs(eqn) for each in equations(jaxpr))
        affected = matches(eqn) or any(map(matches, inner))
        if eqn.primitive.name in CALLS and (affected or eqn.primitive.name != "jit"):
            return rewrite(callee(eqn), operands, rule, matches, keep_effects)
        return rule(eqn, operands) if affected else bind(eqn, operands)

    return interpret(closed, args, lambda value, aval: value, equation, keep_effects)


def equations(closed: Any) -> Iterator[core.JaxprEqn]:
    """The equations at every depth. A jaxpr that is called twice is read once."""
    waiting, seen = [open_jaxpr(closed)[0]], set[int]()
    while waiting:
        for eqn in waiting.pop().eqns:
            yield eqn
            inner = {id(jaxpr): jaxpr for jaxpr in inner_jaxprs(eqn) if id(jaxpr) not in seen}
            seen.update(inner)
            waiting += inner.values()


def inner_jaxprs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    values = [eqn.params["program"].jaxpr] if eqn.primitive.name == "fused" else eqn.params
    kinds = core.Jaxpr | core.ClosedJaxpr
    return [open_jaxpr(value)[0] for value in jax.tree.leaves(values) if isinstance(value, kinds)]


def bind(eqn: core.JaxprEqn, operands: Sequence[object], **params: object) -> list[jax.Array]:
    """The equation's results as a list, however many it has."""
    results = eqn.primitive.bind(*operands, **eqn.params | params)
    return results if eqn.primitive.multiple_results else [results]
