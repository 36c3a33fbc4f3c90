"""The adapter for EnvPool, which resets an environment in the step after its episode ends."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs.episodes import DIVERGED
from jaxrl_gpu.envs.host.base import HostTask, Simulator, Step
from jaxrl_gpu.envs.loading import quiet, require
from jaxrl_gpu.errors import UsageError, choose

envpool = require("envpool", "envpool")

from jaxrl_gpu.envs.host import conversion  # noqa: E402  (after the message for a missing extra)


class _Pool(Simulator):
    def __init__(self, name: str, options: dict[str, Any], task: HostTask, num_envs: int) -> None:
        self._make = functools.partial(
            envpool.make_gymnasium,
            name,
            num_envs=num_envs,
            max_episode_steps=task.episode_length,
            **options,
        )
        self._pool: Any = None

    def reset(self, seeds: list[int]) -> Any:
        self.close()  # a pool takes its seeds only as it is built
        with quiet():
            self._pool = self._make(seed=seeds)
            self._spaces = self._pool.observation_space, self._pool.action_space
        self._resetting = np.zeros(len(seeds), bool)
        obs, info = self._pool.reset()
        return self._ordered(conversion.observations(self._spaces[0], obs), info)

    def step(self, action: jax.Array) -> Step:
        obs, reward, *endings, info = self._pool.step(conversion.actions(self._spaces[1], action))
        values = conversion.observations(self._spaces[0], obs), np.float32(reward), *endings
        next_obs, reward, terminated, truncated = self._ordered(values, info)
        length, self._resetting = np.int32(~self._resetting), terminated | truncated
        leaves = jax.tree.leaves((next_obs, reward))
        fine = np.all([(abs(a) < DIVERGED).reshape(len(a), -1).all(1) for a in leaves], axis=0)
        obs = next_obs
        if len(rows := np.flatnonzero(~fine).astype(np.int32)):
            obs, (fresh, info) = jax.tree.map(np.copy, obs), self._pool.reset(rows)
            fresh = jax.tree.leaves(conversion.observations(self._spaces[0], fresh))
            for old, new in zip(jax.tree.leaves(obs), fresh, strict=True):
                old[info["env_id"]] = new
            self._resetting[rows] = False
        return Step(obs, next_obs, reward, terminated, truncated, length)

    @staticmethod
    def _ordered(tree: Any, info: dict[str, Any]) -> Any:
        order = np.argsort(info["env_id"])
        return jax.tree.map(lambda a: a[order], tree)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()


def names() -> list[str]:
    return envpool.list_all_envs()


def _open(name: str, options: dict[str, Any], task: HostTask, num_envs: int) -> Simulator:
    return _Pool(name, options, task, num_envs)


class _PoolTask(HostTask):
    def check(self, num_envs: int) -> None:
        if self.action_repeat > 1:
            raise UsageError("EnvPool repeats actions itself. Use its option frame_skip.")


def load(name: str, options: dict[str, Any]) -> HostTask:
    """The options are entries of the task's config, such as `num_threads`."""
    try:
        with quiet():
            known = set(envpool.make_spec(name).config._fields) - {"num_envs", "batch_size", "seed"}
            options = {
                choose(f"option of envpool/{name}", k, sorted(known)): v for k, v in options.items()
            }
            spec = envpool.make_spec(name, **options)
            obs = conversion.obs_shape(spec.gymnasium_observation_space)
            space = conversion.action_space(spec.gymnasium_action_space)
    except (TypeError, ImportError, RuntimeError) as error:
        raise UsageError(f"EnvPool cannot build '{name}' with {options}: {error}") from error
    options.pop("max_episode_steps", None)
    opener = functools.partial(_open, name, options)
    return _PoolTask(name, opener, obs, space, spec.config.max_episode_steps)


def owns(env: Any) -> bool:
    return False
