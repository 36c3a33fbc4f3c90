"""The adapter for gymnax."""

import dataclasses
import inspect
from typing import Any

import jax.numpy as jnp

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.loading import Options, needs
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.spaces import Box, Dict, Discrete, Space, Tuple
from jaxrl_gpu.support.trees import Action, Key, Obs, where

with needs("gymnax"):
    import gymnax
    from gymnax.environments import spaces
    from gymnax.environments.environment import Environment, EnvParams, EnvState


class _Gymnax(Env):
    """Uses `step_env`, which neither resets nor applies the time limit."""

    def __init__(self, env: Environment, params: EnvParams) -> None:
        if not hasattr(Environment, "is_truncated"):
            raise UsageError(
                "This gymnax reports a time limit as a termination. Install one that does not: "
                "pip install 'gymnax>=1.1' (it needs JAX below 0.12)."
            )
        self.env, self.params = env, params
        self._own_truncation = type(_bare(env)).is_truncated is not Environment.is_truncated
        self.episode_length = None if self._own_truncation else int(params.max_steps_in_episode)
        self._space = env.action_space(params)
        self.action_space = _converted(self._space)

    def reset(self, key: Key) -> tuple[EnvState, Obs]:
        obs, state = self.env.reset_env(key, self.params)
        return state, obs

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, Outcome]:
        action = _typed(self._space, action)
        obs, state, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
        truncated = self._own_truncation and self.env.is_truncated(state, self.params)
        return state, Outcome(obs, jnp.asarray(reward), terminated, truncated)


class _AutoResetting(_Gymnax):
    """Uses `step`, where a wrapper or a subclass overrides it. Every step then computes a reset."""

    def reset(self, key: Key) -> tuple[EnvState, Obs]:
        obs, state = self.env.reset(key, self.params)
        return state, obs

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, Outcome]:
        result = self.env.step(key, state, _typed(self._space, action), self.params)
        obs, state, reward, terminated, truncated, info = result
        last = where(jnp.logical_or(terminated, truncated), info["final_observation"], obs)
        return state, Outcome(last, reward, terminated, truncated)


def _converted(space: spaces.Space) -> Space:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box):
        return Box(space.low, space.high, space.shape)
    if isinstance(space, spaces.Dict):
        return Dict({name: _converted(part) for name, part in space.spaces.items()})
    if isinstance(space, spaces.Tuple):
        return Tuple(list(map(_converted, space.spaces)))
    raise UsageError(f"Actions must be a Box, Discrete, Dict or Tuple, not {type(space).__name__}.")


def _typed(space: spaces.Space, action: Any) -> Action:
    """`action` with each discrete part in its space's dtype."""
    if isinstance(space, spaces.Dict):
        return {name: _typed(part, action[name]) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_typed, space.spaces, action))
    return jnp.asarray(action, space.dtype) if isinstance(space, spaces.Discrete) else action


def _is_theirs(wrapper: object) -> bool:
    return type(wrapper).__module__.startswith("gymnax.")


def _bare(env: object) -> Any:
    return _bare(vars(env)["_env"]) if "_env" in getattr(env, "__dict__", ()) else env


def names() -> list[str]:
    return list(gymnax.registered_envs)


def load(name: str, options: Options) -> Env:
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


def owns(env: object) -> bool:
    """Whether `env` is gymnax's, alone or in the `(env, params)` that `gymnax.make` returns."""
    env = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    return isinstance(_bare(env), Environment)


def adapt(env: Any) -> Env:
    env, params = env if isinstance(env, tuple) else (env, env.default_params)
    while type(env).__name__ in ("LogWrapper", "LegacyStepAPIWrapper") and _is_theirs(env):
        env = env._env  # episodes are logged anyway
    layer = env
    while layer is not _bare(env):
        if not _is_theirs(layer):
            raise UsageError(
                f"{type(layer).__name__} wraps gymnax's auto-reset, so its state would be "
                "reset with every episode here. Pass the bare environment."
            )
        layer = layer._env
    plain = all(getattr(type(env), m, None) is getattr(Environment, m) for m in ("reset", "step"))
    return (_Gymnax if plain else _AutoResetting)(env, params)
