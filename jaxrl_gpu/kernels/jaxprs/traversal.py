"""Reading jaxprs, in every version of JAX that we support."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax.extend import core

Value = TypeVar("Value")
Atom = core.Var | core.Literal

CALLS = "jit closed_call eval_jaxpr remat2 custom_jvp_call custom_vjp_call custom_vmap_call".split()


class Flat(NamedTuple):
    """A jaxpr that calls no other, with its constants."""

    invars: Sequence[core.Var]
    eqns: Sequence[core.JaxprEqn]
    outvars: Sequence[Atom]
    constvars: Sequence[core.Var] = ()
    consts: Sequence[object] = ()


def callee(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    return next(eqn.params[k] for k in ("jaxpr", "call_jaxpr", "call") if k in eqn.params)


def aval_of(var: core.Var | core.Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, var.aval)


def result_of(eqn: core.JaxprEqn) -> jax.core.ShapedArray:
    """The shape and the dtype of an equation's first result."""
    return aval_of(eqn.outvars[0])


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and its constants, whether or not this version of JAX wraps the two together."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def interpret(
    closed: core.ClosedJaxpr | Flat,
    args: Sequence[Value],
    constant: Callable[[Any, jax.core.ShapedArray], Value],
    equation: Callable[[core.JaxprEqn, list[Value]], Sequence[Value]],
    keep_effects: bool = False,
) -> list[Value]:
    """Runs the equations that the results need, on values of any kind."""
    jaxpr, consts = open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, args, strict=True))
    values |= {v: constant(c, aval_of(v)) for v, c in zip(jaxpr.constvars, consts, strict=True)}

    def read(var: core.Var | core.Literal) -> Value:
        return constant(var.val, aval_of(var)) if isinstance(var, core.Literal) else values[var]

    wanted, needed = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)) or (keep_effects and eqn.effects):
            wanted.update(map(id, eqn.invars))
            needed.append(eqn)
    for eqn in reversed(needed):
        values.update(zip(eqn.outvars, equation(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def equations(closed: Any) -> Iterator[core.JaxprEqn]:
    """At every depth. A jaxpr that is called twice is read once."""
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
