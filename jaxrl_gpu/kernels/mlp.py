"""A ReLU network as a JAX function that uses the kernels of `layers` on a CPU.

Anywhere else, and under a second derivative, it is the plain JAX written here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxrl_gpu.kernels import layers
from jaxrl_gpu.kernels.graph import Unsupported
from jaxrl_gpu.kernels.primitive import Program

Array = jax.Array

WIDEST = 512
"""A wider layer's weights leave the cache, and XLA's products are then the faster ones."""
_LEAST_WORK = 50_000
"""Fewer multiply-adds than this are not worth a kernel's compilation."""


class _Network(Program):
    """A function of arrays whose kernel is `native(size, args)`, where `size` counts networks."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], native: Any, work: int
    ) -> None:
        super().__init__(function, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args], "MLP")
        self._native, self._work = native, work

    def on_cpu(self, size: int, args: Sequence[Array]) -> list[Array]:
        try:
            if self._native is not None and size * self._work >= _LEAST_WORK:
                return self._native(size, args)
        except Unsupported:  # as `fuse` has already told anyone who asked for a kernel
            pass
        return self.on_xla(size, args)


def _outputs(x: Array, *params: Array) -> list[Array]:
    outputs = []
    for k in range(0, len(params), 2):
        x = x @ params[k] + params[k + 1]
        outputs.append(x := jax.nn.relu(x) if k + 2 < len(params) else x)
    return outputs


def _work(x: Array, *params: Array) -> int:
    return len(x) * sum(weights.size for weights in params[::2])


@jax.custom_jvp
def _apply(*args: Array) -> Array:
    native = functools.partial(layers.forward, keep=False)
    return _Network(lambda *args: _outputs(*args)[-1], args, native, _work(*args))(*args)


@functools.partial(_apply.defjvp, symbolic_zeros=True)
def _differentiate(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    work, depth = _work(*args), len(args) // 2
    *hidden, output = _Network(_outputs, args, functools.partial(layers.forward, keep=True), work)(
        *args
    )
    saved = [args[0], *hidden, *args[1::2]]
    moves = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    to_input, to_weights = moves[0], any(moves[1:])
    chosen = [0] * to_input + list(range(1, len(args))) * to_weights
    changes = [tangents[k] if moves[k] else jnp.zeros_like(args[k]) for k in chosen]

    def push(*operands: Array) -> Array:
        inputs, weights = operands[:depth], operands[depth : 2 * depth]
        changes = operands[2 * depth :]
        change: Any = changes[0] if to_input else None
        for k in range(depth):
            carried = (
                0
                if change is None
                else jnp.where(inputs[k] > 0 if k else True, change, 0) @ weights[k]
            )
            own = changes[to_input + 2 * k :]
            change = carried + inputs[k] @ own[0] + own[1] if to_weights else carried
        return change

    def pull(*operands: Array) -> Sequence[Array]:
        linear = functools.partial(push, *operands[:-1])
        return jax.linear_transpose(linear, *(args_like[k] for k in chosen))(operands[-1])

    args_like = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args]
    linear = _Network(push, [*saved, *changes], None, work)
    native = functools.partial(layers.backward, to_input=to_input, to_weights=to_weights)
    linear.transposed = _Network(pull, [*saved, output], native, work)
    return output, linear(*saved, *changes)


@jax.jit
def relu_network(x: Array, params: Sequence[tuple[Array, Array]]) -> Array:
    """`x[rows, inputs]` through `(weights, bias)` layers, with a ReLU after all but the last."""
    args = [x, *(array for layer in params for array in layer)]
    fits = all(a.dtype == jnp.float32 and a.size and a.shape[-1] <= WIDEST for a in args)
    return _apply(*args) if fits else _outputs(*args)[-1]
