"""Action distributions. Each is over the last axis, and leading axes are the batch."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

Array = jax.Array


class Gaussian(NamedTuple):
    """Independent normals."""

    mean: Array
    log_std: Array

    def mode(self) -> Array:
        return self.mean

    def sample(self, key: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(
            key, self.mean.shape, self.mean.dtype
        )

    def log_prob(self, sample: Array) -> Array:
        z = (sample.reshape(self.mean.shape) - self.mean) * jnp.exp(-self.log_std)
        return jnp.sum(-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi), axis=-1)

    def entropy(self) -> Array:
        return jnp.sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e), axis=-1)

    def squashed_log_prob(self, sample: Array) -> Array:
        """log p(tanh(u)) = log p(u) - Σ log(1 - tanh²u), from the sample u before tanh.

        log(1 - tanh²u) = 2·(log 2 - u - softplus(-2u)) stays finite where tanh rounds to ±1.
        """
        log_slope = 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))
        return self.log_prob(sample) - log_slope.sum(axis=-1)


class Categorical(NamedTuple):
    logits: Array

    def mode(self) -> Array:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def sample(self, key: Array) -> Array:
        return jax.random.categorical(key, self.logits).astype(jnp.int32)

    def log_prob(self, sample: Array) -> Array:
        chosen = sample[..., None] == jnp.arange(self.logits.shape[-1])
        return jnp.sum(jnp.where(chosen, jax.nn.log_softmax(self.logits), 0), axis=-1)

    def entropy(self) -> Array:
        log_probs = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)
