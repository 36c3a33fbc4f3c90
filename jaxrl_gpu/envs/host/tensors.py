"""The adapter for batched simulators that use torch tensors, in Isaac Lab's convention.

`reset(seed=)` gives `(obs, extras)` and `step(action)` gives `(obs, reward, terminated, truncated,
extras)`. An environment resets in the step in which it ends. `extras["final_obs"]`, if present, is
the whole batch's observation from before those resets.
"""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.envs.host import conversion
from jaxrl_gpu.envs.host.base import HostStep, HostTask, Simulator
from jaxrl_gpu.envs.loading import traits_of
from jaxrl_gpu.spaces import is_privileged
from jaxrl_gpu.support.trees import Action, Obs, Shapes, where


def share(tensor: Any) -> jax.Array:
    """A JAX array over a dense tensor's own data, so do not write to it while JAX may be reading."""
    # Torch exports only tensors of its current GPU, and orders the work by that GPU's stream.
    with sys.modules["torch"].cuda.device_of(tensor):
        return jax.dlpack.from_dlpack(tensor.detach().contiguous())


def _to_jax(value: Any, like: Any = None) -> Obs:
    """Floats, bytes or booleans. Other integers become floats too, unless `like` has integers."""
    if isinstance(value, Mapping):
        return {name: _to_jax(part, like and like.get(name)) for name, part in value.items()}
    torch = sys.modules["torch"]
    dtype = value.dtype if value.dtype in (torch.uint8, torch.bool) else torch.float32
    dtype = torch.int32 if like is not None and like.dtype == jnp.int32 else dtype
    # The simulator writes into its tensors again, so JAX is handed a copy on the same device.
    copy = value.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    device = jax.local_devices()[0]  # the agent's, which DLPack reaches directly if it is the same
    return jax.device_put(share(copy.cpu() if device.platform != "gpu" else copy), device)


@jax.jit
def _assemble(
    obs: Obs, final: Obs | None, reward: Array, terminated: Array, truncated: Array
) -> HostStep:
    reward, terminated, truncated = reward.ravel(), terminated.ravel() != 0, truncated.ravel() != 0
    next_obs = obs if final is None else where(terminated | truncated, final, obs)
    # Nothing bootstraps from the observation after a termination, so that row needs none.
    known = (final is not None) | terminated | ~truncated
    length = jnp.ones(len(reward), jnp.int32)
    return HostStep(obs, next_obs, reward, terminated, truncated, length, known)


class _Tensors(Simulator):
    def __init__(self, env: Any, obs_shape: Shapes) -> None:
        self.env, self._obs_shape, self._torch = env, obs_shape, sys.modules["torch"]

    def reset(self, seeds: list[int]) -> Obs:
        return _to_jax(self.env.reset(seed=seeds[0])[0], self._obs_shape)

    def step(self, action: Action) -> HostStep:
        sent = jax.tree.map(self._to_torch, action)
        obs, reward, terminated, truncated, extras = self.env.step(sent)
        obs, final = _to_jax(obs, self._obs_shape), extras.get("final_obs")
        final = None if final is None else _to_jax(final, self._obs_shape)
        return _assemble(obs, final, _to_jax(reward), _to_jax(terminated), _to_jax(truncated))

    def _to_torch(self, array: Array) -> object:
        tensor = self._torch.from_dlpack(array)
        dtype = tensor.dtype if tensor.is_floating_point() else self._torch.int64
        return tensor.to(_inner(self.env).device, dtype, copy=True)


def _inner(env: object) -> Any:
    return getattr(env, "unwrapped", env)


def owns(env: object) -> bool:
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
    spaces = conversion.described(inner.single_observation_space, inner.single_action_space)
    obs = spaces["obs_shape"]
    if any(leaf.ndim > 1 for leaf in jax.tree.leaves(obs)):
        # Isaac Lab's spaces are all of floats, also for the images that it gives as bytes.
        obs = _with_dtypes_of(_to_jax(env.reset()[0], obs), obs)
    keys = None
    if isinstance(obs, Mapping) and "teacher" in obs:  # what a student must do without
        keys = tuple(k for k in obs if k != "teacher" and not is_privileged(k)) or None
    return HostTask(
        name="",
        open=lambda *_: _Tensors(env, obs),
        obs_shape=obs,
        action_space=spaces["action_space"],
        built=env,
        actor_keys=keys,
        traits=traits_of(env),
    )


def _with_dtypes_of(example: Any, shapes: Any) -> Shapes:
    if isinstance(shapes, Mapping):
        return {name: _with_dtypes_of(example[name], part) for name, part in shapes.items()}
    return jax.ShapeDtypeStruct(shapes.shape, example.dtype)
