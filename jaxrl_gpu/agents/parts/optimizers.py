"""Gradient steps, through optax."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import optax
from jax import Array

Weights = TypeVar("Weights", bound=optax.Params)

Optimizer = Callable[[optax.ScalarOrSchedule], optax.GradientTransformation]
"""From a learning rate to a transformation, as `optax.adamw` is."""


def adam(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """optax's Adam. `eps_root` keeps derivatives through an update finite where a gradient is 0."""
    return optax.adam(learning_rate, eps_root=1e-16)


def descend(
    optimizer: optax.GradientTransformation, grads: Weights, params: Weights, state: optax.OptState
) -> tuple[Weights, optax.OptState]:
    """The weights and the optimiser's state after one step."""
    steps, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, steps), state  # type: ignore[return-value]


def clip_gradients(grads: Weights, max_norm: float) -> Weights:
    """Scales `grads` down to a global norm of `max_norm`, if theirs is larger."""
    # As one vector, since a GPU would launch a reduction for each array.
    clip = optax.flatten(optax.clip_by_global_norm(max_norm))
    return clip.update(grads, optax.EmptyState())[0]  # type: ignore[return-value]


def adapt_to_kl(factor: Array, kl: Array, target_kl: float) -> Array:
    """A learning rate's factor, after an update that moved the policy by `kl`."""
    error = kl / target_kl
    change = jnp.where(error > 2, 1 / 1.5, jnp.where(error < 0.5, 1.5, 1))
    return jnp.clip(factor * change, 0.01, 10)
