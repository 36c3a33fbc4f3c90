"""Small helpers for pytrees of arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def where(on: jax.Array, yes: T, no: T) -> T:
    """Chooses between two trees. `on` covers the leading axes of every leaf."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.reshape(on, jnp.shape(on) + (1,) * (jnp.ndim(a) - jnp.ndim(on))), a, b)

    return jax.tree.map(choose, yes, no)


def merge_leading(tree: T) -> T:
    """[time, env, ...] to [time * env, ...]."""
    return jax.tree.map(lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]), tree)


def swap_leading(tree: T) -> T:
    """[time, env, ...] to [env, time, ...], or back."""
    return jax.tree.map(lambda a: a.swapaxes(0, 1), tree)


def take(tree: T, index: Any) -> T:
    """Indexes every leaf. The index must be in range."""
    return jax.tree.map(lambda a: a.at[index].get(mode="promise_in_bounds"), tree)


def children(tree: Any) -> tuple[dict[str, Any], Any]:
    """The direct children of a node by name, and the structure that holds them."""
    pairs, node = jax.tree.flatten_with_path(tree, lambda child: child is not tree)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}, node


def all_finite(tree: Any) -> jax.Array:
    floats = [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.floating)]
    return jnp.concatenate([jnp.ones(0, bool), *(jnp.isfinite(a).ravel() for a in floats)]).all()


def reduce_together(reduce: Callable[[jax.Array], jax.Array], tree: T) -> T:
    """`reduce` of each leaf, as one reduction: XLA compiles and launches several kernels for each."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, jax.vmap(reduce)(jnp.stack(jnp.broadcast_arrays(*leaves))))
