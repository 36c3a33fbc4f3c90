"""A residual network in which nothing can grow: not its features, its weights or their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu.networks import Activation

_MOMENTUM, _EXPANSION = 0.01, 4
_ROUNDING = 1e-5


class UnitNetwork(nn.Module):
    """BatchNorm; for each width a layer and `blocks` residual blocks; RMSNorm; a linear output.

    Keep its weights on their spheres with `to_unit_norms`. Its running statistics are the
    collection "statistics".

    Attributes:
        row_mean: Averages `[row, feature]` over the batch, which BatchNorm then goes by and
            follows. With None it goes by the running statistics.
    """

    widths: Sequence[int]
    blocks: int
    output_size: int
    activation: Activation = "relu"
    bfloat16: bool = False
    row_mean: Callable[[Array], Array] | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        activation = getattr(nn, self.activation)

        def dense(name: str, x: Array, size: int, bfloat16: bool = self.bfloat16) -> Array:
            layer = nn.Dense(
                size,
                use_bias=name == "output",
                kernel_init=nn.initializers.lecun_uniform(),
                dtype=jnp.bfloat16 if bfloat16 else jnp.float32,
                name=name,
            )
            return layer(x).astype(jnp.float32)

        def layer(name: str, x: Array, size: int) -> Array:
            return activation(_BatchNorm(self.row_mean, name=f"{name}_norm")(dense(name, x, size)))

        x = _BatchNorm(self.row_mean, name="input_norm")(x)
        for k, width in enumerate(self.widths):
            x = dense(f"hidden_{k}", x, width)
            for block in range(k * self.blocks, (k + 1) * self.blocks):
                wide = layer(f"block_{block}_in", x, _EXPANSION * width)
                x += layer(f"block_{block}_out", wide, width)
        return dense("output", nn.RMSNorm(name="final_norm")(x), self.output_size, bfloat16=False)


class _BatchNorm(nn.Module):
    """Unlike Flax's, it takes the mean from its caller, who knows the valid rows and the devices."""

    row_mean: Callable[[Array], Array] | None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[1:]
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        running_mean = self.variable("statistics", "mean", jnp.zeros, shape, jnp.float32)
        running_variance = self.variable("statistics", "variance", jnp.ones, shape, jnp.float32)
        mean, variance = running_mean.value, running_variance.value
        if self.row_mean is not None:
            mean = self.row_mean(x)
            variance = self.row_mean((x - mean) ** 2)
            running_mean.value += _MOMENTUM * (mean - running_mean.value)
            # A feature that does not vary says nothing of its scale. Were its variance to fall to
            # 0, the running mean's lag would be magnified, and another policy act than was trained.
            varies = variance > (_ROUNDING * mean) ** 2
            running_variance.value += _MOMENTUM * varies * (variance - running_variance.value)
        return (x - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias


def to_unit_norms(layers: dict[str, Any]) -> dict[str, Any]:
    """A `UnitNetwork`'s weights, each unit's with norm 1. Networks may lie along a first axis.

    A norm's scales and biases together get a mean square of 1 for each feature.
    """

    def project(layer: dict[str, Array]) -> dict[str, Array]:
        if (kernel := layer.get("kernel")) is not None:
            squares = (kernel**2).sum(-2, keepdims=True)
            return layer | {"kernel": kernel * jax.lax.rsqrt(squares + 1e-16)}
        squares = sum(array**2 for array in layer.values()).mean(-1, keepdims=True)  # type: ignore[union-attr]
        return {name: array * jax.lax.rsqrt(squares + 1e-16) for name, array in layer.items()}

    return {name: project(layer) for name, layer in layers.items()}
