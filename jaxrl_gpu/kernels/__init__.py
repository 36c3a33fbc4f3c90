"""`fuse`: a small JAX function as one kernel. Imports nothing else from the package."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxrl_gpu.kernels.choice import FuseWarning
from jaxrl_gpu.kernels.primitive import Program, kernels_allowed

__all__ = ["FuseWarning", "fuse"]

F = TypeVar("F", bound=Callable[..., Any])


def fuse(function: F) -> F:
    """Wraps `function`, so that under `jax.vmap` on a CPU or an NVIDIA GPU it is one kernel.

    Write `function` for one instance, over small arrays. As with `jax.jit`, its arguments are
    pytrees of arrays. Derivatives and other platforms use the function as it is, and so does a
    function that cannot become a kernel, after a `FuseWarning` that says why.
    """
    name = getattr(function, "__name__", "The function")

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        # A kernel multiplies at full precision, so XLA must too wherever it replaces one.
        with jax.default_matmul_precision("highest"):
            if not kernels_allowed.value:
                return function(*args, **kwargs)
            program = Program(lambda a, k: function(*a, **k), (args, kwargs), name)
        return program(args, kwargs)

    return cast(F, jax.jit(fused))
