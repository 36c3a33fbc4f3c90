"""The trial of a function whose real arguments are unknown."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.jaxprs.keys import is_key
from jaxrl_gpu.kernels.jaxprs.traversal import equations
from jaxrl_gpu.kernels.verify.comparison import Trial

if TYPE_CHECKING:
    from jaxrl_gpu.kernels.primitive import Program

_MOST_ROUNDS = 100_000


def on_made_up_arguments(program: "Program", trial: Trial) -> None:
    for _ in trial.rounds():
        args = [_draw(aval, trial) for aval in program.jaxpr.in_avals]
        if any(eqn.primitive.name == "while" for eqn in equations(program.jaxpr)):
            ending = np.flatnonzero(_ends(program, trial, args))
            if not len(ending):
                raise Unsupported(
                    "no made-up arguments end its while loop, so it cannot be checked"
                )
            args = [a[np.resize(ending, trial.size)] for a in args]
        trial.compare(program, *args)


def _draw(aval: ShapedArray, trial: Trial) -> Any:
    """Small numbers. For roots and logarithms, half of the instances get positive (definite) ones."""
    shape = trial.size, *aval.shape
    if is_key(aval.dtype):
        words = trial.random.integers(2**32, size=(*shape, 2), dtype=np.uint32)
        return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")
    if aval.dtype.kind != "f":
        return trial.random.integers(2 if aval.dtype == bool else 8, size=shape).astype(aval.dtype)
    values = trial.random.normal(size=shape).astype(aval.dtype)
    values[::2] = abs(values[::2])
    if aval.ndim >= 2 and aval.shape[-1] == aval.shape[-2]:
        values[::2] = values[::2] @ values[::2].mT + np.eye(aval.shape[-1])
    return values


def _ends(program: "Program", trial: Trial, args: list[jax.Array]) -> np.ndarray:
    """Which instances end, also under `vmap`, which takes every branch."""

    def flagged(ended: jax.Array, *args: jax.Array) -> list[jax.Array]:
        return [~ended, *program.reference(1, [a[None] for a in args])]

    # The flag is turned over in place, and an instance that gives up writes nothing.
    jaxpr = jax.make_jaxpr(flagged)(False, *(a[0] for a in args))
    back_end = type(program.kernel(trial.platform))
    probe = back_end(jaxpr, trial.platform, carried=1, rounds=_MOST_ROUNDS)
    flags = np.zeros(trial.size, bool)
    return np.asarray(jax.jit(functools.partial(probe, trial.size))([flags, *args])[0])
