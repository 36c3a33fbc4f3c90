"""Our environments, and batched torch simulators, as a Stable-Baselines3 `VecEnv`."""

import time
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs import Transition, make
from jaxrl_gpu.envs.loading import needs
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import Box, Choices, Discrete, MultiBinary, MultiDiscrete, Space, shapes_in
from jaxrl_gpu.support.trees import Obs, where

with needs("sb3"):
    from stable_baselines3.common.vec_env import VecEnv

from jaxrl_gpu.envs.host import tensors
from jaxrl_gpu.envs.host.base import HostTask, HostVectorize
from jaxrl_gpu.interop import gymnasium as bridge
from jaxrl_gpu.interop.stepper import Device, Stepper, choose_device

_Indices = int | Iterable[int] | None
_WIDEST_ACTION = 100.0  # Stable-Baselines3 refuses infinite bounds, so they become this


def _offered(space: Space) -> Space:
    """The nearest space that SB3's algorithms can act in: finite, flat, and counted from 0."""
    if isinstance(space, Box):
        low = np.nan_to_num(space.low, neginf=-_WIDEST_ACTION)
        return Box(low, np.nan_to_num(space.high, posinf=_WIDEST_ACTION), exact=True)
    if isinstance(space, MultiBinary):
        return MultiBinary(space.nvec.size)
    if isinstance(space, Choices):
        return MultiDiscrete(space.nvec.ravel()) if space.shape else Discrete(int(space.nvec))
    raise UsageError(
        f"Stable-Baselines3 cannot act in {space}. Train it with jaxrl_gpu.agents.PPO, or give the "
        "environment one Box or MultiDiscrete."
    )


class _TorchStepper:
    """A torch simulator behind the interface of `Stepper`."""

    def __init__(self, task: HostTask, num_envs: int) -> None:
        self.task, self.envs = task, HostVectorize(task, num_envs)

    def reset(self, random: list[np.random.Generator]) -> Obs:
        self._state, self._obs = self.envs.reset(random[0].integers(2**32, size=2, dtype=np.uint32))
        return jax.device_get(self._obs)

    def step(self, action: np.ndarray) -> Transition:
        sent = jnp.array(action, shapes_in(self.task.action_space).dtype)
        self._state, t = self.envs.step(np.zeros(2, np.uint32), self._state, sent)
        # Where the last observation is unknown, the one before it is the nearest to bootstrap from.
        t, self._obs = t._replace(next_obs=where(t.valid, t.next_obs, self._obs)), t.obs
        return jax.device_get(t)


class SB3VecEnv(VecEnv):
    """Resets in the same step. An episode's last `info` has "terminal_observation" and "episode".

    The instances are one batch, not separate objects, so `get_attr` and `env_method` ask this
    object and then the environment, and repeat the answer for each index.

    Args:
        env: Anything that `make` takes, with `options` for it; or a simulator in Isaac Lab's
            convention, for which `num_envs` can be left out.
        device: Where it steps. None: the CPU for one environment, else JAX's default device.
    """

    def __init__(
        self,
        env: object,
        num_envs: int | None = None,
        *,
        device: Device = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        with jax.default_device(device := choose_device(device, num_envs)):
            task, self.render_mode = make(env, **options), render_mode
        self._stepper: Any
        if isinstance(task, HostTask) and tensors.owns(task.built):
            self._stepper = _TorchStepper(task, num_envs or task.num_envs or 0)
            self._inner = task.built
            if render_mode is not None:
                raise UsageError("A torch simulator draws itself. Leave render_mode at None.")
        else:
            self._stepper = Stepper(task, num_envs, "SameStep", device, in_numpy=True)  # type: ignore[arg-type]
            self._inner = task.env
            metadata = bridge.metadata(self._stepper, render_mode)
        envs, space = self._stepper.envs, _offered(task.action_space)
        observed = bridge.observation_space(envs.obs_shape)
        super().__init__(envs.num_envs, observed, bridge.action_space(space))
        if render_mode is not None:
            self.metadata["render_fps"] = metadata["render_fps"]
        self._random, self._started = np.random.default_rng(), time.monotonic()

    def reset(self) -> Obs:
        # SB3 counts up from one seed. Using only the first keeps neighbouring seeds apart.
        if self._seeds[0] is not None:
            self._random = np.random.default_rng(self._seeds[0])
        self._reset_seeds()
        self._reset_options()
        return bridge.plain(self._stepper.reset([self._random]), np.array)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions, space = np.array(actions), self._stepper.task.action_space
        if isinstance(space, Choices):
            self._actions = self._actions.reshape(-1, *space.shape) + space.start

    def step_wait(self) -> tuple[Obs, np.ndarray, np.ndarray, list[bridge.Info]]:
        t = self._stepper.step(self._actions)
        infos: list[bridge.Info] = [{"TimeLimit.truncated": cut} for cut in t.truncated.tolist()]
        for row in np.flatnonzero(t.done):
            infos[row] |= {name: values[row].item() for name, values in bridge.ending(t).items()}
            last = bridge.plain(t.next_obs, lambda a, row=row: np.array(a[row]))
            totals = {"r": float(t.episode.reward[row]), "l": int(t.episode.length[row])}
            totals["t"] = time.monotonic() - self._started
            infos[row] |= {"terminal_observation": last, "episode": totals}
        return bridge.plain(t.obs, np.array), np.array(t.reward), t.done, infos

    def get_images(self) -> list[np.ndarray | None]:
        return self._stepper.frames() if self.render_mode else [None] * self.num_envs

    def close(self) -> None:
        getattr(self._inner, "close", lambda: None)()

    def _find(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self._inner, name)

    def get_attr(self, attr_name: str, indices: _Indices = None) -> list[object]:
        return [self._find(attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: _Indices = None) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise UsageError("The environments are one batch. Set an attribute for all or none.")
        own = hasattr(self, attr_name) or not hasattr(self._inner, attr_name)
        if not own and isinstance(self._stepper, Stepper):
            raise UsageError(f"{attr_name} is compiled into the step. Build a new environment.")
        setattr(self if own else self._inner, attr_name, value)

    def env_method(
        self, method_name: str, *args: object, indices: _Indices = None, **kwargs: object
    ) -> list[object]:
        if method_name in ("reset", "step"):
            raise UsageError(f"The environments are one batch. Call its own {method_name}.")
        if method_name == "render":
            images = self.get_images()
            return [images[k] for k in self._get_indices(indices)]
        result = self._find(method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: _Indices = None) -> list[bool]:
        """True only for `Monitor`, whose "episode" entries this class writes itself."""
        return [wrapper_class.__name__ == "Monitor" for _ in self._get_indices(indices)]
