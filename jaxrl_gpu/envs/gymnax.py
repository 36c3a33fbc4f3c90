"""The adapter for gymnax."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.loading import require
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.spaces import Box, Discrete

gymnax = require("gymnax", "gymnax")
_Environment, _spaces = gymnax.environments.environment.Environment, gymnax.environments.spaces


class _Gymnax(Env):
    """Uses `step_env`, which neither resets nor applies the time limit."""

    def __init__(self, env: Any, params: Any) -> None:
        if not hasattr(_Environment, "is_truncated"):
            raise UsageError(
                "This gymnax reports a time limit as a termination. Install one that does not: "
                "pip install 'gymnax>=1.1' (it needs JAX below 0.12)."
            )
        self.env, self.params = env, params
        self._own_truncation = type(env).is_truncated is not _Environment.is_truncated
        self.episode_length = None if self._own_truncation else int(params.max_steps_in_episode)
        space = env.action_space(params)
        if isinstance(space, _spaces.Discrete):
            self.action_space = Discrete(int(space.n))
        elif isinstance(space, _spaces.Box):
            self.action_space = Box(space.low, space.high, space.shape)
        else:
            raise UsageError(f"Actions must be a Box or Discrete, not a {type(space).__name__}.")

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset_env(key, self.params)
        return state, obs

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Outcome]:
        obs, state, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
        truncated = self._own_truncation and self.env.is_truncated(state, self.params)
        return state, Outcome(obs, jnp.asarray(reward), terminated, truncated)


def names() -> list[str]:
    return list(gymnax.registered_envs)


def load(name: str, options: dict[str, Any]) -> Env:
    """The options are arguments of the environment's constructor, or fields of its params."""
    try:
        env, params = gymnax.make(name)
        arguments = list(inspect.signature(type(env)).parameters)
        known = arguments + [field.name for field in dataclasses.fields(params)]
        options = {choose(f"option of gymnax/{name}", k, known): v for k, v in options.items()}
        env, params = gymnax.make(name, **{k: v for k, v in options.items() if k in arguments})
    except OSError as error:
        raise UsageError(f"gymnax/{name} could not download its data: {error}") from error
    return _Gymnax(env, params.replace(**{k: v for k, v in options.items() if k not in arguments}))


def owns(env: Any) -> bool:
    """An environment, or the `(env, params)` that `gymnax.make` returns."""
    env = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    return isinstance(getattr(env, "_env", env), _Environment)


def adapt(env: Any) -> Env:
    env, params = env if isinstance(env, tuple) else (env, env.default_params)
    if not isinstance(env, _Environment):
        raise UsageError(
            f"gymnax's {type(env).__name__} acts around an auto-reset. Pass the bare environment: "
            "observations are flattened and episodes are logged without wrappers."
        )
    return _Gymnax(env, params)
