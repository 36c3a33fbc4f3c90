"""Action distributions. Each is over the last axis, and leading axes are the batch."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_gpu.agents.parts.masks import rule_out, split_mask
from jaxrl_gpu.agents.parts.rows import log_softmax, sum_last
from jaxrl_gpu.kernels.ops import noise
from jaxrl_gpu.spaces import Box, Choices, Discrete, Space
from jaxrl_gpu.support.trees import Action, Key, Tree


class Gaussian(NamedTuple):
    """Independent normals."""

    mean: Array
    log_std: Array

    def mode(self) -> Array:
        return self.mean

    def sample(self, key: Key) -> Array:
        return self.mean + jnp.exp(self.log_std) * noise.normal(key, self.mean.shape)

    def log_prob(self, sample: Any) -> Array:
        z = (sample.reshape(self.mean.shape) - self.mean) * jnp.exp(-self.log_std)
        return -0.5 * sum_last(z**2) - sum_last(self.log_std + 0.5 * math.log(2 * math.pi))

    def entropy(self) -> Array:
        return sum_last(self.log_std + 0.5 * math.log(2 * math.pi * math.e))

    def squashed_log_prob(self, sample: Array) -> Array:
        """log p(tanh(u)) = log p(u) - Σ log(1 - tanh²u), from the sample u before tanh."""
        return self.log_prob(sample) - sum_last(_log_slope(sample))

    def squashed_sample(self, key: Key) -> tuple[Array, Array]:
        """tanh of a sample, and its log-probability."""
        sample = self.sample(key)
        return jnp.tanh(sample), self.squashed_log_prob(sample)


class Squashed(Gaussian):
    """The distribution of tanh(u). Its samples are the normal u, and its probabilities tanh(u)'s."""

    def log_prob(self, sample: Any) -> Array:
        return Gaussian(*self).squashed_log_prob(sample.reshape(self.mean.shape))

    def entropy(self) -> Array:
        """H(u) + E[log(1 - tanh²u)]. The mean is by Gauss-Hermite quadrature, so it needs no key."""
        points, weights = np.polynomial.hermite_e.hermegauss(7)
        pairs = zip(points.tolist(), (weights / weights.sum()).tolist(), strict=True)
        terms = [weight * _log_slope(self.mean + z * jnp.exp(self.log_std)) for z, weight in pairs]
        return super().entropy() + sum_last(sum(terms[1:], terms[0]))


def _log_slope(u: Array) -> Array:
    """log(1 - tanh²u), in a form that stays finite where tanh rounds to ±1."""
    return 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))


class Categorical(NamedTuple):
    """One of the integers below the number of logits."""

    logits: Array

    def mode(self) -> Array:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def sample(self, key: Key) -> Array:
        return Categorical(self.logits + noise.gumbel(key, self.logits.shape)).mode()

    def log_prob(self, sample: Any) -> Array:
        chosen = sample[..., None] == jnp.arange(self.logits.shape[-1])
        return sum_last(jnp.where(chosen, log_softmax(self.logits), 0))

    def entropy(self) -> Array:
        log_probs = log_softmax(self.logits)
        return -sum_last(jnp.exp(log_probs) * log_probs)


class Joint(NamedTuple):
    """Independent distributions for the arrays of an action. Only the first axis is the batch."""

    parts: list[Gaussian | Categorical]
    structure: Any

    def mode(self) -> Action:
        return self.structure.unflatten([part.mode() for part in self.parts])

    def sample(self, key: Key) -> Action:
        pairs = zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        return self.structure.unflatten([part.sample(key) for part, key in pairs])

    def log_prob(self, sample: Action) -> Array:
        pairs = zip(self.parts, jax.tree.leaves(sample), strict=True)
        return _sum_by_row([part.log_prob(own) for part, own in pairs])

    def entropy(self) -> Array:
        return _sum_by_row([part.entropy() for part in self.parts])


def _sum_by_row(terms: list[Array]) -> Array:
    return sum((term.sum(range(1, term.ndim)) for term in terms), jnp.float32(0))


Distribution = Gaussian | Categorical | Joint


def count_outputs(space: Space) -> int:
    """A mean for each continuous element, and as many logits for each choice as its widest has."""
    return sum(
        part.size if isinstance(part, Box) else part.nvec.size * int(part.nvec.max())
        for part in jax.tree.leaves(space.parts)
    )


def count_continuous(space: Space) -> int:
    return sum(part.size for part in jax.tree.leaves(space.parts) if isinstance(part, Box))


def distribution_over(
    space: Space,
    outputs: Array,
    log_std: Any,
    mask: Tree | None,
    gaussian: type[Gaussian] = Gaussian,
) -> Distribution:
    """From an actor's `[row, count_outputs]` outputs, and `count_continuous` log-deviations."""
    simple, structure = jax.tree.flatten(space.parts)
    parts: list[Gaussian | Categorical] = []
    for part, own_mask in zip(simple, split_mask(space, mask), strict=True):
        size = count_outputs(part)
        own, outputs = outputs[:, :size], outputs[:, size:]
        if isinstance(part, Choices):
            parts.append(
                Categorical(rule_out(part, own.reshape(len(own), *part.shape, -1), own_mask))
            )
        else:
            parts.append(gaussian(own, log_std[..., :size]))
            log_std = log_std[..., size:]
    return parts[0] if isinstance(space, Box | Discrete) else Joint(parts, structure)


def shaped(space: Space, sample: Action) -> Action:
    """A `Gaussian`'s samples are flat. This gives them the shapes of the space."""
    return jax.tree.map(lambda part, a: a.reshape(len(a), *part.shape), space.parts, sample)


def squashed(space: Space, sample: Action) -> Action:
    """With tanh applied to the continuous arrays."""
    return jax.tree.map(
        lambda part, a: jnp.tanh(a) if isinstance(part, Box) else a, space.parts, sample
    )
