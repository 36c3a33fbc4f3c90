"""What an environment is."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_gpu.errors import UsageError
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
        dt: The seconds that a step stands for, which sets the speed of videos.
    """

    action_space: Space
    episode_length: int | None = None
    dt: float = 0.05

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Returns `(state, obs)`. The state is any pytree of arrays."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Outcome]:
        """Returns `(state, outcome)` for an action in the environment's own units."""

    def render(self, pose: Any) -> np.ndarray:
        """Optional: draws a `pose`, given in NumPy, as a `uint8[height, width, 3]` image."""
        raise NotImplementedError

    def pose(self, state: Any) -> Any:
        """What `render` needs of the state. All of it by default; less makes training faster."""
        return state


def can_render(env: Any) -> bool:
    return getattr(type(env), "render", Env.render) is not Env.render and env.render is not None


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
        object.__setattr__(self, "dt", float(getattr(self.env, "dt", Env.dt)))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return self.env.reset(key)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Outcome]:
        return self.env.step(key, state, action)

    def pose(self, state: Any) -> Any:
        if not can_render(self.env):
            return None
        return self.env.pose(state) if hasattr(self.env, "pose") else state

    def render(self, pose: Any) -> np.ndarray:
        if not can_render(self.env):
            raise UsageError(f"{self.name} cannot be drawn: it has no render method.")
        return self.env.render(pose)
