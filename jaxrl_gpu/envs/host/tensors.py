"""The adapter for batched simulators that speak torch tensors, in Isaac Lab's convention.

`reset(seed=)` gives `(obs, extras)` and `step(action)` gives `(obs, reward, terminated, truncated,
extras)`. An environment resets in the step in which it ends. `extras["final_obs"]`, if present, is
the whole batch's observation from before those resets.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_gpu.envs.host import conversion
from jaxrl_gpu.envs.host.base import HostTask, Simulator, Step
from jaxrl_gpu.trees import where


def _to_jax(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _to_jax(part) for name, part in value.items()}
    torch = sys.modules["torch"]
    dtype = value.dtype if value.dtype in (torch.uint8, torch.bool) else torch.float32
    # The simulator writes into its tensors again, so JAX is handed a copy on the same device.
    copy = value.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    device = jax.local_devices()[0]  # the agent's, which DLPack reaches directly if it is the same
    return jax.device_put(
        jax.dlpack.from_dlpack(copy.cpu() if device.platform != "gpu" else copy), device
    )


@jax.jit
def _assemble(obs: Any, final: Any, reward: Any, terminated: Any, truncated: Any) -> Step:
    reward, terminated, truncated = reward.ravel(), terminated.ravel() != 0, truncated.ravel() != 0
    next_obs = obs if final is None else where(terminated | truncated, final, obs)
    # Nothing bootstraps from the observation after a termination, so that row needs none.
    known = (final is not None) | terminated | ~truncated
    return Step(
        obs, next_obs, reward, terminated, truncated, jnp.ones(len(reward), jnp.int32), known
    )


class _Tensors(Simulator):
    def __init__(self, env: Any) -> None:
        self.env, self._torch = env, sys.modules["torch"]

    def reset(self, seeds: list[int]) -> Any:
        return _to_jax(self.env.reset(seed=seeds[0])[0])

    def step(self, action: jax.Array) -> Step:
        inner = _inner(self.env)
        tensor = self._torch.from_dlpack(action)
        dtype = tensor.dtype if tensor.is_floating_point() else self._torch.int64
        obs, *numbers, extras = self.env.step(tensor.to(inner.device, dtype, copy=True))
        final = extras.get("final_obs")
        return _assemble(
            _to_jax(obs), None if final is None else _to_jax(final), *map(_to_jax, numbers)
        )


def _inner(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def owns(env: Any) -> bool:
    wanted = "num_envs", "device", "single_observation_space", "single_action_space"
    inner = _inner(env)
    return (
        "torch" in sys.modules
        and all(hasattr(inner, name) for name in wanted)
        and isinstance(inner.device, str | sys.modules["torch"].device)
        and not isinstance(inner, sys.modules["gymnasium"].vector.VectorEnv)
    )


def adapt(env: Any) -> HostTask:
    inner = _inner(env)
    obs = conversion.obs_shape(inner.single_observation_space)
    space = conversion.action_space(inner.single_action_space)
    return HostTask("", lambda *_: _Tensors(env), obs, space, built=env)
