"""What an environment is."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxrl_gpu.spaces import Space


class Outcome(NamedTuple):
    """What one step gave.

    Attributes:
        obs: An array, or a pytree of arrays.
        terminated: The task itself ended, so nothing more can be earned.
        truncated: The episode was cut short. The time limit is not the environment's job.
        metrics: Scalars whose sums over each episode are logged.
    """

    obs: Any
    reward: Any
    terminated: Any = False
    truncated: Any = False
    metrics: Mapping[str, Any] | None = None


class Env(abc.ABC):
    """One instance of a task as two pure functions: no batching, time limit or auto-reset.

    Attributes:
        action_space: A `Box` or a `Discrete`.
        episode_length: The default time limit in steps, or None for none.
    """

    action_space: Space
    episode_length: int | None = None

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Returns `(state, obs)`. The state is any pytree of arrays."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Outcome]:
        """Returns `(state, outcome)` for an action in the environment's own units."""


@dataclass(frozen=True, eq=False)
class Task(Env):
    """What `make` returns: an environment, with the settings that `Vectorize` applies to it."""

    env: Env
    name: str
    episode_length: int | None = None
    action_repeat: int = 1
    fuse: bool = True
    checked: bool = field(default=False, repr=False)
    """The test suite compares this environment's kernel with XLA, so a run need not."""
    source: Any = field(default=None, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """`make(source, **options)` builds the environment again."""
    cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "action_space", self.env.action_space)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return self.env.reset(key)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Outcome]:
        return self.env.step(key, state, action)
