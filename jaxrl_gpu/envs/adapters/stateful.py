"""What the adapters for Brax and for MuJoCo Playground share."""

import copy
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs.base import Adapter, Outcome
from jaxrl_gpu.envs.loading import importing_mjx
from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.kernels.jaxprs.keys import as_words
from jaxrl_gpu.spaces import Box
from jaxrl_gpu.support.trees import Key, Obs, where

with importing_mjx():
    from brax.envs import State

_HELD = "jaxrl_gpu/held"
"""The entry of `info` with the steps and the reward of the action that is being repeated."""


class StateEnv(Adapter):
    """An environment whose one `State` holds `obs`, `reward`, `done` and `metrics`, as Brax's does."""

    def __init__(self, env: Any, episode_length: int | None, action_repeat: int = 1) -> None:
        self.env, self.episode_length, self.action_repeat = env, episode_length, action_repeat
        # These tasks take actions in [-1, 1], and rescale them where their motors have other ranges.
        self.action_space = Box(-1.0, 1.0, (env.action_size,))

    def default_settings(self) -> dict[str, Any]:
        return {"action_repeat": check_int("action_repeat", self.action_repeat)}

    def with_action_repeat(self, action_repeat: int) -> Self:
        if action_repeat == self.action_repeat:
            return self
        other = copy.copy(self)
        other.action_repeat = action_repeat
        return other

    def auto_reset_info(self, state: State, rng: jax.Array) -> dict[str, Any]:
        """What the library's auto-reset wrapper adds to `info`."""
        return {"first_pipeline_state": state.pipeline_state, "first_obs": state.obs}

    def reset(self, key: Key) -> tuple[State, Obs]:
        rng = as_words(key)  # both libraries hand out the keys of `PRNGKey`
        state = jax.tree.map(jnp.asarray, self.env.reset(rng))
        zero = jnp.zeros(())
        sums = dict.fromkeys(("sum_reward", "length", *_scalars(state.metrics)), zero)
        counted: dict[str, object] = dict.fromkeys(("steps", "truncation", "episode_done"), zero)
        counted |= {"episode_metrics": sums, _HELD: (jnp.int32(0), zero)}
        info = state.info | counted | self.auto_reset_info(state, rng)
        return state.replace(info=info), state.obs

    def step(self, key: Key, state: State, action: jax.Array) -> tuple[State, Outcome]:
        # These environments write into the state's dictionaries, so they get copies.
        given = jax.tree.map(lambda leaf: leaf, state).replace(done=jnp.zeros_like(state.done))
        after = self.env.step(given, action)
        metrics = _scalars(after.metrics)
        outcome = Outcome(after.obs, after.reward, jnp.asarray(after.done) != 0, metrics=metrics)
        after = after.replace(
            reward=_like(state.reward, after.reward).reshape(state.reward.shape),
            done=_like(state.done, after.done).reshape(state.done.shape),
            metrics={k: _like(v, after.metrics.get(k, v)) for k, v in state.metrics.items()},
            info=state.info | after.info,
        )
        return self._counted(after), outcome

    def _counted(self, state: State) -> State:
        """Advances `EpisodeWrapper`'s counters in `info`, once per action. Unless read, they cost nothing."""
        info, repeat = state.info, self.action_repeat
        steps, reward = info[_HELD] if repeat > 1 else (0, 0)
        steps, reward = steps + 1, reward + state.reward.sum().astype(float)
        added = _scalars(state.metrics) | {"sum_reward": reward, "length": repeat, "reward": 0}
        sums = {k: _like(v, v + added.get(k, 0)) for k, v in info["episode_metrics"].items()}
        moved = {"steps": info["steps"] + repeat, "episode_metrics": sums}
        if repeat == 1:
            return state.replace(info=info | moved)
        moved[_HELD] = jnp.int32(0), jnp.zeros(())
        waiting = {name: info[name] for name in moved} | {_HELD: (steps, reward)}
        last = jnp.equal(steps, repeat)
        summed = jnp.where(last, _like(state.reward, reward), state.reward)
        return state.replace(info=info | where(last, moved, waiting), reward=summed)


def _scalars(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if np.ndim(value) == 0}


def _like(before: Any, value: Any) -> Any:
    """`value` in the dtype of `before`, which steps may change. Only an integer becomes a float."""
    if not isinstance(before, jax.Array):
        return before
    value = jnp.asarray(value)
    widens = jnp.issubdtype(value.dtype, jnp.floating) and jnp.issubdtype(before.dtype, jnp.integer)
    return value if widens else value.astype(before.dtype)


def unwrap(env: Any, replaced: tuple[type, ...], refused: type) -> tuple[Any, dict[str, int]]:
    """`env` without the wrappers whose job `Vectorize` does, and the settings that they had."""
    settings: dict[str, int] = {}
    while type(env) in replaced:
        settings |= {k: v for k, v in vars(env).items() if k in ("episode_length", "action_repeat")}
        env = env.env
    inner = env
    while inner is not None:
        if isinstance(inner, (*replaced, refused)):
            raise UsageError(
                f"This environment contains a {type(inner).__name__} that cannot be taken off. "
                "Pass one without training wrappers."
            )
        inner = getattr(inner, "__dict__", {}).get("env")
    return env, settings
