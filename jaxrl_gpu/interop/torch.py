"""Our environments with torch tensors in and out, which never leave their device."""

from __future__ import annotations

from typing import Any

import jax

from jaxrl_gpu.envs.loading import require

torch = require("torch", "torch")

from jaxrl_gpu.interop.gymnasium import GymnasiumVectorEnv  # noqa: E402  (after the check above)


def to_jax(tensor: Any) -> jax.Array:
    """Shares the tensor's memory if it is dense, so do not write to it while JAX may be reading."""
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())


class TorchVectorEnv(GymnasiumVectorEnv):
    """A `GymnasiumVectorEnv` whose arrays are tensors on the environments' device.

    It resets in the same step by default, with the whole batch's `info["final_obs"]` in every step.
    """

    def __init__(
        self, env: Any, num_envs: int, *, autoreset_mode: Any = "same_step", **options: Any
    ) -> None:
        super().__init__(env, num_envs, autoreset_mode=autoreset_mode, jax_arrays=True, **options)
        device = self._stepper.device
        on_cpu = device.platform == "cpu"
        self.device = (
            torch.device("cpu") if on_cpu else torch.device("cuda", device.local_hardware_id)
        )
        with jax.default_device(device):  # a kernel is called without XLA, on NumPy's arrays
            self._stepper.on_host = self._stepper.envs.fused
        self._dtype = getattr(torch, self._stepper.envs.action_space.dtype.name)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        # The copy is small, and lets the caller write to its tensor at once.
        actions = torch.as_tensor(actions).detach().to(self.device, self._dtype, copy=True)
        return super().step(actions.numpy() if self.device.type == "cpu" else to_jax(actions))

    def _give(self, array: Any) -> Any:
        return torch.from_numpy(array.copy()) if self._stepper.on_host else torch.from_dlpack(array)
