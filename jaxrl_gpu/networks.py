"""Flax networks over batches `[env, ...]` of observations, which may be pytrees."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_gpu.errors import UsageError, choose, whole
from jaxrl_gpu.kernels.mlp import relu_network

__all__ = ["MLP", "flatten", "select"]

Activation = Literal["relu", "tanh", "elu", "silu", "gelu"]
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "tanh": nn.tanh,
    "elu": nn.elu,
    "silu": nn.silu,
    "gelu": nn.gelu,
}


def select(obs: Any, keys: Sequence[str] | None) -> Any:
    """The named entries of a dict observation, or with None, all of any observation."""
    return obs if keys is None else {key: obs[key] for key in keys}


def as_float(leaf: jax.Array) -> jax.Array:
    """float32, with the 0 to 255 of an image mapped to 0 to 1."""
    return leaf.astype(jnp.float32) / 255 if leaf.dtype == jnp.uint8 else leaf.astype(jnp.float32)


def flatten(obs: Any) -> jax.Array:
    """One float32 row per observation. A dict's entries follow the order of their keys."""
    rows = [
        as_float(leaf).reshape(len(leaf), math.prod(leaf.shape[1:]))
        for leaf in jax.tree.leaves(obs)
    ]
    return jnp.concatenate(rows, axis=1)


class MLP(nn.Module):
    """Hidden layers and a linear output, whose first weights are scaled by `output_scale`."""

    hidden_sizes: Sequence[int]
    output_size: int
    activation: Activation = "relu"
    output_scale: float = 1.0
    layer_norm: bool = False

    @nn.compact
    def __call__(self, inputs: Any) -> jax.Array:
        x = flatten(inputs)
        widths = [x.shape[1], *self.hidden_sizes]
        hidden = [
            _Layer(shape, 1.0, name=f"hidden_{k}")() for k, shape in enumerate(pairwise(widths))
        ]
        output = _Layer((widths[-1], self.output_size), self.output_scale, name="output")()
        if self.activation == "relu" and not self.layer_norm:
            return relu_network(x, [*hidden, output])
        for k, (weights, bias) in enumerate(hidden):
            x = x @ weights + bias
            x = nn.LayerNorm(name=f"norm_{k}")(x) if self.layer_norm else x
            x = ACTIVATIONS[self.activation](x)
        return x @ output[0] + output[1]


class _Layer(nn.Module):
    """The weights and bias of a dense layer."""

    shape: tuple[int, int]
    scale: float

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        weights = nn.initializers.variance_scaling(self.scale**2, "fan_in", "uniform")
        return (
            self.param("kernel", weights, self.shape, jnp.float32),
            self.param("bias", nn.initializers.zeros, self.shape[1:], jnp.float32),
        )


def check_network_settings(agent: Any, obs: Any) -> None:
    """Checks the `hidden_sizes`, `activation`, `actor_keys` and `critic_keys` of an agent."""
    if not isinstance(agent.hidden_sizes, tuple):
        raise UsageError(
            f"hidden_sizes must be a tuple such as (64, 64), not {agent.hidden_sizes!r}."
        )
    for size in agent.hidden_sizes:
        whole("Each of hidden_sizes", size)
    for name in ("actor_keys", "critic_keys"):
        keys = getattr(agent, name)
        if keys is None:
            continue
        if not isinstance(obs, Mapping):
            raise UsageError(f"{name} is set, but the observation is not a dict. Leave it at None.")
        if isinstance(keys, str) or not keys:
            raise UsageError(f"{name} must be a tuple of some of {tuple(obs)}, not {keys!r}.")
        for key in keys:
            if key not in obs:
                meant = choose(f"observation key in {name}", key, obs)
                raise UsageError(f"{name} has '{key}', which the observation spells '{meant}'.")
