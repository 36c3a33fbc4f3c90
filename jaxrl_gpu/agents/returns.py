"""Returns and advantages over `[time, env]` arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_gpu.trees import take

Array = jax.Array


def gae(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016).

        δ[t] = r[t] + γ·V(next_obs[t])·(not terminated[t]) - V(obs[t])
        A[t] = δ[t] + γ·λ·A[t + 1]·(the episode goes on)

    A row that is not valid has advantage 0, so the row before it relies on its own bootstrap.
    """
    delta = reward + gamma * jnp.where(terminated, 0, next_value) - value

    def back(later: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        delta, done, valid = row
        advantage = jnp.where(valid, delta + gamma * gae_lambda * jnp.where(done, 0, later), 0)
        return advantage, advantage

    rows = delta, terminated | truncated, valid
    return jax.lax.scan(back, jnp.zeros_like(delta[0]), rows, reverse=True)[1]


def next_values(
    critic: Callable[[Any], Array], value: Array, inputs: Any, truncated: Array
) -> Array:
    """`critic(inputs[t])` for the next observations `inputs`, given `value` of the observations.

    Within an episode that is `value[t + 1]`, and after a termination nobody reads it. The critic
    runs only for the last row and for truncations, on one row of each environment at a time.
    """
    envs = jnp.arange(value.shape[1])

    def fill(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        result, missing = carry
        rows = jnp.argmax(missing, axis=0), envs
        found = jnp.where(missing[rows], critic(take(inputs, rows)), result[rows])
        return result.at[rows].set(found), missing.at[rows].set(False)

    start = jnp.roll(value, -1, axis=0), truncated.at[-1].set(True)
    return jax.lax.while_loop(lambda carry: carry[1].any(), fill, start)[0]
