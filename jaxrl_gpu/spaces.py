"""Action spaces, as in Gymnasium, and the names in observations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.support.trees import Action, Key, children

NO_BOUND = 1e9  # simulators write 1e10, or the largest float, where they mean infinity
_MOST_ELEMENTS = 2**20


class _BaseSpace:
    """Base of all spaces. Two are equal if they print alike."""

    @property
    def parts(self) -> Any:
        """A tree like an action's, with a `Box` or a `Choices` for each array."""
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BaseSpace) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class Box(_BaseSpace):
    """Continuous actions from `low` to `high`, both broadcast to `shape`.

    Args:
        exact: Keep a bound of 1e9 or more in size. By default it stands for no bound.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        shape: int | tuple[int, ...] | None = None,
        *,
        exact: bool = False,
    ) -> None:
        try:
            lowest, highest = np.broadcast_arrays(np.array(low, float), np.array(high, float))
            if not exact:
                lowest = np.where(lowest <= -NO_BOUND, -np.inf, lowest)
                highest = np.where(highest >= NO_BOUND, np.inf, highest)
            shape = lowest.shape if shape is None else shape
            self.low = np.broadcast_to(lowest.astype(np.float32), shape)
            self.high = np.broadcast_to(highest.astype(np.float32), shape)
        except ValueError as error:
            raise UsageError(
                f"A Box needs bounds of one shape, but has low={low!s}, high={high!s}, shape={shape}."
            ) from error
        self.shape: tuple[int, ...] = self.low.shape
        check_int("A Box's size", self.size, 0, _MOST_ELEMENTS)
        if not np.all(self.low <= self.high):
            raise UsageError(f"A Box needs low <= high, but has low={low!s} and high={high!s}.")

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"

    @property
    def size(self) -> int:
        return self.low.size

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    def from_agent(self, action: Any) -> jax.Array:
        """Maps [-1, 1] to the bounds and clips. A dimension with an infinite bound is not scaled."""
        finite = np.isfinite(self.low) & np.isfinite(self.high)
        low, high = np.where(finite, self.low, -1) / 2, np.where(finite, self.high, 1) / 2
        return jnp.clip(action * (high - low) + (high + low), self.low, self.high)

    def sample(self, key: Key, batch: tuple[int, ...] = ()) -> jax.Array:
        return self.from_agent(jax.random.uniform(key, batch + self.shape, self.dtype, -1, 1))


class Choices(_BaseSpace):
    """Base of the discrete spaces. An element has `nvec` values from `start`; agents count from 0."""

    nvec: np.ndarray
    start: Any = 0
    dtype: np.dtype = np.dtype(np.int32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.nvec.shape

    def from_agent(self, action: Any) -> jax.Array:
        return jnp.asarray(action + self.start if np.any(self.start) else action, self.dtype)

    def sample(self, key: Key, batch: tuple[int, ...] = ()) -> jax.Array:
        return self.from_agent(jax.random.randint(key, batch + self.shape, 0, self.nvec, jnp.int32))

    def one_hot(self, values: Any) -> Any:
        """`values` one-hot on a new last axis of length `nvec.max()`, in NumPy or in JAX."""
        return ((values - self.start)[..., None] == np.arange(self.nvec.max())).astype(np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class Discrete(Choices):
    """One of the `n` integers from `start` on."""

    n: int
    start: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", check_int("Discrete's n", self.n))
        object.__setattr__(self, "start", check_int("Discrete's start", self.start, low=-(2**30)))
        object.__setattr__(self, "nvec", np.array(self.n, np.int32))

    def __repr__(self) -> str:
        return f"Discrete(n={self.n}{f', start={self.start}' if self.start else ''})"


class MultiDiscrete(Choices):
    """An array of integers, each of which is one of the `nvec` from its `start` on."""

    def __init__(self, nvec: ArrayLike, *, start: ArrayLike | None = None) -> None:
        counts, firsts = np.array(nvec, object), np.array(0 if start is None else start, object)
        if not counts.ndim or not counts.size or firsts.shape not in ((), counts.shape):
            raise UsageError(
                "A MultiDiscrete needs counts such as [3, 4], and one start or as many, not "
                f"nvec={nvec!s} and start={start!s}."
            )
        for count, first in np.broadcast(counts, firsts):
            check_int("Each of MultiDiscrete's nvec", count)
            check_int("Each of MultiDiscrete's start", first, low=-(2**30))
        self.nvec = counts.astype(np.int32)
        self.start = np.broadcast_to(firsts, counts.shape).astype(np.int32)

    def __repr__(self) -> str:
        start = f", start={self.start.tolist()}" if self.start.any() else ""
        return f"MultiDiscrete({self.nvec.tolist()}{start})"


class MultiBinary(Choices):
    """Zeros and ones, of length or shape `n`."""

    dtype = np.dtype(np.int8)

    def __init__(self, n: int | Sequence[int]) -> None:
        shape = tuple(check_int("MultiBinary's n", size) for size in np.ravel(np.array(n, object)))
        check_int("MultiBinary's n", math.prod(shape), most=_MOST_ELEMENTS)
        self.n, self.nvec = shape if np.ndim(n) else shape[0], np.full(shape, 2, np.int32)

    def __repr__(self) -> str:
        return f"MultiBinary({list(self.shape)})"


class _Composite(_BaseSpace):
    """A space of several arrays, each in a space of its own."""

    spaces: Any

    def _check(self, inside: Sequence[object]) -> None:
        if not inside or not all(isinstance(space, Space) for space in inside):
            raise UsageError(f"{self} must hold some of jaxrl_gpu's own spaces, such as Box.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spaces!r})"

    def __getitem__(self, key: str | int) -> "Space":
        return self.spaces[key]

    @property
    def parts(self) -> Any:
        return jax.tree.map(lambda space: space.parts, self.spaces)

    def from_agent(self, action: Action) -> Action:
        return jax.tree.map(lambda part, own: part.from_agent(own), self.parts, action)

    def sample(self, key: Key, batch: tuple[int, ...] = ()) -> Action:
        parts, structure = jax.tree.flatten(self.parts)
        keys = jax.random.split(key, len(parts))
        samples = [part.sample(own, batch) for part, own in zip(parts, keys, strict=True)]
        return jax.tree.unflatten(structure, samples)


class Dict(_Composite):
    """A dict of actions: `Dict(gear=Discrete(3), push=Box(-1, 1, (2,)))`."""

    def __init__(self, spaces: Mapping[str, "Space"] | None = None, **named: "Space") -> None:
        given = dict(spaces or {}) | named
        if not all(isinstance(name, str) for name in given):
            raise UsageError(f"The names in a Dict must be strings, not {list(given)}.")
        self.spaces = dict(sorted(given.items()))
        self._check(list(given.values()))


class Tuple(_Composite):
    """A tuple of actions: `Tuple([Discrete(3), Box(-1, 1, (2,))])`."""

    def __init__(self, spaces: Sequence["Space"]) -> None:
        self.spaces = tuple(spaces)
        self._check(self.spaces)


Space: TypeAlias = Box | Discrete | MultiDiscrete | MultiBinary | Dict | Tuple


def shapes_in(space: Space, *batch: int) -> Any:
    """A batch of actions, as a tree of `jax.ShapeDtypeStruct`."""
    return jax.tree.map(lambda p: jax.ShapeDtypeStruct((*batch, *p.shape), p.dtype), space.parts)


def entries_of(space: Space, action: Any) -> list[Any]:
    """A user's action as one entry for each simple space, whatever kind of dict or tuple holds it."""
    if isinstance(space, Dict):
        if not isinstance(action, Mapping) or action.keys() != space.spaces.keys():
            raise UsageError(f"The actions must be a dict with the entries {list(space.spaces)}.")
        return [entry for k, part in space.spaces.items() for entry in entries_of(part, action[k])]
    if isinstance(space, Tuple):
        if not isinstance(action, tuple | list) or len(action) != len(space.spaces):
            raise UsageError(f"The actions must be a tuple of length {len(space.spaces)}.")
        return [entry for entries in map(entries_of, space.spaces, action) for entry in entries]
    return [action]


def without_huge_bounds(space: Space) -> Any:
    """The `parts` of `space`, as they would be had no `Box` been made `exact`."""
    return jax.tree.map(lambda p: Box(p.low, p.high) if isinstance(p, Box) else p, space.parts)


ACTION_MASK = "action_mask"  # the entry of an observation that marks the allowed discrete actions


def is_privileged(name: object) -> bool:
    """Whether only an asymmetric critic sees this entry, by Playground's and Isaac Lab's names."""
    return name == "critic" or str(name).startswith("privileged")


def without_privileged(obs: Any) -> Any:
    """`obs` without privileged entries, at any depth. A dict drops them; other nodes hold None."""
    if obs is None or jax.tree_util.all_leaves([obs]):
        return obs
    entries, node = children(obs)
    kept = {k: None if is_privileged(k) else without_privileged(v) for k, v in entries.items()}
    public = node.unflatten(kept.values())
    if isinstance(public, dict):
        for name in [name for name in public if is_privileged(name)]:
            del public[name]
    return public
