"""A wrapper for one Gymnasium environment that checks its results against Gymnasium's interface."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from jaxrl_gpu.envs.episodes import DIVERGED
from jaxrl_gpu.envs.host.base import ApiError
from jaxrl_gpu.envs.host.gymnasium import masks
from jaxrl_gpu.envs.loading import Options
from jaxrl_gpu.spaces import ACTION_MASK
from jaxrl_gpu.support.trees import Action, Obs

LENGTH = "jaxrl_gpu/length"
"""The entry of `info` that counts the steps that an action was held for, if they were several."""
CUT_SHORT = "jaxrl_gpu/cut_short"
"""The entry of `info` that marks the end of an episode that staggering has shortened."""


class GuardedEnv(gymnasium.Wrapper):
    """Adds the action repeat, the time limit and the mask, and ends an episode that diverged.

    Args:
        masked: Whether the environment gave an action mask when it was first built.
        cut_first_at: The number of steps after which staggering ends the first episode.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        limit: int | None,
        repeat: int,
        masked: bool = False,
        cut_first_at: float = np.inf,
    ) -> None:
        super().__init__(env)
        self.metadata = dict(env.metadata)  # Gymnasium 1.3's vector environments write into it
        self._limit, self._repeat, self._steps = limit or np.inf, repeat, 0
        self._space, self._cut_at = env.observation_space, cut_first_at
        self._masking = masks.Masking.of(env.observation_space, env.action_space)
        self._masked, self._has_method = masked, env.has_wrapper_attr(masks.METHOD)
        if masked and self._masking is not None:
            self.observation_space = self._masking.observation_space

    def gives_mask(self) -> bool:
        """Whether the environment has an action mask. This may reset it."""
        if self._masking is None or self._has_method:
            return self._masking is not None
        return self._reset(seed=0, options=None)[1].get(ACTION_MASK) is not None

    def reset(
        self, *, seed: int | None = None, options: Options | None = None
    ) -> tuple[Obs, Options]:
        self._steps, self._cut_at = 0, np.inf if self._steps else self._cut_at
        obs, info = self._reset(seed, options)
        return self._with_mask(obs, info, is_last=False), {}

    def _reset(self, seed: int | None, options: Options | None) -> tuple[Obs, Mapping[str, Any]]:
        given: Options = {} if seed is None else {"seed": seed}
        if "options" in inspect.signature(self.env.reset).parameters:
            given["options"] = options
        try:
            result = self.env.reset(**given)
        except TypeError as error:
            if {"seed", "options"} <= inspect.signature(self.unwrapped.reset).parameters.keys():
                raise
            fix = "Write reset(self, *, seed=None, options=None)."
            raise ApiError(f"reset raised TypeError: {error}. {fix}") from error
        if not (_has_length(result, 2) and isinstance(result[1], Mapping | None)):
            raise ApiError(
                f"reset must return (obs, info), not {_sketch(result)}. Write return obs, {{}}."
            )
        return _observation(self._space, result[0], "reset's obs"), result[1] or {}

    def step(self, action: Action) -> tuple[Obs, float, bool, bool, Options]:
        total, before = 0.0, self._steps
        for _ in range(self._repeat):
            obs, reward, terminated, truncated, info = self._once(action)
            total, self._steps = total + reward, self._steps + 1
            finite = abs(total) < DIVERGED and all(
                np.abs(a).max(initial=0) < DIVERGED for a in jax.tree.leaves(obs)
            )
            cut_short = self._steps >= self._cut_at and not (terminated or truncated)
            truncated = truncated or not finite or cut_short or self._steps >= self._limit
            if terminated or truncated:
                obs = copy.deepcopy(obs)  # the reset may write into the same array
                break
        length = self._steps - before
        notes = ({LENGTH: length} if length > 1 else {}) | ({CUT_SHORT: True} if cut_short else {})
        obs = self._with_mask(obs, info, is_last=terminated or truncated)
        return obs, total, terminated, truncated, notes

    def _with_mask(self, obs: Obs, info: Mapping[str, Any], is_last: bool) -> Obs:
        if self._masking is None:
            return obs
        if not self._masked:
            masks.refuse_late(info)
            return obs
        mask = info.get(ACTION_MASK)
        if self._has_method:
            mask = self.env.get_wrapper_attr(masks.METHOD)
            mask = mask() if callable(mask) else mask
        return self._masking.join(obs, self._masking.flat(mask, is_last))

    def _once(self, action: Action) -> tuple[Obs, float, bool, bool, Mapping[str, Any]]:
        result = self.env.step(action)
        if not _has_length(result, 5):
            raise ApiError(
                f"step must return (obs, reward, terminated, truncated, info), not {_sketch(result)}. "
                "Split an old done into terminated, for the task's own end, and truncated."
            )
        obs, reward, terminated, truncated, info = result
        return (
            _observation(self._space, obs, "step's obs"),
            _number(reward, "reward"),
            bool(_number(False if terminated is None else terminated, "terminated")),
            bool(_number(False if truncated is None else truncated, "truncated")),
            info if isinstance(info, Mapping) else {},
        )


def _has_length(value: object, length: int) -> bool:
    return isinstance(value, tuple | list) and len(value) == length


def _sketch(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"{len(value)} values"
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"


def _number(value: Any, name: str) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else np.asarray(value).item())
    except (TypeError, ValueError, RuntimeError):
        raise ApiError(f"step's {name} is {_sketch(value)}. Make it one number.") from None


def _observation(space: spaces.Space, obs: Any, name: str) -> Obs:
    """`obs` in the structure and the shapes of `space`, from which it may differ by axes of 1."""
    if isinstance(space, spaces.Dict):
        if isinstance(obs, Mapping) and all(key in obs for key in space):
            return {k: _observation(part, obs[k], f"{name}[{k!r}]") for k, part in space.items()}
        found = f"a dict of {list(obs)}" if isinstance(obs, Mapping) else _sketch(obs)
    elif isinstance(space, spaces.Tuple):
        if isinstance(obs, tuple | list | np.ndarray) and len(obs) == len(space):
            return tuple(_observation(part, obs[k], f"{name}[{k}]") for k, part in enumerate(space))
        found = _sketch(obs)
    else:
        try:
            return _array(space, np.asarray(obs))
        except (TypeError, ValueError, RuntimeError):
            found = repr(obs) if np.isscalar(obs) else _sketch(obs)
    raise ApiError(f"{name} is {found}, but observation_space says {space}. Make the two agree.")


def _array(space: Any, array: np.ndarray) -> np.ndarray:
    if array.shape != space.shape:
        if array.squeeze().shape != tuple(n for n in space.shape if n != 1):
            raise ValueError("another shape")
        array = array.reshape(space.shape)
    if array.dtype.kind not in "biuf":
        raise TypeError("no numbers")
    if space.dtype.kind != "f" and array.dtype != space.dtype:
        array, given = array.astype(space.dtype), array
        if (array != given).any():
            raise ValueError("the space's type cannot hold it")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and not space.contains(array):
        raise ValueError("it is outside the space's range")
    return array
