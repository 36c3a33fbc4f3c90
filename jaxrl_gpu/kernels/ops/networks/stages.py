"""What a network is made of, in plain JAX: stages over `[row, width]` values.

Stage k takes value k to value k + 1. `apply` is its forward pass, and `pull` its backward pass, from
the one array that it keeps and the gradient of its result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

EPSILON = 1e-6
"""Flax's, for LayerNorm."""

Pulled = tuple[Array, Sequence[Array]]
"""The gradients of a stage's input and of its parameters."""


@dataclass(frozen=True)
class Dense:
    """x·W + b. With `bfloat16`, the factors of every product are rounded to it, but not the sums."""

    bfloat16: bool = False
    arrays: ClassVar[int] = 2

    def apply(self, x: Array, weights: Array, bias: Array) -> Array:
        return self._product(x, weights, (1, 0)) + bias

    def pull(self, x: Array, gradient: Array, weights: Array, bias: Array) -> Pulled:
        of_weights = self._product(x, gradient, (0, 0))
        return self._product(gradient, weights, (1, 1)), (of_weights, gradient.sum(0))

    def _product(self, a: Array, b: Array, summed: tuple[int, int]) -> Array:
        dtype = jnp.result_type(a, b)
        if self.bfloat16:
            a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return jnp.tensordot(a, b, summed, preferred_element_type=dtype)


@dataclass(frozen=True)
class Activation:
    """Any JAX function of one number.

    Attributes:
        slope: Its derivative in terms of its result, if there is one. That saves keeping an array.
    """

    function: Callable[[Array], Array]
    slope: Callable[[Array], Array] | None = None
    arrays: ClassVar[int] = 0

    def apply(self, x: Array) -> Array:
        return self.function(x)

    def with_slope(self, x: Array) -> tuple[Array, Array]:
        return jax.jvp(self.function, (x,), (jnp.ones_like(x),))

    def pull(self, kept: Array, gradient: Array) -> Pulled:
        slope = kept if self.slope is None else self.slope(kept)
        return jnp.where(slope, gradient, 0) if slope.dtype == bool else slope * gradient, ()


@dataclass(frozen=True)
class LayerNorm:
    arrays: ClassVar[int] = 2

    def apply(self, x: Array, scale: Array, bias: Array) -> Array:
        mean = x.mean(1, keepdims=True)
        variance = jnp.maximum((x * x).mean(1, keepdims=True) - mean * mean, 0)
        return (x - mean) * (jax.lax.rsqrt(variance + EPSILON) * scale) + bias

    def pull(self, x: Array, gradient: Array, scale: Array, bias: Array) -> Pulled:
        of_input, *of_params = jax.vjp(self.apply, x, scale, bias)[1](gradient)
        return of_input, of_params


@dataclass(frozen=True)
class Skip:
    """Adds value `start`, which closes a residual block. Blocks do not overlap."""

    start: int
    arrays: ClassVar[int] = 0


Stage = Dense | Activation | LayerNorm | Skip


class Kept(NamedTuple):
    """An array for the backward pass: a value, or the slopes of the stage with that number."""

    number: int
    slopes: bool = False


def kept_by(stage: Stage, number: int) -> Kept | None:
    if isinstance(stage, Activation):
        return Kept(number + 1) if stage.slope else Kept(number, slopes=True)
    return None if isinstance(stage, Skip) else Kept(number)


def all_kept(stages: Sequence[Stage]) -> list[Kept]:
    """The network's input comes first and its output last."""
    kept = {kept_by(stage, k) for k, stage in enumerate(stages)} | {Kept(0), Kept(len(stages))}
    return sorted(filter(None, kept))


def places(stages: Sequence[Stage]) -> list[slice]:
    """Where each stage's arrays lie in the flat list of parameters."""
    ends = [sum(stage.arrays for stage in stages[: k + 1]) for k in range(len(stages))]
    return [slice(end - stage.arrays, end) for stage, end in zip(stages, ends, strict=True)]


def forward(stages: Sequence[Stage], keep: bool, x: Array, *params: Array) -> list[Array]:
    """`all_kept` but the input, or without `keep`, only the output."""
    found = {Kept(0): x}
    for k, (stage, own) in enumerate(zip(stages, places(stages), strict=True)):
        if isinstance(stage, Skip):
            x = x + found[Kept(stage.start)]
        elif keep and isinstance(stage, Activation) and stage.slope is None:
            x, found[Kept(k, slopes=True)] = stage.with_slope(x)
        else:
            x = stage.apply(x, *params[own])
        found[Kept(k + 1)] = x
    return [found[kept] for kept in all_kept(stages)[1:]] if keep else [x]


def backward(
    stages: Sequence[Stage], kept: Sequence[Array], params: Sequence[Array], gradient: Array
) -> list[Array]:
    """The gradients of the input and of each parameter."""
    found, skipped, of_params = dict(zip(all_kept(stages), kept, strict=True)), {}, list(params)
    for k, (stage, own) in reversed(list(enumerate(zip(stages, places(stages), strict=True)))):
        if isinstance(stage, Skip):
            skipped[stage.start] = gradient
        elif (name := kept_by(stage, k)) is not None:
            gradient, of_params[own] = stage.pull(found[name], gradient, *params[own])
        if k in skipped:
            gradient = gradient + skipped[k]
    return [gradient, *of_params]
