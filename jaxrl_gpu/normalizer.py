"""Running means and variances, to standardise observations and values."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

__all__ = ["Normalizer"]

_EPSILON = 1e-8


class Normalizer(NamedTuple):
    """Statistics for each element of a pytree. Images (`uint8`) and booleans have none."""

    count: jax.Array  # type: ignore[assignment]
    mean: Any
    variance: Any

    @classmethod
    def create(cls, like: Any) -> Normalizer:
        """For samples with the shapes of `like`. Until its first update it changes nothing."""

        def full(value: float) -> Any:
            return jax.tree.map(
                lambda s: jnp.full(s.shape if _tracked(s) else 0, value, jnp.float32), like
            )

        return cls(jnp.zeros((), jnp.float32), full(0.0), full(1.0))

    def update(self, batch: Any, valid: jax.Array, axis_name: str | None = None) -> Normalizer:
        """Merges in the rows of `batch` that are `valid`, from all devices (Chan et al., 1979)."""

        def total(rows: jax.Array) -> jax.Array:
            mask = valid.reshape(valid.shape + (1,) * (rows.ndim - valid.ndim))
            local = jnp.where(mask, rows, 0).sum(range(valid.ndim))
            return local if axis_name is None else jax.lax.psum(local, axis_name)

        added = total(jnp.ones(valid.shape, jnp.float32))
        share, size = added / jnp.maximum(self.count + added, 1), jnp.maximum(added, 1)

        def merge(rows: jax.Array, mean: jax.Array, variance: jax.Array) -> tuple[Any, Any]:
            if not _tracked(rows):
                return mean, variance
            # Sums are taken around a nearby value, so a large offset costs no precision.
            rows = rows.astype(jnp.float32)
            centre = mean + total(rows - mean) / size
            offset = total(rows - centre) / size
            spread = jnp.maximum(total((rows - centre) ** 2) / size - offset**2, 0)
            gap = centre - mean + offset
            variance = (1 - share) * (variance + share * gap**2) + share * spread
            return mean + share * gap, variance

        merged = jax.tree.map(merge, batch, self.mean, self.variance)
        mean, variance = jax.tree.transpose(
            jax.tree.structure(batch), jax.tree.structure((0, 0)), merged
        )
        return Normalizer(self.count + added, mean, variance)

    def normalize(self, batch: Any, clip: float = 10.0) -> Any:
        """Standardises and clips. Before the first update, it does neither."""
        limit = jnp.where(self.count > 0, clip, jnp.inf)

        def one(rows: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
            if not _tracked(rows):
                return rows
            return jnp.clip((rows - mean) * jax.lax.rsqrt(variance + _EPSILON), -limit, limit)

        return jax.tree.map(one, batch, self.mean, self.variance)

    def restore(self, standardised: Any) -> Any:
        """The inverse of `normalize`, for floats that it did not clip."""
        return jax.tree.map(
            lambda rows, mean, variance: rows * jnp.sqrt(variance + _EPSILON) + mean,
            standardised,
            self.mean,
            self.variance,
        )


def _tracked(leaf: Any) -> bool:
    return leaf.dtype not in (jnp.uint8, jnp.bool_)
