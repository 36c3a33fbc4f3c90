"""The platforms that have a back end, by the names under which JAX lowers for them."""

import jax

from jaxrl_gpu.kernels.backends.base import Kernel
from jaxrl_gpu.kernels.backends.cpu.kernel import CpuKernel
from jaxrl_gpu.kernels.backends.cuda.kernel import CudaKernel

BACK_ENDS: dict[str, type[Kernel]] = {"cpu": CpuKernel, "cuda": CudaKernel}


def devices_of(platform: str) -> list[jax.Device]:
    """This process's devices: none if JAX lacks the platform, or `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def platform_of(device: jax.Device) -> str:
    """A device's own `platform` is "gpu" for both NVIDIA's GPUs and AMD's."""
    return "cuda" if device in devices_of("cuda") else device.platform


def default_device() -> jax.Device:
    """Where programs run, which `jax.default_device` can change."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def default_platform() -> str:
    return platform_of(default_device())
