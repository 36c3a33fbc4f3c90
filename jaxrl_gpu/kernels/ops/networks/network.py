"""A network as a JAX function: `slabs` on a CPU, and `stages` elsewhere or for a second derivative."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxrl_gpu.kernels.graph.nodes import Unsupported
from jaxrl_gpu.kernels.ops.networks import slabs, stages
from jaxrl_gpu.kernels.ops.networks.stages import Network
from jaxrl_gpu.kernels.primitive import Builtin, Native, kernels_allowed

_MAX_WIDTH, _MAX_STAGES = 1024, 64
"""A wider layer's weights leave the cache, and XLA's products are then the faster ones."""
_MIN_WORK = 50_000  # fewer multiply-adds than this are not worth a kernel's compilation


def _program(function: Callable, args: Sequence[Array], native: Native, work: int) -> Builtin:
    """A program whose instance is one network, on all its rows."""

    def if_worthwhile(size: int, args: Sequence[Array]) -> list[Array]:
        if size * work < _MIN_WORK:
            raise Unsupported("it is too small")
        return native(size, args)

    return Builtin(function, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args], if_worthwhile)


def _work(x: Array, *params: Array) -> int:
    return len(x) * sum(array.size for array in params)


def _forward(network: Network, args: Sequence[Array], keep: bool) -> list[Array]:
    plain, native = (functools.partial(f, network, keep) for f in (stages.forward, slabs.forward))
    return _program(plain, args, native, _work(*args))(*args)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(network: Network, *args: Array) -> Array:
    return _forward(network, args, keep=False)[0]


@functools.partial(_apply.defjvp, symbolic_zeros=True)
def _differentiate(
    network: Network, args: Sequence[Array], tangents: Sequence[Any]
) -> tuple[Array, Array]:
    x, *params = args
    kept = [x, *_forward(network, args, keep=True)]
    saved, output = [*kept, *params], kept[-1]
    active = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    to_input, to_params = active[0], any(active[1:])
    chosen = [0] * to_input + list(range(1, len(args))) * to_params
    directions = [tangents[k] if active[k] else jnp.zeros_like(args[k]) for k in chosen]

    def vjp(*operands: Array) -> list[Array]:
        *saved, gradient = operands
        found = stages.backward(network, saved[: len(kept)], saved[len(kept) :], gradient)
        return [found[k] for k in chosen]

    def jvp(*operands: Array) -> Array:
        linear = functools.partial(vjp, *operands[: len(saved)])
        like = jax.ShapeDtypeStruct(output.shape, output.dtype)
        return jax.linear_transpose(linear, like)(list(operands[len(saved) :]))[0]

    native = functools.partial(slabs.backward, network, to_input, to_params)
    linear = _program(jvp, [*saved, *directions], native, work=0)  # forward mode is left to XLA
    linear.transposed = _program(vjp, [*saved, output], native, _work(*args))
    return output, linear(*saved, *directions)


@functools.partial(jax.jit, static_argnums=0)
def apply_network(network: Network, x: Array, params: Sequence[Array]) -> Array:
    """`x[row, input]` through the stages, whose arrays follow one another in `params`."""
    fits = (a.dtype == jnp.float32 and a.size and a.shape[-1] <= _MAX_WIDTH for a in (x, *params))
    if all(fits) and len(network) <= _MAX_STAGES and kernels_allowed.value:
        return _apply(network, x, *params)
    return stages.forward(network, False, x, *params)[0]
