"""What the adapters for Brax and for MuJoCo Playground share."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import Box


class StateEnv(Env):
    """An environment whose one `State` holds `obs`, `reward`, `done` and `metrics`, as Brax's does."""

    def __init__(self, env: Any, episode_length: int | None, action_repeat: int = 1) -> None:
        self.env, self.episode_length, self.action_repeat = env, episode_length, action_repeat
        # These tasks take actions in [-1, 1], and rescale them where their motors have other ranges.
        self.action_space = Box(-1.0, 1.0, (env.action_size,))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state = jax.tree.map(jnp.asarray, self.env.reset(key))
        return state, state.obs

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Outcome]:
        # These environments write into the state's dictionaries, so they get copies.
        after = self.env.step(jax.tree.map(lambda leaf: leaf, state), action)
        metrics = {name: value for name, value in after.metrics.items() if np.ndim(value) == 0}
        outcome = Outcome(after.obs, after.reward, jnp.asarray(after.done) != 0, False, metrics)
        # They also change types from step to step. None of these is read by the next.
        after = after.replace(
            reward=jnp.asarray(after.reward, state.reward.dtype).reshape(state.reward.shape),
            done=jnp.asarray(after.done, state.done.dtype).reshape(state.done.shape),
            metrics={
                k: jnp.asarray(after.metrics.get(k, v), v.dtype) if isinstance(v, jax.Array) else v
                for k, v in state.metrics.items()
            },
        )
        return after, outcome


def unwrap(
    env: Any, replaced: tuple[type, ...], refused: tuple[type, ...]
) -> tuple[Any, dict[str, int]]:
    """`env` without the wrappers whose job `Vectorize` does, and the settings that they had."""
    settings: dict[str, int] = {}
    while type(env) in replaced:
        settings |= {k: v for k, v in vars(env).items() if k in ("episode_length", "action_repeat")}
        env = env.env
    inner = env
    while inner is not None:
        if isinstance(inner, replaced + refused):
            raise UsageError(
                f"This environment contains a {type(inner).__name__} that cannot be taken off. "
                "Pass one without training wrappers."
            )
        inner = getattr(inner, "__dict__", {}).get("env")
    return env, settings
