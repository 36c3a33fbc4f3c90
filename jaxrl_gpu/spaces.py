"""Action spaces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.errors import UsageError, whole


class Box:
    """Continuous actions from `low` to `high`, both broadcast to `shape`."""

    dtype = np.dtype(np.float32)

    def __init__(self, low: Any, high: Any, shape: int | tuple[int, ...] | None = None) -> None:
        try:
            bounds = np.broadcast_arrays(np.array(low, np.float32), np.array(high, np.float32))
            shape = bounds[0].shape if shape is None else shape
            self.low, self.high = (np.broadcast_to(bound, shape) for bound in bounds)
        except ValueError as error:
            raise UsageError(
                f"A Box needs bounds of one shape, but has low={low}, high={high}, shape={shape}."
            ) from error
        self.shape: tuple[int, ...] = self.low.shape
        if not np.all(self.low <= self.high):
            raise UsageError(f"A Box needs low <= high, but has low={low} and high={high}.")

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def size(self) -> int:
        return self.low.size

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    def from_agent(self, action: jax.Array) -> jax.Array:
        """Maps [-1, 1] to the bounds and clips. A dimension with an infinite bound is not scaled."""
        finite = np.isfinite(self.low) & np.isfinite(self.high)
        low, high = np.where(finite, self.low, -1) / 2, np.where(finite, self.high, 1) / 2
        return jnp.clip(action * (high - low) + (high + low), self.low, self.high)

    def sample(self, key: jax.Array, batch: tuple[int, ...] = ()) -> jax.Array:
        return self.from_agent(jax.random.uniform(key, batch + self.shape, self.dtype, -1, 1))


@dataclass(frozen=True)
class Discrete:
    """One of the integers from 0 to `n - 1`."""

    n: int
    shape = ()
    dtype = np.dtype(np.int32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole("Discrete's n", self.n))

    def from_agent(self, action: jax.Array) -> jax.Array:
        return action

    def sample(self, key: jax.Array, batch: tuple[int, ...] = ()) -> jax.Array:
        return jax.random.randint(key, batch, 0, self.n, self.dtype)


Space = Box | Discrete
