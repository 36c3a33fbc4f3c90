"""Returns and advantages."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.agents.base import Rollout
from jaxrl_gpu.control import by_platform
from jaxrl_gpu.replay import Sample
from jaxrl_gpu.trees import T, merge_leading, take

_STEPS_PER_LAUNCH = 16


def td_target(batch: Sample, next_value: Array) -> Array:
    """r + γ·V(next_obs)·(not terminated), with as many rewards and factors of γ as `batch` spans."""
    chex.assert_equal_shape([batch.reward, next_value])
    return batch.reward + batch.discount * next_value


def gae(
    rollout: Rollout, value: Array, next_value: Array, gamma: float, gae_lambda: float
) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016), over `[time, env]` arrays.

        δ[t] = r[t] + γ·V(next_obs[t])·(not terminated[t]) - V(obs[t])
        A[t] = δ[t] + γ·λ·A[t + 1]·(the episode goes on)

    A row that is not valid has advantage 0, so the row before it relies on its own bootstrap.
    """
    chex.assert_equal_shape([rollout.reward, value, next_value])
    delta = rollout.reward + gamma * jnp.where(rollout.terminated, 0, next_value) - value

    def back(later: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        delta, done, valid = row
        advantage = jnp.where(valid, delta + gamma * gae_lambda * jnp.where(done, 0, later), 0)
        return advantage, advantage

    rows = delta, rollout.terminated | rollout.truncated, rollout.valid
    scan = functools.partial(jax.lax.scan, back, jnp.zeros_like(delta[0]), rows, reverse=True)
    return by_platform(gpu=lambda: scan(unroll=_STEPS_PER_LAUNCH), other=scan)[1]


def next_values(critic: Callable[[T], Array], value: Array, inputs: T, truncated: Array) -> Array:
    """`critic(inputs[t])` for the next observations `inputs`, given `value` of the observations.

    Within an episode that is `value[t + 1]`, and after a termination nobody reads it. So the critic
    need only run for the last row and for truncations, on one row of each environment at a time.
    A GPU runs it for every row, since the host would have to count the truncations.
    """
    envs = jnp.arange(value.shape[1])

    def fill(so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        result, missing = so_far
        rows = jnp.argmax(missing, axis=0), envs
        found = jnp.where(missing[rows], critic(take(inputs, rows)), result[rows])
        return result.at[rows].set(found), missing.at[rows].set(False)

    def where_needed() -> Array:
        start = jnp.roll(value, -1, axis=0), truncated.at[-1].set(True)
        return jax.lax.while_loop(lambda so_far: jnp.any(so_far[1]), fill, start)[0]

    def everywhere() -> Array:
        return critic(merge_leading(inputs)).reshape(value.shape)

    return by_platform(gpu=everywhere, other=where_needed)
