"""Flax networks over batches `[env, ...]` of observations, which may be pytrees."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.mlp import relu_network
from jaxrl_gpu.trees import merge_leading

__all__ = ["MLP", "ConvEncoder", "flatten"]

Array = jax.Array

Activation = Literal["relu", "tanh", "elu", "silu", "gelu"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "tanh": nn.tanh,
    "elu": nn.elu,
    "silu": nn.silu,
    "gelu": nn.gelu,
}


def _as_float(leaf: Array) -> Array:
    """float32, with the 0 to 255 of an image mapped to 0 to 1."""
    return leaf.astype(jnp.float32) / 255 if leaf.dtype == jnp.uint8 else leaf.astype(jnp.float32)


def flatten(obs: Any) -> Array:
    """One float32 row per observation. A dict's entries follow the order of their keys."""
    rows = [
        _as_float(leaf).reshape(leaf.shape[0], math.prod(leaf.shape[1:]))
        for leaf in jax.tree.leaves(obs)
    ]
    return jnp.concatenate(rows, axis=1)


class MLP(nn.Module):
    """Hidden layers and a linear output, whose first weights are scaled by `output_scale`.

    With `bfloat16`, the hidden layers compute in that type. The weights and the output stay float32.
    """

    hidden_sizes: Sequence[int]
    output_size: int
    activation: Activation = "relu"
    output_scale: float = 1.0
    layer_norm: bool = False
    bfloat16: bool = False

    @nn.compact
    def __call__(self, inputs: Any) -> Array:
        x = flatten(inputs)
        widths = [x.shape[1], *self.hidden_sizes]
        hidden = [
            _Layer(shape, 1.0, name=f"hidden_{k}")() for k, shape in enumerate(pairwise(widths))
        ]
        output = _Layer((widths[-1], self.output_size), self.output_scale, name="output")()
        if self.activation == "relu" and not self.layer_norm and not self.bfloat16:
            return relu_network(x, [*hidden, output])
        dtype = jnp.bfloat16 if self.bfloat16 else jnp.float32
        for k, (weights, bias) in enumerate(hidden):
            x = jnp.dot(x.astype(dtype), weights.astype(dtype), preferred_element_type=x.dtype)
            x = nn.LayerNorm(name=f"norm_{k}")(x + bias) if self.layer_norm else x + bias
            x = ACTIVATIONS[self.activation](x)
        return x @ output[0] + output[1]


class _Layer(nn.Module):
    """The weights and bias of a dense layer."""

    shape: tuple[int, int]
    scale: float

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        weights = nn.initializers.variance_scaling(self.scale**2, "fan_in", "uniform")
        return (
            self.param("kernel", weights, self.shape, jnp.float32),
            self.param("bias", nn.initializers.zeros, self.shape[1:], jnp.float32),
        )


class ConvEncoder(nn.Module):
    """Unpadded ReLU convolutions over each `[height, width, channel]` entry of an observation.

    Other entries pass through. The defaults are those of Mnih et al. (2015), for 84 × 84 images.
    """

    channels: Sequence[int] = (32, 64, 64)
    kernel_sizes: Sequence[int] = (8, 4, 3)
    strides: Sequence[int] = (4, 2, 1)
    bfloat16: bool = False

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        if not len(self.channels) == len(self.kernel_sizes) == len(self.strides):
            raise UsageError("ConvEncoder needs as many kernel_sizes and strides as channels.")
        leaves = jax.tree.leaves(obs)
        if not any(leaf.ndim == 4 for leaf in leaves):
            shapes = ", ".join(str(leaf.shape[1:]) for leaf in leaves)
            raise UsageError(f"ConvEncoder needs a [height, width, channel] image, not {shapes}.")
        return flatten([self._encode(leaf) if leaf.ndim == 4 else leaf for leaf in leaves])

    def _encode(self, image: Array) -> Array:
        x, dtype = _as_float(image), jnp.bfloat16 if self.bfloat16 else jnp.float32
        for layer in zip(self.channels, self.kernel_sizes, self.strides, strict=True):
            channels, size, stride = layer
            if min(x.shape[1:3]) < size:
                raise UsageError(
                    f"An image of shape {image.shape[1:]} is too small for ConvEncoder. Lower its "
                    "kernel_sizes or strides, and put the channels last."
                )
            x = nn.relu(nn.Conv(channels, (size, size), stride, "VALID", dtype=dtype)(x))
        return x


class Network(nn.Module):
    """An actor or a critic: `head(body([encoder(obs), extra]))`, where only the head is required."""

    keys: Sequence[str] | None
    encoder: nn.Module | None
    body: nn.Module | None
    head: nn.Module

    def __call__(self, obs: Any, extra: Array | None = None) -> Array:
        x = obs if self.keys is None else {key: obs[key] for key in self.keys}
        x = flatten((x if self.encoder is None else self.encoder(x), extra))
        return self.head(x if self.body is None else self.body(x))


class Memory(nn.Module):
    """A GRU over an embedding of the observations. `embed` ends in the GRU's own size."""

    embed: Network
    size: int

    @nn.compact
    def __call__(self, carry: Array, obs: Any, done: Array | None = None) -> Array:
        """The state after `obs`, or with `done`, after each of `obs[time, env]`.

        In a sequence it starts from zeros again after a step that is `done`.
        """
        cell = nn.GRUCell(self.size, name="gru")
        if done is None:
            return cell(carry, self.embed(obs))[0]

        def step(cell: nn.Module, carry: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            carry = cell(carry, row[0])[0]
            return jnp.where(row[1][:, None], 0, carry), carry

        inputs = self.embed(merge_leading(obs)).reshape(*done.shape, self.size)
        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(cell, carry, (inputs, done))[1]
