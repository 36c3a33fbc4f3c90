"""Perturbs the last bits of a function's inputs and random floats, to measure its conditioning."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxrl_gpu.kernels.jaxprs.traversal import bind, rewrite


def perturb(array: Array, random: np.random.Generator) -> Array:
    if array.dtype not in (np.float32, np.float64):
        return array
    change = np.finfo(array.dtype).eps * random.choice([-2, -1, 1, 2], array.shape)
    return jnp.asarray(np.asarray(array) * (1 + change), array.dtype)


def run_perturbed(closed: core.ClosedJaxpr, seed: Array, args: Sequence[Array]) -> list[Array]:
    """Evaluates a jaxpr. Each seed but 0 perturbs its random floats, a reset's only inputs.

    Floats that are drawn inside a `scan` or a `cond` are not perturbed.
    """
    return rewrite(closed, args, functools.partial(_equation, seed), matches=_is_a_draw)


def _is_a_draw(eqn: core.JaxprEqn) -> bool:
    """JAX makes a random float by filling the mantissa of 1.0 with random bits."""
    if eqn.primitive.name != "bitcast_convert_type":
        return False
    return jnp.issubdtype(eqn.params["new_dtype"], jnp.floating)


def _equation(seed: Array, eqn: core.JaxprEqn, operands: list[Array]) -> list[Array]:
    if _is_a_draw(eqn):
        (bits,) = operands
        return bind(eqn, [bits ^ (jax.lax.population_count(bits & seed.astype(bits.dtype)) & 7)])
    if eqn.primitive.name == "while":
        first, body = eqn.params["cond_nconsts"], eqn.params["body_jaxpr"]
        seeded = jax.make_jaxpr(functools.partial(run_perturbed, body))(seed, body.in_avals)
        operands = [*operands[:first], seed, *operands[first:]]
        return bind(eqn, operands, body_jaxpr=seeded, body_nconsts=eqn.params["body_nconsts"] + 1)
    return bind(eqn, operands)
