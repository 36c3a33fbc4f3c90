"""Reductions along a short last axis, written out so that XLA joins them to the work around them.

As a `reduce`, each is a pass of its own, which on a CPU takes as long as a whole network.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_LONGEST = 32


def _fold(combine: Callable[[Array, Array], Array], whole: Callable[..., Array], x: Array) -> Array:
    if not 0 < x.shape[-1] <= _LONGEST:
        return whole(x, axis=-1)
    return functools.reduce(combine, [x[..., k] for k in range(x.shape[-1])])


@jax.custom_jvp
def sum_last(x: Array) -> Array:
    return _fold(jnp.add, jnp.sum, x)


# The gradient is then a broadcast, and not a sum of padded columns.
sum_last.defjvps(lambda change, result, x: change.sum(-1))


def log_softmax(logits: Array) -> Array:
    shifted = logits - _fold(jnp.maximum, jnp.max, jax.lax.stop_gradient(logits))[..., None]
    return shifted - jnp.log(sum_last(jnp.exp(shifted)))[..., None]
