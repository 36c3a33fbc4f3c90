"""Changes the last bits of all that a function starts from, to show how far rounding moves it."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxrl_gpu.kernels.jaxprs.traversal import (
    CALLS,
    bind,
    callee,
    equations,
    inner_jaxprs,
    interpret,
)

Batch = Callable[[Sequence[Array]], list[Array]]
Seeded = Callable[[Array, Sequence[Array]], list[Array]]


def nudged(array: Array, random: np.random.Generator) -> Array:
    if array.dtype not in (np.float32, np.float64):
        return array
    change = np.finfo(array.dtype).eps * random.choice([-2, -1, 1, 2], array.shape)
    return jnp.asarray(np.asarray(array) * (1 + change), array.dtype)


def with_nudged_draws(function: Batch) -> Seeded:
    """Each seed but 0 changes the last bits of the random floats, which are all a reset has.

    Those that are drawn inside a `scan` or a `cond` stay as they are.
    """
    return lambda seed, args: _run(jax.make_jaxpr(function)(args), seed, *args)


def _run(closed: core.ClosedJaxpr, seed: Array, *args: Array) -> list[Array]:
    return interpret(closed, args, lambda value, aval: value, functools.partial(_equation, seed))


def _is_a_draw(eqn: core.JaxprEqn) -> bool:
    """JAX makes a random float by filling the digits of 1.0 with random bits."""
    if eqn.primitive.name != "bitcast_convert_type":
        return False
    return jnp.issubdtype(eqn.params["new_dtype"], jnp.floating)


def _equation(seed: Array, eqn: core.JaxprEqn, operands: list[Array]) -> list[Array]:
    name, p = eqn.primitive.name, eqn.params
    if _is_a_draw(eqn):
        (bits,) = operands
        return bind(eqn, [bits ^ (jax.lax.population_count(bits & seed.astype(bits.dtype)) & 7)])
    holds_a_draw = any(_is_a_draw(e) for inner in inner_jaxprs(eqn) for e in equations(inner))
    if name in CALLS and (holds_a_draw or name != "jit"):  # the others cannot be bound as they are
        return _run(callee(eqn), seed, *operands)
    if holds_a_draw and name == "while":
        first, body = p["cond_nconsts"], p["body_jaxpr"]
        seeded = jax.make_jaxpr(functools.partial(_run, body))(seed, *body.in_avals)
        operands = [*operands[:first], seed, *operands[first:]]
        return bind(eqn, operands, body_jaxpr=seeded, body_nconsts=p["body_nconsts"] + 1)
    return bind(eqn, operands)
