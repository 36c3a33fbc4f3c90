"""What a network is made of, in plain JAX: stages over `[row, width]` values.

Stage k takes value k to value k + 1. `apply` is its forward pass, and `vjp` its backward pass, from
the one array that it saves and the gradient of its result.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

EPSILON = 1e-6  # the default of Flax's LayerNorm

Cotangents = tuple[Array, Sequence[Array]]
"""The gradients of a stage's input and of its parameters."""


@dataclass(frozen=True)
class Dense:
    """x·W + b. `bfloat16` rounds the factors of every product, but not the sums."""

    bfloat16: bool = False
    num_params: ClassVar[int] = 2

    def apply(self, x: Array, weights: Array, bias: Array) -> Array:
        return self._product(x, weights, (1, 0)) + bias

    def vjp(self, x: Array, gradient: Array, weights: Array, bias: Array) -> Cotangents:
        of_weights = self._product(x, gradient, (0, 0))
        return self._product(gradient, weights, (1, 1)), (of_weights, gradient.sum(0))

    def _product(self, a: Array, b: Array, summed: tuple[int, int]) -> Array:
        dtype = jnp.result_type(a, b)
        if self.bfloat16:
            a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return jnp.tensordot(a, b, summed, preferred_element_type=dtype)


@dataclass(frozen=True)
class Activation:
    """Any JAX function of one number."""

    function: Callable[[Array], Array]
    slope: Callable[[Array], Array] | None = None
    """Its derivative in terms of its result, if there is one. That saves keeping an array."""
    num_params: ClassVar[int] = 0

    def apply(self, x: Array) -> Array:
        return self.function(x)

    def with_slope(self, x: Array) -> tuple[Array, Array]:
        return jax.jvp(self.function, (x,), (jnp.ones_like(x),))

    def vjp(self, kept: Array, gradient: Array) -> Cotangents:
        slope = kept if self.slope is None else self.slope(kept)
        return jnp.where(slope, gradient, 0) if slope.dtype == bool else slope * gradient, ()


@dataclass(frozen=True)
class LayerNorm:
    num_params: ClassVar[int] = 2

    def apply(self, x: Array, scale: Array, bias: Array) -> Array:
        mean = x.mean(1, keepdims=True)
        variance = jnp.maximum((x * x).mean(1, keepdims=True) - mean * mean, 0)
        return (x - mean) * (jax.lax.rsqrt(variance + EPSILON) * scale) + bias

    def vjp(self, x: Array, gradient: Array, scale: Array, bias: Array) -> Cotangents:
        of_input, *of_params = jax.vjp(self.apply, x, scale, bias)[1](gradient)
        return of_input, of_params


@dataclass(frozen=True)
class Skip:
    """Adds value `start`, which closes a residual block. Blocks do not overlap."""

    start: int
    num_params: ClassVar[int] = 0


Stage = Dense | Activation | LayerNorm | Skip
Network = tuple[Stage, ...]


class Residual(NamedTuple):
    """An array for the backward pass: a value, or the slopes of the stage with that number."""

    number: int
    slopes: bool = False


def residual_of(stage: Stage, number: int) -> Residual | None:
    if isinstance(stage, Activation):
        return Residual(number + 1) if stage.slope else Residual(number, slopes=True)
    return None if isinstance(stage, Skip) else Residual(number)


def residuals(stages: Network) -> list[Residual]:
    """The arrays saved for the backward pass, from the network's input to its output."""
    inner = filter(None, (residual_of(stage, k) for k, stage in enumerate(stages)))
    return sorted({Residual(0), *inner, Residual(len(stages))})


def numbered(stages: Network) -> list[tuple[int, Stage, slice]]:
    """Each stage's number, the stage, and the slice of its arrays in the flat list of parameters."""
    ends = list(itertools.accumulate(stage.num_params for stage in stages))
    return [(k, s, slice(ends[k] - s.num_params, ends[k])) for k, s in enumerate(stages)]


def forward(stages: Network, keep: bool, x: Array, *params: Array) -> list[Array]:
    """The `residuals` after the input if `keep`, and otherwise only the output."""
    found = {Residual(0): x}
    for k, stage, own in numbered(stages):
        if isinstance(stage, Skip):
            x = x + found[Residual(stage.start)]
        elif keep and isinstance(stage, Activation) and stage.slope is None:
            x, found[Residual(k, slopes=True)] = stage.with_slope(x)
        else:
            x = stage.apply(x, *params[own])
        found[Residual(k + 1)] = x
    return [found[kept] for kept in residuals(stages)[1:]] if keep else [x]


def backward(
    stages: Network, kept: Sequence[Array], params: Sequence[Array], gradient: Array
) -> list[Array]:
    """The gradients of the input and of each parameter."""
    found, skipped, of_params = dict(zip(residuals(stages), kept, strict=True)), {}, list(params)
    for k, stage, own in reversed(numbered(stages)):
        if isinstance(stage, Skip):
            skipped[stage.start] = gradient
        elif (name := residual_of(stage, k)) is not None:
            gradient, of_params[own] = stage.vjp(found[name], gradient, *params[own])
        if k in skipped:
            gradient = gradient + skipped[k]
    return [gradient, *of_params]
