"""Running means and variances, to standardise observations and values."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxrl_gpu.support.trees import Shapes, T, Tree, zeros_like

__all__ = ["Normalizer"]

_EPSILON = 1e-8


class Normalizer(NamedTuple):
    """Statistics for each element of a pytree. Booleans have none, and pass through.

    Attributes:
        count: The samples so far. It may be a tree with one number for each array.
    """

    count: Tree  # type: ignore[assignment]
    mean: Tree
    variance: Tree

    @classmethod
    def create(cls, like: Tree | Shapes, uint8: bool = False, integers: bool = True) -> Self:
        """For samples with the shapes of `like`. Until its first update it changes no float.

        Args:
            uint8: Standardise those too, since they may be small codes and not pixels. With three
                axes or more they share one statistic for each channel, and start out divided by 255.
            integers: Standardise the other integer types.
        """

        def shape(leaf: jax.ShapeDtypeStruct) -> tuple[int, ...]:
            wanted = uint8 if leaf.dtype == jnp.uint8 else integers
            if leaf.dtype == jnp.bool_ or (jnp.issubdtype(leaf.dtype, jnp.integer) and not wanted):
                return (0,)
            return leaf.shape[-1:] if _is_image(leaf) else leaf.shape

        def first_variance(leaf: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.full(shape(leaf), 255**2 if _is_image(leaf) else 1, jnp.float32)

        variance = jax.tree.map(first_variance, like)
        return cls(jnp.zeros((), jnp.float32), zeros_like(variance), variance)

    def update(self, batch: Tree, valid: jax.Array, axis_name: str | None = None) -> Self:
        """Merges in the rows of `batch` that are `valid`, from all devices (Chan et al., 1979)."""

        def total(rows: jax.Array) -> jax.Array:
            mask = valid.reshape(valid.shape + (1,) * (rows.ndim - valid.ndim))
            local = jnp.where(mask, rows, 0).sum(range(valid.ndim))
            return local if axis_name is None else jax.lax.psum(local, axis_name)

        added = total(jnp.ones(valid.shape, jnp.float32))
        size = jnp.maximum(added, 1)

        def merge(rows: jax.Array, count: jax.Array, mean: jax.Array, variance: jax.Array) -> Tree:
            if not mean.size:
                return mean, variance
            share = added / jnp.maximum(count + added, 1)
            shared = range(rows.ndim - valid.ndim - mean.ndim)  # an image's height and width

            def average(rows: jax.Array) -> jax.Array:
                return total(rows).mean(shared) / size

            # Sums are taken around a nearby value, so a large offset costs no precision.
            rows = rows.astype(jnp.float32)
            centre = mean + average(rows - mean)
            offset = average(rows - centre)
            spread = jnp.maximum(average((rows - centre) ** 2) - offset**2, 0)
            gap = centre - mean + offset
            variance = (1 - share) * (variance + share * gap**2) + share * spread
            return mean + share * gap, variance

        merged = jax.tree.map(merge, batch, self._counts(), self.mean, self.variance)
        mean, variance = jax.tree.transpose(jax.tree.structure(batch), None, merged)
        count = jax.tree.map(lambda count: count + added, self.count)
        return self._replace(count=count, mean=mean, variance=variance)

    def _counts(self) -> Tree:
        """One for each array."""
        return jax.tree.broadcast(self.count, self.mean)

    def normalize(self, batch: T, clip: float = 10.0) -> T:
        """Standardises and clips. Before the first update, it does neither."""

        def one(
            rows: jax.Array, count: jax.Array, mean: jax.Array, variance: jax.Array
        ) -> jax.Array:
            if not mean.size:
                return rows
            limit = jnp.where(count > 0, clip, jnp.inf)
            return jnp.clip((rows - mean) * jax.lax.rsqrt(variance + _EPSILON), -limit, limit)

        return jax.tree.map(one, batch, self._counts(), self.mean, self.variance)

    def restore(self, standardised: T) -> T:
        """The inverse of `normalize`, for floats that it did not clip."""
        return jax.tree.map(
            lambda rows, mean, variance: rows * jnp.sqrt(variance + _EPSILON) + mean,
            standardised,
            self.mean,
            self.variance,
        )


def standardize(values: jax.Array, valid: jax.Array, axis_name: str | None) -> jax.Array:
    """By the mean and the deviation of the `valid` ones. A rare large value stays large."""
    statistics = Normalizer.create(values.ravel()[0]).update(values, valid, axis_name)
    return statistics.normalize(values, clip=jnp.inf)


def _is_image(leaf: jax.ShapeDtypeStruct) -> bool:
    return leaf.dtype == jnp.uint8 and len(leaf.shape) >= 3
