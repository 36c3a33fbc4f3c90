import jax
import pytest

from jaxrl_gpu.kernels.backends.cuda.kernel import CudaKernel
from jaxrl_gpu.kernels.backends.platforms import devices_of


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """`back_end` without the emulator, for what is decided before any back end emits code."""
    monkeypatch.setattr(CudaKernel, "trusted", True)
    with jax.default_device(devices_of(request.param)[0]):
        yield
