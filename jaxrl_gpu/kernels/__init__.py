"""`fuse`: a small JAX function as one SIMD kernel. Imports nothing else from the package."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxrl_gpu.kernels.primitive import FuseWarning, Program

__all__ = ["FuseWarning", "fuse"]

F = TypeVar("F", bound=Callable[..., Any])


def fuse(function: F) -> F:
    """Returns `function` again. Under `jax.vmap` on a CPU it runs as one kernel.

    Write `function` for one instance, over small arrays. As with `jax.jit`, its arguments are
    pytrees of arrays. Derivatives and other platforms use the function as it is, and so does a
    function that cannot become a kernel, after a `FuseWarning` that says why.
    """
    name = getattr(function, "__name__", "The function")

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return Program(lambda a, k: function(*a, **k), (args, kwargs), name)(args, kwargs)

    return cast(F, jax.jit(fused))
