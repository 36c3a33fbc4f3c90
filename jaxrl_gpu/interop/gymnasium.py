"""Our environments behind Gymnasium's interfaces."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs import Transition
from jaxrl_gpu.envs.base import can_render
from jaxrl_gpu.envs.host.base import Column
from jaxrl_gpu.envs.loading import needs
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.interop.stepper import Device, Stepper
from jaxrl_gpu.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from jaxrl_gpu.support.trees import Obs, Shapes, children

with needs("gymnasium"):
    import gymnasium
spaces, _Mode = gymnasium.spaces, gymnasium.vector.AutoresetMode

Info = dict[str, Any]
Batched = tuple[Obs, Column, Column, Column, Info]
"""The result of a batch's step: observations, rewards, terminations, truncations and info."""


def observation_space(shape: Shapes) -> gymnasium.Space:
    if isinstance(shape, jax.ShapeDtypeStruct):
        if shape.dtype == bool:
            return spaces.Box(0, 1, shape.shape, shape.dtype)
        if shape.dtype.kind in "iu":
            limits = np.iinfo(shape.dtype)
            return spaces.Box(limits.min, limits.max, shape.shape, shape.dtype)
        return spaces.Box(-np.inf, np.inf, shape.shape, shape.dtype)
    parts = plain(shape, lambda leaf: leaf)
    if isinstance(parts, dict):
        return spaces.Dict({name: observation_space(part) for name, part in parts.items()})
    return spaces.Tuple(map(observation_space, parts))


def action_space(space: Space) -> gymnasium.Space:
    if isinstance(space, Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if isinstance(space, MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, start=space.start)
    if isinstance(space, MultiBinary):
        return spaces.MultiBinary(space.n)
    if isinstance(space, Dict):
        return spaces.Dict({name: action_space(part) for name, part in space.spaces.items()})
    if isinstance(space, Tuple):
        return spaces.Tuple(map(action_space, space.spaces))
    return spaces.Box(space.low, space.high)


def plain(obs: Any, convert: Callable[..., object]) -> Any:
    """`obs` in dicts and tuples, which are all that Gymnasium knows, with `convert` on its arrays."""
    if hasattr(obs, "dtype"):
        return convert(obs)
    if type(obs) in (tuple, list):
        return tuple(plain(part, convert) for part in obs)
    parts = obs if isinstance(obs, Mapping) else children(obs)[0]
    return {name: plain(part, convert) for name, part in parts.items()}


def metadata(stepper: Stepper, render_mode: str | None) -> Info:
    task = stepper.task
    modes = ["rgb_array"] if can_render(task.env) else []
    if render_mode not in (None, *modes):
        raise UsageError(f"render_mode must be one of {[None, *modes]} here, not {render_mode!r}.")
    return {"render_modes": modes, "render_fps": max(round(1 / (task.dt * task.action_repeat)), 1)}


def _first_row(array: Column) -> Column:
    return array[0, ...].copy()


class GymnasiumEnv(gymnasium.Env):
    """One environment. The last step of an episode has the sums of its metrics in `info`.

    Args:
        env: Anything that `make` takes, with `options` for it.
        device: Where it steps. If `JAX_PLATFORMS` leaves the CPU out, "cpu" is JAX's default device.
        jax_arrays: Observations are JAX arrays on that device, not NumPy's.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(
        self,
        env: object,
        *,
        device: Device = "cpu",
        jax_arrays: bool = False,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        device = None if device == "cpu" else device  # which for one environment prefers the CPU
        self._stepper = Stepper(env, 1, "Disabled", device, in_numpy=not jax_arrays, **options)
        self.metadata, self.render_mode = metadata(self._stepper, render_mode), render_mode
        self.observation_space = observation_space(self._stepper.envs.obs_shape)
        self.action_space = action_space(self._stepper.envs.action_space)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Obs, Info]:
        super().reset(seed=seed)
        return plain(self._stepper.reset([self.np_random]), _first_row), {}

    def step(self, action: Any) -> tuple[Obs, float, bool, bool, Info]:
        t = self._stepper.step(action)
        terminated, truncated, info = t.terminated.item(), t.truncated.item(), {}
        if terminated or truncated:
            info = {name: total.item() for name, total in ending(t).items()}
        return plain(t.obs, _first_row), t.reward.item(), terminated, truncated, info

    def render(self) -> np.ndarray | None:
        return self._stepper.frames()[0] if self.render_mode else None


def ending(transition: Transition) -> Info:
    sums = {f"episode/{name}": total for name, total in transition.episode.metrics.items()}
    return {"diverged": transition.diverged, **sums}


class GymnasiumVectorEnv(gymnasium.vector.VectorEnv):
    """A batch of environments.

    Args:
        env: Anything that `make` takes, with `options` for it.
        autoreset_mode: An `AutoresetMode`, or "next_step", "same_step" or "disabled".
        device: Where it steps. None: the CPU for one environment, else JAX's default device.
        jax_arrays: Results are JAX arrays on that device. In same-step mode, `info["final_obs"]`
            is then a whole batch in every step, so that nothing waits for the device.
    """

    metadata = {"render_modes": ["rgb_array"], "autoreset_mode": _Mode.NEXT_STEP}
    np_random: np.random.Generator
    _gives_tensors = False
    """Whether `_give` converts NumPy's and JAX's arrays alike, so that the faster can be used."""

    def __init__(
        self,
        env: object,
        num_envs: int,
        *,
        autoreset_mode: object = "next_step",
        device: Device = None,
        jax_arrays: bool = False,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        given = getattr(autoreset_mode, "value", autoreset_mode)
        mode: Any = choose("autoreset_mode", given, [each.value for each in _Mode])
        in_numpy = None if self._gives_tensors else not jax_arrays
        self._stepper = stepper = Stepper(env, num_envs, mode, device, in_numpy, **options)
        self.metadata = metadata(stepper, render_mode) | {"autoreset_mode": _Mode(mode)}
        self.num_envs, self.render_mode = stepper.num_envs, render_mode
        self._in_numpy = not jax_arrays
        self.single_observation_space = observation_space(stepper.envs.obs_shape)
        self.single_action_space = action_space(stepper.envs.action_space)
        batch = gymnasium.vector.utils.batch_space
        self.observation_space = batch(self.single_observation_space, self.num_envs)
        self.action_space = batch(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Obs, Info]:
        """Resets all, or those in `options["reset_mask"]`, from one `seed` or from one for each."""
        if np.ndim(seed) and len(seed) != self.num_envs:
            raise UsageError(f"There are {len(seed)} seeds for {self.num_envs} environments.")
        super().reset(seed=None if seed is None or np.ndim(seed) else int(seed))
        random = list(map(np.random.default_rng, seed)) if np.ndim(seed) else [self.np_random]
        if np.ndim(seed):
            self.np_random = random[0]
        return plain(self._stepper.reset(random, (options or {}).get("reset_mask")), self._give), {}

    def step(self, actions: Any) -> Batched:
        t, give = self._stepper.step(actions), self._give
        reward, terminated, truncated = map(give, (t.reward, t.terminated, t.truncated))
        return plain(t.obs, give), reward, terminated, truncated, self._info(t)

    def render(self) -> tuple[np.ndarray, ...] | None:
        return tuple(self._stepper.frames()) if self.render_mode else None

    def _give(self, array: Column) -> Any:
        return array.copy() if self._in_numpy else array

    def _info(self, t: Transition) -> Info:
        same_step = self.metadata["autoreset_mode"] == _Mode.SAME_STEP
        if not self._in_numpy:
            final = {"final_obs": plain(t.next_obs, self._give)} if same_step else {}
            return {name: self._give(values) for name, values in ending(t).items()} | final
        if not (done := t.done).any():
            return {}
        info = {name: np.where(done, a, a.dtype.type(0)) for name, a in ending(t).items()}
        info |= {f"_{name}": done.copy() for name in info}
        if not same_step:
            return info
        last = np.full(self.num_envs, None, object)
        for row in np.flatnonzero(done):
            last[row] = plain(t.next_obs, lambda a, row=row: a[row, ...].copy())
        return dict(final_obs=last, _final_obs=done, final_info=info, _final_info=done.copy())
