"""The adapter for EnvPool, which resets an environment in the step after its episode ends."""

import functools
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs.episodes import DIVERGED
from jaxrl_gpu.envs.host.base import HostTask, Simulator, Step
from jaxrl_gpu.envs.loading import Options, needs, quiet
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.support.trees import Action, Obs, T

with needs("envpool"):
    import envpool

from jaxrl_gpu.envs.host import conversion

_OURS = "num_envs", "batch_size", "seed"


class _Pool(Simulator):
    def __init__(self, name: str, options: Options, task: HostTask, num_envs: int) -> None:
        options = options | {"num_envs": num_envs, "max_episode_steps": task.episode_length}
        self._make = functools.partial(envpool.make_gymnasium, name, **options)
        self._pool: Any = None

    def reset(self, seeds: list[int]) -> Obs:
        self.close()  # a pool takes its seeds only as it is built
        with quiet():
            self._pool = self._make(seed=seeds)
            self._obs = functools.partial(conversion.observations, self._pool.observation_space)
            self._action = functools.partial(conversion.actions, self._pool.action_space)
        self._resetting = np.zeros(len(seeds), bool)
        obs, info = self._pool.reset()
        return self._ordered(self._obs(obs), info)

    def step(self, action: Action) -> Step:
        obs, reward, terminated, truncated, info = self._pool.step(self._action(action))
        values = self._obs(obs), reward.astype(np.float32), terminated, truncated
        next_obs, reward, terminated, truncated = self._ordered(values, info)
        length, self._resetting = (~self._resetting).astype(np.int32), terminated | truncated
        leaves = jax.tree.leaves((next_obs, reward))
        fine = np.all([(abs(a) < DIVERGED).reshape(len(a), -1).all(1) for a in leaves], axis=0)
        obs = next_obs
        if len(rows := np.flatnonzero(~fine).astype(np.int32)):
            obs, (fresh, info) = jax.tree.map(np.copy, obs), self._pool.reset(rows)
            fresh = jax.tree.leaves(self._obs(fresh))
            for old, new in zip(jax.tree.leaves(obs), fresh, strict=True):
                old[info["env_id"]] = new
            self._resetting[rows] = False
        return Step(obs, next_obs, reward, terminated, truncated, length)

    @staticmethod
    def _ordered(tree: T, info: dict[str, np.ndarray]) -> T:
        order = np.argsort(info["env_id"])
        return jax.tree.map(lambda a: a[order], tree)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()


def names() -> list[str]:
    return envpool.list_all_envs()


class _PoolTask(HostTask):
    def check(self, num_envs: int) -> None:
        if self.action_repeat > 1:
            raise UsageError("EnvPool repeats actions itself. Use its option frame_skip.")


def load(name: str, options: Options) -> HostTask:
    """The options are entries of the task's config, such as `num_threads`."""
    try:
        with quiet():
            known = [k for k in envpool.make_spec(name).config._fields if k not in _OURS]
            options = {choose(f"option of envpool/{name}", k, known): v for k, v in options.items()}
            spec = envpool.make_spec(name, **options)
            spaces = conversion.described(
                spec.gymnasium_observation_space, spec.gymnasium_action_space
            )
    except (TypeError, ImportError, RuntimeError) as error:
        raise UsageError(f"EnvPool cannot build '{name}' with {options}: {error}") from error
    opener = functools.partial(_Pool, name, options)
    return _PoolTask(name, opener, episode_length=spec.config.max_episode_steps, **spaces)
