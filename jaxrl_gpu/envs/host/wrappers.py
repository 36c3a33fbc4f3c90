"""Refuses those of Gymnasium's wrappers under which a run's results would be wrong."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from jaxrl_gpu.envs.host import conversion
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import without_privileged
from jaxrl_gpu.trees import by_name

_WRAPPERS = gymnasium.Wrapper | VectorWrapper
_NORMALIZE_OBS = wrappers.NormalizeObservation | wrappers.vector.NormalizeObservation
_NORMALIZE_REWARD = wrappers.NormalizeReward | wrappers.vector.NormalizeReward
_FLATTEN = wrappers.FlattenObservation | wrappers.vector.FlattenObservation


def check_wrappers(env: Any) -> None:
    """For one environment, or for a `VectorEnv`."""
    for layer in _layers(env):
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
        if isinstance(layer, _FLATTEN) and (hidden := _privileged_in(layer.env)):
            raise UsageError(
                f"{name} would show the actor {', '.join(hidden)}, which only a critic may see. "
                "Remove it: agents take a Dict of observations as it is."
            )


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, _WRAPPERS):
        yield env
        env = env.env
    if isinstance(env, SyncVectorEnv):
        for instance in env.envs:
            yield from _layers(instance)
    elif isinstance(env, AsyncVectorEnv):  # whose instances are in other processes
        with env.env_fns[0]() as instance:
            yield from _layers(instance)


def _privileged_in(env: Any) -> list[str]:
    space = getattr(env, "single_observation_space", env.observation_space)
    parts = conversion.parts_of(space)
    return [name for name in by_name(parts) if name not in by_name(without_privileged(parts))]
