"""Flax networks over batches `[env, ...]` of observations, which may be pytrees."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.ops.networks import stages
from jaxrl_gpu.kernels.ops.networks.network import apply_network
from jaxrl_gpu.spaces import is_privileged, without_privileged
from jaxrl_gpu.support.trees import Carry, Obs, Tree, merge_leading

__all__ = ["MLP", "ConvEncoder", "flatten"]

Activation = Literal["relu", "tanh", "elu", "silu", "gelu"]
"""Activation functions, by their names in Flax."""

_DERIVATIVES: dict[str, Callable[[Array], Array]] = {
    "relu": lambda y: y > 0,
    "tanh": lambda y: (1 + y) * (1 - y),
    "elu": lambda y: jnp.minimum(y + 1, 1),
}
"""Derivatives in terms of the output. An activation needs no entry here, but runs faster with one."""


def _as_float(leaf: Array) -> Array:
    """float32, with the 0 to 255 of an image mapped to 0 to 1."""
    return leaf.astype(jnp.float32) / 255 if leaf.dtype == jnp.uint8 else leaf.astype(jnp.float32)


def flatten(obs: object) -> Array:
    """One float32 row per observation. A dict's entries follow the order of their keys."""
    rows = [_as_float(a).reshape(a.shape[0], math.prod(a.shape[1:])) for a in jax.tree.leaves(obs)]
    return jnp.concatenate(rows, axis=1)


class MLP(nn.Module):
    """Hidden layers and a linear output, whose initial weights are scaled by `output_scale`.

    Attributes:
        layer_norm: LayerNorm before each hidden layer's activation.
        bfloat16: The hidden layers multiply in that type. The weights and the output stay float32.
        residual_blocks: Blocks of x + Dense(f(Dense(LayerNorm(x)))) after the hidden layers, at the
            last width, followed by a LayerNorm.
    """

    hidden_sizes: Sequence[int]
    output_size: int
    activation: Activation = "relu"
    output_scale: float = 1.0
    layer_norm: bool = False
    bfloat16: bool = False
    residual_blocks: int = 0

    @nn.compact
    def __call__(self, inputs: Tree) -> Array:
        x, network, params = flatten(inputs), list[stages.Stage](), list[Array]()
        function, derivative = getattr(nn, self.activation), _DERIVATIVES.get(self.activation)
        activation = stages.Activation(function, slope=derivative)
        width = x.shape[1]

        def dense(name: str, size: int, scale: float = 1.0, bfloat16: bool = self.bfloat16) -> None:
            nonlocal width
            network.append(stages.Dense(bfloat16))
            init = nn.initializers.variance_scaling(scale**2, "fan_in", "uniform")
            params.extend(_Affine("kernel", init, (width, size), name=name)())
            width = size

        def norm(name: str) -> None:
            network.append(stages.LayerNorm())
            params.extend(_Affine("scale", nn.initializers.ones, (width,), name=name)())

        for k, size in enumerate(self.hidden_sizes):
            dense(f"hidden_{k}", size)
            if self.layer_norm:
                norm(f"norm_{k}")
            network.append(activation)
        for k in range(self.residual_blocks):
            start = len(network)
            norm(f"block_{k}_norm")
            dense(f"block_{k}_in", width)
            network.append(activation)
            dense(f"block_{k}_out", width)
            network.append(stages.Skip(start))
        if self.residual_blocks:
            norm("final_norm")
        dense("output", self.output_size, self.output_scale, bfloat16=False)
        return apply_network(tuple(network), x, params)


class _Affine(nn.Module):
    """The parameters of a dense layer or a LayerNorm: a weight array and a bias."""

    weight_name: str
    weight_init: nn.initializers.Initializer
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        weight = self.param(self.weight_name, self.weight_init, self.shape, jnp.float32)
        return weight, self.param("bias", nn.initializers.zeros, self.shape[-1:], jnp.float32)


class ConvEncoder(nn.Module):
    """Unpadded ReLU convolutions over each `[height, width, channel]` entry of an observation.

    Other entries pass through. The defaults are those of Mnih et al. (2015), for 84 × 84 images.

    Attributes:
        stacked_frames: Treat an entry with more axes, as `History` gives, as a frame stack, whose
            frames become channels. Otherwise it passes through too.
    """

    channels: Sequence[int] = (32, 64, 64)
    kernel_sizes: Sequence[int] = (8, 4, 3)
    strides: Sequence[int] = (4, 2, 1)
    bfloat16: bool = False
    stacked_frames: bool = True

    @nn.compact
    def __call__(self, obs: Obs) -> Array:
        if not len(self.channels) == len(self.kernel_sizes) == len(self.strides):
            raise UsageError("ConvEncoder needs as many kernel_sizes and strides as channels.")
        leaves = jax.tree.leaves(obs)
        if self.stacked_frames:
            leaves = [_frames_as_channels(leaf) if leaf.ndim > 4 else leaf for leaf in leaves]
        if not any(leaf.ndim == 4 for leaf in leaves):
            shapes = ", ".join(str(leaf.shape[1:]) for leaf in leaves)
            raise UsageError(f"ConvEncoder needs a [height, width, channel] image, not {shapes}.")
        return flatten([self._encode(leaf) if leaf.ndim == 4 else leaf for leaf in leaves])

    def _encode(self, image: Array) -> Array:
        x, dtype = _as_float(image), jnp.bfloat16 if self.bfloat16 else jnp.float32
        layers = zip(self.channels, self.kernel_sizes, self.strides, strict=True)
        for channels, size, stride in layers:
            if min(x.shape[1:3]) < size:
                raise UsageError(
                    f"An image of shape {image.shape[1:]} is too small for ConvEncoder. Lower its "
                    "kernel_sizes or strides, and put the channels last."
                )
            x = nn.relu(nn.Conv(channels, (size, size), stride, "VALID", dtype=dtype)(x))
        return x


def _frames_as_channels(stack: Array) -> Array:
    """`[env, frame, height, width, channel]` to `[env, height, width, frame · channel]`."""
    rows, *frames, height, width, channels = stack.shape
    by_pixel = jnp.moveaxis(stack, (-3, -2), (1, 2))
    return by_pixel.reshape(rows, height, width, math.prod(frames) * channels)


class View(NamedTuple):
    """The part of an observation that a network reads."""

    keys: Sequence[str] | None
    """The entries of a dict, or None for the whole observation."""
    privileged: bool
    """Whether that includes privileged entries which `keys` does not name."""

    def of(self, obs: Any) -> Any:
        public = obs if self.privileged else without_privileged(obs)
        if self.keys is None:
            return public
        return {key: obs[key] if is_privileged(key) else public[key] for key in self.keys}


class Network(nn.Module):
    """An actor or a critic: `head(body([encoder(obs), extra]))`, where only the head is required."""

    view: View
    encoder: nn.Module | None
    body: nn.Module | None
    head: nn.Module

    def __call__(self, obs: Obs, extra: Carry = None) -> Array:
        obs = self.view.of(obs)
        features = flatten((obs if self.encoder is None else self.encoder(obs), extra))
        return self.head(features if self.body is None else self.body(features))


class GRU(nn.Module):
    """A GRU over an embedding of the observations. `embed` ends in the GRU's own size."""

    embed: Network
    size: int

    @nn.compact
    def __call__(self, carry: Array, obs: Obs, done: Array | None = None) -> Array:
        """The state after `obs`, or with `done`, after each of `obs[time, env]`."""
        cell = nn.GRUCell(self.size, name="gru")
        if done is None:
            return cell(carry, self.embed(obs))[0]

        def step(cell: nn.Module, carry: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            embedded, ended = row
            carry, _ = cell(carry, embedded)
            return jnp.where(ended[:, None], 0, carry), carry

        inputs = self.embed(merge_leading(obs)).reshape(*done.shape, self.size)
        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(cell, carry, (inputs, done))[1]
