"""Random permutations without a sort, which on a CPU costs as much as several minibatches."""

import math

import jax
import jax.numpy as jnp

from jaxrl_gpu.support.trees import Key

_ROUNDS = 3


def minibatches(key: Key, size: int, num_epochs: int, num_minibatches: int) -> jax.Array:
    """The rows of each gradient step, as `[step, row]`. An epoch takes each of `size` rows once."""
    epochs = jax.vmap(lambda key: permutation(key, size))(jax.random.split(key, num_epochs))
    return epochs.reshape(num_epochs * num_minibatches, -1)


def permutation(key: Key, size: int) -> jax.Array:
    """The numbers below `size` in a random order.

    They are laid out as a grid, whose rows and columns alternately rotate by random amounts: a
    Feistel network with tables for round functions. A size with no near-square grid uses a sort.
    """
    height = next(h for h in range(math.isqrt(size), 0, -1) if size % h == 0)
    if height < 16:
        return jax.random.permutation(key, size)
    width = size // height
    shifts = (jax.random.bits(key, (_ROUNDS, height + width), jnp.uint32) >> 1).astype(jnp.int32)
    row, column = jnp.divmod(jnp.arange(size), width)
    for shift in shifts:
        column = _wrap(column + (shift[:height] % width)[row], width)
        row = _wrap(row + (shift[height:] % height)[column], height)
    return row * width + column


def _wrap(index: jax.Array, size: int) -> jax.Array:
    return jnp.where(index >= size, index - size, index)
