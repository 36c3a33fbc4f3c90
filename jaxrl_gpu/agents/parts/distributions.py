"""Action distributions, and the observation's `action_mask`, which is 0 for each illegal action.

A distribution is over the last axis, and leading axes are the batch.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_gpu.agents.base import Spec
from jaxrl_gpu.errors import CannotLearn
from jaxrl_gpu.kernels.ops import noise
from jaxrl_gpu.networks import flatten
from jaxrl_gpu.spaces import (
    ACTION_MASK,
    Box,
    Choices,
    Discrete,
    MultiBinary,
    Space,
    without_privileged,
)
from jaxrl_gpu.support.trees import Action, Key, Tree, children

_MAX_UNROLLED = 32


class Gaussian(NamedTuple):
    """A diagonal Gaussian."""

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

    def squashed_sample(self, key: Key) -> tuple[Array, Array]:
        """tanh of a sample, and its log-probability."""
        sample = self.sample(key)
        return jnp.tanh(sample), Squashed(self.mean, self.log_std).log_prob(sample)


class Squashed(Gaussian):
    """A tanh-squashed Gaussian. Samples are the pre-tanh u, and densities are those of tanh(u)."""

    def log_prob(self, sample: Any) -> Array:
        """log p(tanh(u)) = log p(u) - Σ log(1 - tanh²u)."""
        return super().log_prob(sample) - sum_last(_log_tanh_slope(sample.reshape(self.mean.shape)))

    def entropy(self) -> Array:
        """H(u) + E[log(1 - tanh²u)]. Gauss-Hermite quadrature gives the expectation without a key."""
        points, weights = np.polynomial.hermite_e.hermegauss(7)
        pairs = zip(points.tolist(), (weights / weights.sum()).tolist(), strict=True)
        std = jnp.exp(self.log_std)
        terms = [weight * _log_tanh_slope(self.mean + z * std) for z, weight in pairs]
        return super().entropy() + sum_last(sum(terms[1:], terms[0]))


def _log_tanh_slope(u: Array) -> Array:
    """log(1 - tanh²u), in a form that stays finite where tanh rounds to ±1."""
    return 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))


class Categorical(NamedTuple):
    """A distribution over the indices of `logits`."""

    logits: Array

    def mode(self) -> Array:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def sample(self, key: Key) -> Array:
        return Categorical(self.logits + noise.gumbel(key, self.logits.shape)).mode()

    def log_prob(self, sample: Any) -> Array:
        chosen = sample[..., None] == jnp.arange(self.logits.shape[-1])
        return sum_last(jnp.where(chosen, _log_softmax(self.logits), 0))

    def entropy(self) -> Array:
        log_probs = _log_softmax(self.logits)
        return -sum_last(jnp.exp(log_probs) * log_probs)


class Independent(NamedTuple):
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


Distribution = Gaussian | Categorical | Independent


def count_outputs(space: Space) -> int:
    """The actor's outputs: a mean per continuous element, and logits padded to the widest choice."""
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
    """The policy for an actor's `[row, count_outputs]` outputs and `count_continuous` log-stds."""
    simple, structure = jax.tree.flatten(space.parts)
    parts: list[Gaussian | Categorical] = []
    for part, own_mask in zip(simple, _split_mask(space.parts, mask), strict=True):
        size = count_outputs(part)
        own, outputs = outputs[:, :size], outputs[:, size:]
        if isinstance(part, Choices):
            logits = own.reshape(len(own), *part.shape, -1)
            parts.append(Categorical(_mask_logits(part, logits, own_mask)))
        else:
            parts.append(gaussian(own, log_std[..., :size]))
            log_std = log_std[..., size:]
    return parts[0] if isinstance(space, Box | Discrete) else Independent(parts, structure)


def unflatten(space: Space, sample: Action) -> Action:
    """Reshapes a `Gaussian`'s flat samples to the shapes of the space."""
    return jax.tree.map(lambda part, a: a.reshape(len(a), *part.shape), space.parts, sample)


def squash(space: Space, sample: Action) -> Action:
    """Applies tanh to the continuous arrays of an action."""
    return jax.tree.map(lambda p, a: jnp.tanh(a) if isinstance(p, Box) else a, space.parts, sample)


class MaskMismatch(CannotLearn):
    """The action mask does not fit the action space."""


def find_mask(obs: object) -> Tree | None:
    """The `action_mask` entry, at any depth. One outside privileged entries is preferred."""
    public = _first_mask(without_privileged(obs))
    return _first_mask(obs) if public is None else public


def _first_mask(obs: object) -> Tree | None:
    inside = {} if jax.tree_util.all_leaves([obs]) else children(obs)[0]
    if ACTION_MASK in inside:
        return inside[ACTION_MASK]
    return next((mask for mask in map(_first_mask, inside.values()) if mask is not None), None)


def _split_mask(parts: Any, mask: Any) -> list[Array | None]:
    """For each of a space's `parts`, a `[row, value]` array of ones and zeros, or None."""
    leaves = jax.tree.leaves(parts)
    widths = [int(part.nvec.sum()) if isinstance(part, Choices) else 0 for part in leaves]
    if mask is None or not any(widths):
        return [None] * len(leaves)
    if isinstance(parts, dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - parts.keys():
            raise MaskMismatch(f"{ACTION_MASK} has {sorted(unknown)}, and the actions {[*parts]}.")
        return [own for name, part in parts.items() for own in _split_mask(part, mask.get(name))]
    if isinstance(parts, tuple) and isinstance(mask, tuple | list) and len(mask) == len(parts):
        return [own for k, part in enumerate(parts) for own in _split_mask(part, mask[k])]

    flat = (flatten(mask) != 0).astype(jnp.float32)
    if isinstance(parts, MultiBinary) and flat.shape[1] == parts.nvec.size:  # 0 is always allowed
        pairs = jnp.concatenate([jnp.ones_like(flat)[..., None], flat[..., None]], axis=2)
        return [pairs.reshape(len(flat), -1)]
    if flat.shape[1] != sum(widths):
        raise MaskMismatch(
            f"The observation's {ACTION_MASK} has {flat.shape[1]} elements, and {parts} needs "
            f"{sum(widths)}: one for each value of each choice. If it is no mask, rename it."
        )
    ends = np.cumsum(widths)
    return [flat[:, end - n : end] if n else None for n, end in zip(widths, ends, strict=True)]


def has_mask(spec: Spec) -> bool:
    """Whether the observation has a mask for these actions. Raises if it does not fit."""
    mask = jax.eval_shape(lambda: find_mask(spec.blank_obs()))
    split = jax.eval_shape(functools.partial(_split_mask, spec.action_space.parts), mask)
    return any(own is not None for own in split)


def _mask_logits(space: Choices, logits: Array, mask: Array | None) -> Array:
    """`[row, *shape, value]` logits under which masked values have probability 0, unless all are."""
    counts, widest = space.nvec.ravel(), space.nvec.max()
    if mask is None and counts.min() == widest:
        return logits
    allowed = jnp.ones((len(logits), counts.sum())) if mask is None else mask
    if counts.min() < widest:  # padding ranks below masked values
        pieces = jnp.split(allowed, np.cumsum(counts)[:-1], axis=1)
        padding = [jnp.full((len(logits), widest - count), -1.0) for count in counts]
        pairs = zip(pieces, padding, strict=True)
        allowed = jnp.concatenate([a for pair in pairs for a in pair if a.size], axis=1)
    allowed = allowed.reshape(logits.shape)
    # Not -∞, which would make the entropy 0·∞.
    return jnp.where(allowed == allowed.max(-1, keepdims=True), logits, -1e30)


def _unrolled(op: Callable[[Array, Array], Array], reduce: Callable[..., Array], x: Array) -> Array:
    """Reduces the last axis elementwise if it is short, so that XLA fuses it with its neighbours.

    A `reduce` is a pass of its own, which on a CPU takes as long as an entire network.
    """
    if not 0 < x.shape[-1] <= _MAX_UNROLLED:
        return reduce(x, axis=-1)
    return functools.reduce(op, [x[..., k] for k in range(x.shape[-1])])


@jax.custom_jvp
def sum_last(x: Array) -> Array:
    return _unrolled(jnp.add, jnp.sum, x)


# The gradient is then a broadcast, and not a sum of padded columns.
sum_last.defjvps(lambda tangent, result, x: tangent.sum(-1))


def _log_softmax(logits: Array) -> Array:
    shifted = logits - _unrolled(jnp.maximum, jnp.max, jax.lax.stop_gradient(logits))[..., None]
    return shifted - jnp.log(sum_last(jnp.exp(shifted)))[..., None]
