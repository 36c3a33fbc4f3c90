"""Refuses those of Gymnasium's wrappers under which a run's results would be wrong."""

from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from jaxrl_gpu.envs.host import conversion
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import ACTION_MASK, without_privileged
from jaxrl_gpu.support.trees import by_name

_WRAPPERS = gymnasium.Wrapper | VectorWrapper
_NORMALIZE_OBS = wrappers.NormalizeObservation | wrappers.vector.NormalizeObservation
_NORMALIZE_REWARD = wrappers.NormalizeReward | wrappers.vector.NormalizeReward


def check_wrappers(layers: Iterable[Any]) -> None:
    for layer in layers:
        name = type(layer).__name__
        if isinstance(layer, _NORMALIZE_OBS) and layer.update_running_mean:
            raise UsageError(
                f"{name} (Gymnasium's NormalizeObservation) keeps statistics that neither the policy "
                "nor a new instance would have. Remove it: agents standardise observations "
                "themselves, as part of the policy."
            )
        if isinstance(layer, _NORMALIZE_REWARD):
            raise UsageError(
                f"Under {name} (Gymnasium's NormalizeReward), returns would be logged and compared "
                "in a scale that drifts. Remove it: PPO and FlashSAC scale returns themselves, and "
                "other agents have reward_scale."
            )
        if _flattens(layer) and (harm := _harm_of_flattening(_space(layer.env))):
            raise UsageError(
                f"{name} flattens the observation, and so would {harm}. Remove it, or turn its "
                "flattening off: agents take a Dict of observations as it is."
            )


def layers_of(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps from the outside in, including a `VectorEnv`'s instances."""
    while isinstance(env, _WRAPPERS):
        yield env
        env = env.env
    yield env
    if isinstance(env, SyncVectorEnv):
        for instance in env.envs:
            yield from layers_of(instance)
    elif isinstance(env, AsyncVectorEnv):  # whose instances are in other processes
        with env.env_fns[0]() as instance:
            yield from layers_of(instance)


def _space(env: Any) -> spaces.Space:
    is_batch = isinstance(env, gymnasium.vector.VectorEnv)
    return env.single_observation_space if is_batch else env.observation_space


def _flattens(layer: Any) -> bool:
    """Whether `layer` makes one vector of a Dict or Tuple, as `TimeAwareObservation` also does."""
    if not isinstance(layer, _WRAPPERS):
        return False
    inner, outer = _space(layer.env), _space(layer)
    is_vector = isinstance(outer, spaces.Box) and len(outer.shape) == 1
    has_entries = isinstance(inner, spaces.Dict | spaces.Tuple) and inner.is_np_flattenable
    return is_vector and has_entries and spaces.flatdim(outer) >= spaces.flatdim(inner)


def _harm_of_flattening(space: spaces.Space) -> str | None:
    parts = conversion.parts_of(space)
    public = by_name(without_privileged(parts))
    if hidden := [name for name in by_name(parts) if name not in public]:
        return f"show the actor {', '.join(hidden)}, which only a critic may see"
    if any(ACTION_MASK in name.split(".") for name in public):
        return f"hide its {ACTION_MASK}"
    return None
