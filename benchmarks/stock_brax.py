"""A policy's return in unmodified Brax, without our adapter or vectoriser."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import brax_peer


def mean_return(policy: Callable[[Any], Any], episodes: int = 64) -> float:
    env = brax_peer.environment("ant", "spring")

    def episode(key: jax.Array) -> jax.Array:
        def step(carry: tuple[Any, jax.Array], _: None) -> tuple[tuple[Any, jax.Array], jax.Array]:
            state, alive = env.step(carry[0], policy(carry[0].obs)), carry[1]
            return (state, alive & (state.done == 0)), jnp.where(alive, state.reward, 0)

        return jax.lax.scan(step, (env.reset(key), jnp.array(True)), length=1000)[1].sum()

    return float(
        jax.jit(jax.vmap(episode))(jax.random.split(jax.random.PRNGKey(7), episodes)).mean()
    )
