"""The adapter for Brax."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.loading import build, quiet, spell
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.spaces import Box

with quiet():
    import mujoco
    from brax import envs as brax_envs
    from brax.envs.wrappers import training

BACKENDS = ("spring", "positional", "generalized", "mjx")

_REPLACED_WRAPPERS = (
    training.VmapWrapper,
    training.EpisodeWrapper,
    training.AutoResetWrapper,
    training.EvalWrapper,
)


class StateEnv(Env):
    """An environment whose one `State` holds `obs`, `reward`, `done` and `metrics`, as Brax's does."""

    def __init__(self, env: Any, action_space: Box, episode_length: int | None) -> None:
        self.env, self.action_space, self.episode_length = env, action_space, episode_length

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


def names() -> list[str]:
    return sorted(brax_envs._envs)


def _spelled(name: str, options: dict[str, Any]) -> dict[str, Any]:
    options = spell(brax_envs._envs[name], options, f"brax/{name}")
    if "backend" in options:
        options["backend"] = choose("Brax back end", options["backend"], BACKENDS)
    return options


def load(name: str, options: dict[str, Any]) -> Env:
    options = _spelled(name, options)
    # MuJoCo's remarks on Brax's own models would go to the terminal and to ./MUJOCO_LOG.TXT.
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        with quiet():
            env = build(brax_envs._envs[name], options, f"brax/{name}")
    except UsageError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise UsageError(f"Brax cannot build '{name}' with {options}: {error}") from error
    finally:
        mujoco.set_mju_user_warning(handler)
    return adapt(env)[0]


def is_checked(name: str, options: dict[str, Any]) -> bool:
    options = _spelled(name, options)
    ours = brax_envs._envs[name].__module__.startswith("brax.")
    return (
        ours
        and name == "ant"
        and set(options) == {"backend"}
        and options["backend"] != "generalized"
    )


def owns(env: Any) -> bool:
    return isinstance(env, brax_envs.Env)


def adapt(env: Any) -> tuple[Env, dict[str, Any]]:
    """Takes off Brax's training wrappers, and returns their settings too. `env` is not changed."""
    settings: dict[str, Any] = {}
    while type(env) in _REPLACED_WRAPPERS:
        if isinstance(env, training.EpisodeWrapper):
            settings = {"episode_length": env.episode_length, "action_repeat": env.action_repeat}
        env = env.env
    inner = env
    while isinstance(inner, brax_envs.Wrapper):
        if isinstance(inner, (*_REPLACED_WRAPPERS, training.DomainRandomizationVmapWrapper)):
            raise UsageError(
                f"This Brax environment contains a {type(inner).__name__} that cannot be taken "
                "off. Pass one without training wrappers, as brax.envs.get_environment returns it."
            )
        inner = inner.env
    # Brax's tasks take actions in [-1, 1], and rescale them where their motors have other ranges.
    return StateEnv(env, Box(-1.0, 1.0, (env.action_size,)), 1000), settings
