"""The observation's `action_mask`, which is 0 or False for each action that is ruled out."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_gpu.agents.base import Spec
from jaxrl_gpu.errors import CannotLearn
from jaxrl_gpu.networks import flatten
from jaxrl_gpu.spaces import ACTION_MASK, Choices, MultiBinary, Space, without_privileged
from jaxrl_gpu.support.trees import Tree, children


class MaskMisfit(CannotLearn):
    """The mask is not one for the space's actions."""


def find_mask(obs: object) -> Tree | None:
    """The entry of that name, at any depth. One that is not privileged comes first."""
    public = _first_mask(without_privileged(obs))
    return _first_mask(obs) if public is None else public


def _first_mask(obs: object) -> Tree | None:
    inside = {} if jax.tree_util.all_leaves([obs]) else children(obs)[0]
    if ACTION_MASK in inside:
        return inside[ACTION_MASK]
    return next((mask for mask in map(_first_mask, inside.values()) if mask is not None), None)


def split_mask(space: Space, mask: Tree | None) -> list[Array | None]:
    """For each simple space, a `[row, value]` array of ones and zeros, or None for no mask."""
    return _split(space.parts, mask)


def _split(parts: Any, mask: Any) -> list[Array | None]:
    leaves = jax.tree.leaves(parts)
    widths = [int(part.nvec.sum()) if isinstance(part, Choices) else 0 for part in leaves]
    if mask is None or not any(widths):
        return [None] * len(leaves)
    if isinstance(parts, dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - parts.keys():
            raise MaskMisfit(
                f"{ACTION_MASK} has {sorted(unknown)}, but the actions are {list(parts)}."
            )
        return [own for name, part in parts.items() for own in _split(part, mask.get(name))]
    if isinstance(parts, tuple) and isinstance(mask, tuple | list) and len(mask) == len(parts):
        return [own for pair in zip(parts, mask, strict=True) for own in _split(*pair)]

    flat = (flatten(mask) != 0).astype(jnp.float32)
    if isinstance(parts, MultiBinary) and flat.shape[1] == parts.nvec.size:  # 0 is always allowed
        pairs = jnp.concatenate([jnp.ones_like(flat)[..., None], flat[..., None]], axis=2)
        return [pairs.reshape(len(flat), -1)]
    if flat.shape[1] != sum(widths):
        raise MaskMisfit(
            f"The observation's {ACTION_MASK} has {flat.shape[1]} elements, and {parts} needs "
            f"{sum(widths)}: one for each value of each choice. If it is no mask, rename it."
        )
    ends = np.cumsum(widths)
    return [flat[:, end - n : end] if n else None for n, end in zip(widths, ends, strict=True)]


def fitting_mask(spec: Spec) -> bool:
    """Whether the observation has a mask for these actions. One that does not fit raises."""
    split = jax.eval_shape(lambda: split_mask(spec.action_space, find_mask(spec.blank_obs())))
    return any(own is not None for own in split)


def rule_out(space: Choices, logits: Array, mask: Array | None) -> Array:
    """`[row, *shape, value]` logits, with no chance for what the mask or the space lacks.

    An element whose mask rules out every value, as in a last observation, may take any.
    """
    counts, most = space.nvec.ravel(), space.nvec.max()
    if mask is None and counts.min() == most:
        return logits
    allowed = jnp.ones((len(logits), counts.sum())) if mask is None else mask
    if counts.min() < most:  # values that do not exist rank below those that are ruled out
        pieces = jnp.split(allowed, np.cumsum(counts)[:-1], axis=1)
        padding = [jnp.full((len(logits), most - count), -1.0) for count in counts]
        pairs = zip(pieces, padding, strict=True)
        allowed = jnp.concatenate([a for pair in pairs for a in pair if a.size], axis=1)
    allowed = allowed.reshape(logits.shape)
    # Not -∞, which would make the entropy 0·∞.
    return jnp.where(allowed == allowed.max(-1, keepdims=True), logits, -1e30)
