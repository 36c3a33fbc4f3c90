"""Our environments with torch tensors in and out, which never leave their device."""

from typing import Any

import jax

from jaxrl_gpu.envs.host.base import Column
from jaxrl_gpu.envs.loading import needs
from jaxrl_gpu.spaces import Box, Choices, entries_of

with needs("torch"):
    import torch

from jaxrl_gpu.envs.host.tensors import share
from jaxrl_gpu.interop.gymnasium import Batched, GymnasiumVectorEnv


class TorchVectorEnv(GymnasiumVectorEnv):
    """A `GymnasiumVectorEnv` whose arrays are tensors on the environments' device.

    It resets in the same step by default, with the whole batch's `info["final_obs"]` in every step.
    """

    _gives_tensors = True

    def __init__(
        self, env: object, num_envs: int, *, autoreset_mode: object = "same_step", **options: Any
    ) -> None:
        super().__init__(env, num_envs, autoreset_mode=autoreset_mode, jax_arrays=True, **options)
        device = self._stepper.device
        name = "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"
        self.device = torch.device(name)

    def step(self, actions: Any) -> Batched:
        space = self._stepper.envs.action_space
        parts, structure = jax.tree.flatten(space.parts)
        arrays = map(self._take, entries_of(space, actions), parts)
        return super().step(jax.tree.unflatten(structure, arrays))

    def _take(self, entry: object, space: Box | Choices) -> Column:
        # The copy is small, and lets the caller write to its tensor at once.
        dtype = getattr(torch, space.dtype.name)
        tensor = torch.as_tensor(entry).detach().to(self.device, dtype, copy=True)
        return tensor.numpy() if self.device.type == "cpu" else share(tensor)

    def _give(self, array: Any) -> torch.Tensor:
        convert = torch.from_numpy if self._stepper.in_numpy else torch.from_dlpack
        return convert(array.copy() if self._stepper.in_numpy else array)
