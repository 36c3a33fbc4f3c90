"""Loss terms. Each gives one value per row, and leaves the mean to the caller."""

import chex
import jax.numpy as jnp
from jax import Array


def clipped_surrogate(ratio: Array, advantage: Array, clip: float) -> Array:
    """-min(ρ·A, clip(ρ, 1 - ε, 1 + ε)·A), where ρ = π(a|s) / π_old(a|s) (Schulman et al., 2017)."""
    chex.assert_equal_shape([ratio, advantage])
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def approximate_kl(log_ratio: Array) -> Array:
    """ρ - 1 - log ρ. It is never negative, and its mean under π_old is KL(π_old ‖ π)."""
    return jnp.exp(log_ratio) - 1 - log_ratio


def squared_error(prediction: Array, target: Array) -> Array:
    """(prediction - target)², for a `[row]` target. Several critics may lie along a first axis."""
    chex.assert_shape(prediction, (..., *target.shape))  # [row, 1] would broadcast to a square
    chex.assert_rank(target, 1)
    return (prediction - target) ** 2


def clipped_error(prediction: Array, before: Array, target: Array, clip: float) -> Array:
    """PPO's clipped value loss: max((V - target)², (clip(V, before - ε, before + ε) - target)²)."""
    clipped = jnp.clip(prediction, before - clip, before + clip)
    return jnp.maximum(squared_error(prediction, target), squared_error(clipped, target))
