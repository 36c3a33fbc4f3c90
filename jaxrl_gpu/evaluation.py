"""Whole episodes of a deterministic policy."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_gpu.envs.vectorize import Vectorize
from jaxrl_gpu.errors import whole
from jaxrl_gpu.kernels.keys import typed_key
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.trees import where

ENDLESS = 100_000
"""Without a time limit, an episode is cut off after this many steps and counts as it stands."""


class Evaluation(NamedTuple):
    """One entry per episode. Leave out those that are not `valid`: their physics diverged."""

    returns: jax.Array
    lengths: jax.Array
    metrics: dict[str, jax.Array]
    valid: jax.Array


@functools.partial(jax.jit, static_argnames=("envs", "episodes_per_env"))
def evaluate(
    policy: Policy, envs: Vectorize, key: jax.Array, episodes_per_env: int = 1
) -> Evaluation:
    """Plays a fixed number of whole episodes in every environment, so short ones get no more say."""
    quota, size = whole("episodes_per_env", episodes_per_env), envs.num_envs
    key, reset_key = jax.random.split(typed_key(key))
    state, obs = envs.reset(reset_key)

    def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        steps, state, obs, carry, played, results = loop
        carry, action = policy.step(carry, obs)
        state, transition = envs.step(jax.random.fold_in(key, steps), state, action)
        carry = where(transition.done, policy.initial_carry(size), carry)
        latest = Evaluation(*transition.episode, transition.valid)
        running = played == jnp.arange(quota)[:, None]
        results = jax.tree.map(lambda new, old: jnp.where(running, new, old), latest, results)
        return steps + 1, state, transition.obs, carry, played + transition.done, results

    limit = min(quota * (envs.env.episode_length or ENDLESS), 2**31 - 1)
    empty = Evaluation(*state.episode, jnp.zeros(size, bool))
    results = jax.tree.map(lambda a: jnp.zeros((quota, size), a.dtype), empty)
    start = 0, state, obs, policy.initial_carry(size), jnp.zeros(size, jnp.int32), results
    end = jax.lax.while_loop(lambda loop: (loop[4] < quota).any() & (loop[0] < limit), step, start)
    return jax.tree.map(jnp.ravel, end[-1])
