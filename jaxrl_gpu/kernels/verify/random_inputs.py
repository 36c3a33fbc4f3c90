"""Verifies a function whose real arguments are unknown, on random ones."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.jaxprs.keys import is_key
from jaxrl_gpu.kernels.jaxprs.traversal import equations
from jaxrl_gpu.kernels.traced import TracedFunction
from jaxrl_gpu.kernels.verify.comparison import Verification

_MAX_ITERATIONS = 100_000


def compare_on_random_inputs(program: TracedFunction, check: Verification) -> None:
    for _ in check.rounds():
        args = [_draw(aval, check) for aval in program.jaxpr.in_avals]
        if any(eqn.primitive.name == "while" for eqn in equations(program.jaxpr)):
            ending = np.flatnonzero(_halts(program, check, args))
            if not len(ending):
                raise Unsupported("its while loop ends on no random input, so it cannot be checked")
            args = [a[np.resize(ending, check.size)] for a in args]
        check.compare(program, *args)


def _draw(aval: ShapedArray, check: Verification) -> Any:
    """Small numbers. For roots and logarithms, half of the instances get positive (definite) ones."""
    shape = check.size, *aval.shape
    if is_key(aval.dtype):
        words = check.random.integers(2**32, size=(*shape, 2), dtype=np.uint32)
        return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")
    if aval.dtype.kind != "f":
        return check.random.integers(2 if aval.dtype == bool else 8, size=shape).astype(aval.dtype)
    values = check.random.normal(size=shape).astype(aval.dtype)
    values[::2] = abs(values[::2])
    if aval.ndim >= 2 and aval.shape[-1] == aval.shape[-2]:
        values[::2] = values[::2] @ values[::2].mT + np.eye(aval.shape[-1])
    return values


def _halts(program: TracedFunction, check: Verification, args: list[jax.Array]) -> np.ndarray:
    """Which instances terminate, also under `vmap`, which takes every branch."""

    def flagged(ended: jax.Array, *args: jax.Array) -> list[jax.Array]:
        return [~ended, *program.reference(1, [a[None] for a in args])]

    # The flag is negated in place, and an instance that gives up writes nothing.
    jaxpr = jax.make_jaxpr(flagged)(False, *(a[0] for a in args))
    back_end = type(program.kernel(check.platform))
    probe = back_end(jaxpr, check.platform, carried=1, max_iterations=_MAX_ITERATIONS)
    flags = np.zeros(check.size, bool)
    return np.asarray(jax.jit(functools.partial(probe, check.size))([flags, *args])[0])
