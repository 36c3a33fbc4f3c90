"""The adapter for EnvPool, which resets an environment in the step after its episode ends."""

import functools
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs.host.base import HostStep, HostTask, Simulator, finite_rows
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

    def step(self, action: Action) -> HostStep:
        obs, reward, terminated, truncated, info = self._pool.step(self._action(action))
        values = self._obs(obs), reward.astype(np.float32), terminated, truncated
        next_obs, reward, terminated, truncated = self._ordered(values, info)
        length, self._resetting = (~self._resetting).astype(np.int32), terminated | truncated
        obs, (finite, _) = next_obs, finite_rows(np, (next_obs, reward))
        if len(rows := np.flatnonzero(~finite).astype(np.int32)):
            obs, (fresh, info) = jax.tree.map(np.copy, obs), self._pool.reset(rows)
            fresh = jax.tree.leaves(self._obs(fresh))
            for old, new in zip(jax.tree.leaves(obs), fresh, strict=True):
                old[info["env_id"]] = new
            self._resetting[rows] = False
        return HostStep(obs, next_obs, reward, terminated, truncated, length)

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


def load(name: str, options: Options) -> HostTask:
    """The options are entries of the task's config, such as `num_threads`."""
    try:
        with quiet():
            known = [k for k in envpool.make_spec(name).config._fields if k not in _OURS]
            options = {choose(f"option of envpool/{name}", k, known): v for k, v in options.items()}
            spec = envpool.make_spec(name, **options)
            obs, action = spec.gymnasium_observation_space, spec.gymnasium_action_space
            spaces = conversion.described(obs, action)
    except (TypeError, ImportError, RuntimeError) as error:
        raise UsageError(f"EnvPool cannot build '{name}' with {options}: {error}") from error
    opener, limit = functools.partial(_Pool, name, options), spec.config.max_episode_steps
    return HostTask(name, opener, episode_length=limit, can_repeat=False, **spaces)
