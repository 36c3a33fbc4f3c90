"""Converts Gymnasium's spaces, which EnvPool and Isaac Lab use too, and the arrays in them."""

from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs.host.base import ApiError
from jaxrl_gpu.envs.loading import Options, needs
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from jaxrl_gpu.support.trees import Obs

with needs("gymnasium"):
    from gymnasium import spaces
    from gymnasium.vector.utils import create_empty_array

_MOST_VALUES = 10_000


def action_space(space: spaces.Space) -> Space:
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Box(space.low, space.high)
    if isinstance(space, spaces.Box):  # of integers
        low, counts = space.low.astype(object), space.high.astype(object) - space.low + 1
        if np.max(counts) > _MOST_VALUES:
            raise UsageError(
                f"{space} has over {_MOST_VALUES:,} values to choose among. Narrow its bounds, or "
                "give it a dtype of floats."
            )
        low = low + 0  # False as 0
        return MultiDiscrete(counts, start=low) if space.shape else Discrete(int(counts), int(low))
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiDiscrete(space.nvec, start=space.start)
    if isinstance(space, spaces.MultiBinary):
        return MultiBinary(space.n)
    if isinstance(space, spaces.Dict):
        return Dict({name: action_space(part) for name, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return Tuple(list(map(action_space, space.spaces)))
    raise UsageError(
        f"Actions in {space} have no fixed shape, so no agent here can take them. Wrap the "
        "environment in Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
    )


def parts_of(space: spaces.Space) -> Any:
    """A tree of dicts and tuples, with a space for each array."""
    if isinstance(space, spaces.Dict):
        return {name: parts_of(part) for name, part in space.items()}
    return tuple(map(parts_of, space.spaces)) if isinstance(space, spaces.Tuple) else space


def actions(space: spaces.Space, action: Any) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return jax.tree.map(actions, parts_of(space), action)
    return np.array(action, space.dtype)


def observations(space: spaces.Space, obs: Any) -> Obs:
    """A copy of one observation or of a batch, in float32, int32, uint8 or bool. Choices are one-hot."""
    is_integer = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "iu"
    if is_integer and space.dtype != np.uint8:
        return _int32(np.asarray(obs))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return np.array(obs, space.dtype if space.dtype in (np.uint8, bool) else np.float32)
    if isinstance(space, spaces.Dict):
        return {name: observations(part, obs[name]) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(observations, space.spaces, obs))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        most = space.n if isinstance(space, spaces.Discrete) else space.nvec.max()
        return (np.asarray(obs - space.start)[..., None] == np.arange(int(most))).astype(np.float32)
    raise UsageError(f"Observations in a {type(space).__name__} space have no fixed shape.")


def _int32(array: np.ndarray) -> np.ndarray:
    if np.any((narrow := array.astype(np.int32)) != array):
        raise ApiError(
            f"An observation holds {array[narrow != array][0]}, which is no 32-bit integer. Give "
            "its Box a dtype of floats."
        )
    return narrow


def described(obs: spaces.Space, action: spaces.Space) -> Options:
    """The fields of a `HostTask` that follow from its two spaces."""
    encoded = spaces.Discrete | spaces.MultiDiscrete
    parts = jax.tree.leaves(parts_of(obs))
    one_hot = [action_space(part) if isinstance(part, encoded) else None for part in parts]
    batch = observations(obs, create_empty_array(obs))
    return dict(
        obs_shape=jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), batch),
        action_space=action_space(action),
        one_hot=tuple(one_hot) if any(one_hot) else (),
    )
