"""From Gymnasium's spaces, which EnvPool and Isaac Lab use too, to ours."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs.loading import require
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import Box, Discrete, Space

spaces = require("gymnasium", "gymnasium").spaces


def action_space(space: Any) -> Space:
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        return Box(space.low, space.high)
    raise UsageError(
        f"Actions must be Discrete from 0 or a Box of floats, not {space}. Wrap the environment."
    )


def actions(space: Any, action: Any) -> np.ndarray:
    return np.array(action, space.dtype)


def observations(space: Any, obs: Any) -> Any:
    """A copy of one observation or of a batch, with floats as float32 and choices one-hot."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return np.array(obs, space.dtype if space.dtype in (np.uint8, bool) else np.float32)
    if isinstance(space, spaces.Dict):
        return {name: observations(part, obs[name]) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(observations, space.spaces, obs))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = np.arange(space.n if isinstance(space, spaces.Discrete) else space.nvec.max())
        return np.float32(np.asarray(obs - space.start)[..., None] == choices)
    raise UsageError(f"Observations in a {type(space).__name__} space have no fixed shape.")


def obs_shape(space: Any) -> Any:
    example = observations(
        space, require("gymnasium.vector.utils", "gymnasium").create_empty_array(space)
    )
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), example)
