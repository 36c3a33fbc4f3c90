"""A network as a JAX function that uses the kernels of `slabs` on a CPU.

Anywhere else, and under a second derivative, it is the plain JAX of `stages`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.ops.builtin import Builtin, Native
from jaxrl_gpu.kernels.ops.networks import slabs, stages
from jaxrl_gpu.kernels.ops.networks.stages import Stage
from jaxrl_gpu.kernels.switch import kernels_allowed

_WIDEST, _MOST_STAGES = 1024, 64
"""A wider layer's weights leave the cache, and XLA's products are then the faster ones."""
_LEAST_WORK = 50_000
"""Fewer multiply-adds than this are not worth a kernel's compilation."""

_Stages = tuple[Stage, ...]


def _program(function: Callable, args: Sequence[Array], native: Native, work: int) -> Builtin:
    """An instance is one network, on all its rows."""

    def if_worthwhile(size: int, args: Sequence[Array]) -> list[Array]:
        if size * work < _LEAST_WORK:
            raise Unsupported("it is too small")
        return native(size, args)

    return Builtin(function, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args], if_worthwhile)


def _work(x: Array, *params: Array) -> int:
    return len(x) * sum(array.size for array in params)


def _forward(network: _Stages, keep: bool, args: Sequence[Array]) -> list[Array]:
    plain, native = (functools.partial(f, network, keep) for f in (stages.forward, slabs.forward))
    return _program(plain, args, native, _work(*args))(*args)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(network: _Stages, *args: Array) -> Array:
    return _forward(network, False, args)[0]


@functools.partial(_apply.defjvp, symbolic_zeros=True)
def _differentiate(
    network: _Stages, args: Sequence[Array], tangents: Sequence[Any]
) -> tuple[Array, Array]:
    x, *params = args
    kept = [x, *_forward(network, True, args)]
    saved, output = [*kept, *params], kept[-1]
    moves = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    to_input, to_params = moves[0], any(moves[1:])
    chosen = [0] * to_input + list(range(1, len(args))) * to_params
    changes = [tangents[k] if moves[k] else jnp.zeros_like(args[k]) for k in chosen]

    def pull(*operands: Array) -> list[Array]:
        *saved, gradient = operands
        found = stages.backward(network, saved[: len(kept)], saved[len(kept) :], gradient)
        return [found[k] for k in chosen]

    def push(*operands: Array) -> Array:
        linear = functools.partial(pull, *operands[: len(saved)])
        like = jax.ShapeDtypeStruct(output.shape, output.dtype)
        return jax.linear_transpose(linear, like)(list(operands[len(saved) :]))[0]

    native = functools.partial(slabs.backward, network, to_input, to_params)
    linear = _program(push, [*saved, *changes], native, work=0)  # forward mode is left to XLA
    linear.transposed = _program(pull, [*saved, output], native, _work(*args))
    return output, linear(*saved, *changes)


@functools.partial(jax.jit, static_argnums=0)
def apply_network(network: _Stages, x: Array, params: Sequence[Array]) -> Array:
    """`x[row, input]` through the stages, whose arrays follow one another in `params`."""
    fits = all(a.dtype == jnp.float32 and a.size and a.shape[-1] <= _WIDEST for a in (x, *params))
    if fits and len(network) <= _MOST_STAGES and kernels_allowed.value:
        return _apply(network, x, *params)
    return stages.forward(network, False, x, *params)[0]
