"""The choice between a batch of JAX environments and a simulator on the host."""

from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs import Transition, Vectorize
from jaxrl_gpu.envs.episodes import EnvState
from jaxrl_gpu.envs.host.base import AnyTask, HostTask, HostVectorize
from jaxrl_gpu.support.trees import Action, Obs

Envs = Vectorize | HostVectorize

MAX_SIMULATORS = 16  # the most simulators that an evaluation opens


def vectorize(task: AnyTask, num_envs: int) -> Envs:
    """A batch of either kind. Building it compiles nothing and opens no simulator."""
    if isinstance(task, HostTask):
        return HostVectorize(task, num_envs)
    return Vectorize(task, num_envs)


def for_episodes(task: AnyTask, episodes: int, max_simulators: int = MAX_SIMULATORS) -> Envs:
    """A batch for that many episodes: one JAX environment each, or a few simulators to share them."""
    if not isinstance(task, HostTask):
        return Vectorize(task, episodes)
    divisors = [size for size in range(1, max_simulators + 1) if episodes % size == 0]
    return HostVectorize(task, task.num_envs or divisors[-1])


def for_python_loop(envs: Envs, device: jax.Device) -> "OnDevice | HostVectorize":
    return envs if isinstance(envs, HostVectorize) else OnDevice(envs, device)


class OnDevice:
    """JAX environments on a device of their own, behind the interface of `HostVectorize`."""

    restorable = True

    def __init__(self, envs: Vectorize, device: jax.Device) -> None:
        self._envs, self._device = envs, device
        self.env, self.num_envs = envs.env, envs.num_envs
        self.values = envs.values  # the adjustable values to step with
        self._reset, self._step = jax.jit(envs.reset), jax.jit(envs.step)

    def describe_stepping(self) -> str:
        with jax.default_device(self._device):
            return f"{self._envs.describe_stepping()}, on {self._device} apart from the agent"

    def reset(self, key: np.ndarray, step: int = 0, stagger: bool = False) -> tuple[EnvState, Obs]:
        """`step` is unused, since a resumed run restores these environments from its checkpoint."""
        with jax.default_device(self._device):
            state, obs = self._reset(jax.device_put(key, self._device), self.values)
            if stagger:
                state = jax.device_put(self._envs.stagger(state), self._device)
        return state, jax.device_get(obs)

    def step(self, key: Any, state: EnvState, action: Action) -> tuple[EnvState, Transition]:
        with jax.default_device(self._device):
            action = jax.tree.map(np.asarray, action)
            state, transition = self._step(key, state, action, self.values)
        return state, jax.tree.map(np.asarray, transition)

    def close(self) -> None:
        pass
