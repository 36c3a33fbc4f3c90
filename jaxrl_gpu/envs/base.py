"""What an environment is."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from jax.typing import ArrayLike

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import Space
from jaxrl_gpu.support.trees import Key, Obs

State = TypeVar("State")


class Outcome(NamedTuple):
    """What one step gave.

    Attributes:
        obs: An array, or a pytree of arrays.
        terminated: The task itself ended, so nothing more can be earned.
        truncated: The episode was cut short. The time limit is not the environment's job.
        metrics: Scalars whose sums over each episode are logged.
    """

    obs: Obs
    reward: ArrayLike
    terminated: ArrayLike = False
    truncated: ArrayLike = False
    metrics: Mapping[str, ArrayLike] | None = None


class Env(abc.ABC, Generic[State]):
    """One instance of a task as two pure functions: no batching, time limit or auto-reset.

    Attributes:
        action_space: A `Box`, `Discrete`, `MultiDiscrete`, `MultiBinary`, `Dict` or `Tuple`.
        episode_length: The default time limit in steps, or None for none.
        dt: The seconds that a step stands for, which sets the speed of videos.
        adjustable: The attributes that a curriculum or a sweep may change. In `reset`, `restart`
            and `step` they are traced floats.
    """

    action_space: Space
    episode_length: int | None = None
    dt: float = 0.05
    adjustable: tuple[str, ...] = ()

    @abc.abstractmethod
    def reset(self, key: Key) -> tuple[State, Obs]:
        """Returns `(state, obs)`. The state is any pytree of arrays."""

    @abc.abstractmethod
    def step(self, key: Key, state: State, action: Any) -> tuple[State, Outcome]:
        """Returns `(state, outcome)` for an action in the environment's own units."""

    def restart(self, key: Key, state: State) -> tuple[State, Obs]:
        """Optional: like `reset`, given the `state` in which the last episode ended.

        `reset` still starts the first episode, and any after the physics has diverged.
        """
        return self.reset(key)

    def render(self, pose: Any) -> np.ndarray:
        """Optional: draws a `pose`, given in NumPy, as a `uint8[height, width, 3]` image."""
        raise NotImplementedError

    def pose(self, state: State) -> Any:
        """What `render` needs of the state. All of it by default; less makes training faster."""
        return state


class Adapter(Env):
    """One of our own classes around another environment, whose settings it passes on to its task.

    No other environment is asked for those, so a user's attributes may have any name.
    """

    def _settings(self) -> dict[str, Any]:
        """Defaults for the task's `action_repeat` and `fuse`."""
        return {}

    def _held_for(self, action_repeat: int) -> Self:
        """Itself, or a copy if it counts the steps of a repeated action as its library does."""
        return self


class Layer(Adapter):
    """An environment around a task's. `Wrapper` is its one direct subclass."""

    env: Env
    _task: "Task"


def layers(env: Env) -> list[Env]:
    """`env` and all that it wraps, from the outside in."""
    return [env, *layers(env.env)] if isinstance(env, Layer) else [env]


def defines(env: Env, method: str) -> bool:
    """Whether it, or what it wraps, has its own version of an optional method."""
    usual = [getattr(base, method) for base in (Env, *Layer.__subclasses__())]
    found = [getattr(layer, method, None) for layer in layers(env)]
    return any(callable(each) and getattr(each, "__func__", each) not in usual for each in found)


def can_render(env: Env) -> bool:
    return defines(env, "render") and env.render is not None


@dataclass(frozen=True, eq=False)
class Task(Env[State]):
    """What `make` returns: an environment, with the settings that `Vectorize` applies to it."""

    env: Env
    name: str
    episode_length: int | None = None
    action_repeat: int = 1
    fuse: bool = True
    checked: bool = field(default=False, repr=False)
    """The test suite compares this environment's kernel with XLA, so a run on a CPU need not."""
    source: object = field(default=None, repr=False)
    options: Mapping[str, object] = field(default_factory=dict, repr=False)
    """`make(source, **options)` builds the environment again, without any edits since."""
    as_made: object = field(default=None, repr=False)
    """A fingerprint of the attributes of an `env` that `make` has built, to tell of such edits."""
    action_space: Space = field(default=None, repr=False)  # type: ignore[assignment]
    older_inputs: bool = field(default=False, repr=False)
    """As in `Spec`, for a run that goes on from older weights."""
    cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "action_space", self.action_space or self.env.action_space)
        if isinstance(self.env, Adapter):
            object.__setattr__(self, "env", self.env._held_for(self.action_repeat))
        dt = getattr(self.env, "dt", None)
        object.__setattr__(self, "dt", Env.dt if dt is None else float(dt))
        self.cache["declared"] = self._declared()

    def _declared(self) -> dict[str, object]:
        return {k: getattr(self.env, k, None) for k in ("action_space", "episode_length", "dt")}

    def check_unchanged(self) -> None:
        """Refuses an edit to what the task took from its environment as it was made."""
        if isinstance(self.env, Layer):
            self.env._task.check_unchanged()
        for name, now in self._declared().items():
            if now != (then := self.cache["declared"][name]):
                raise UsageError(
                    f"{self.name}.{name} has changed from {then} to {now} since the environment was "
                    "given to make or to a wrapper. Change it before that, or do that again."
                )

    @property
    def period(self) -> float | None:
        """The seconds between two actions, if the environment says what a step stands for."""
        return None if self.dt is Env.dt else self.dt * self.action_repeat

    @property
    def actuators(self) -> tuple[str, ...]:
        """Those of its MuJoCo model, if it has one, in the order of the controls."""
        camera = getattr(layers(self.env)[-1], "_camera", None)
        return getattr(camera, "actuators", ())

    def reset(self, key: Key) -> tuple[State, Obs]:
        return self.env.reset(key)

    def step(self, key: Key, state: State, action: Any) -> tuple[State, Outcome]:
        return self.env.step(key, state, action)

    def restart(self, key: Key, state: State) -> tuple[State, Obs]:
        return self.env.restart(key, state) if defines(self.env, "restart") else self.reset(key)

    def pose(self, state: State) -> Any:
        if not can_render(self.env):
            return None
        return self.env.pose(state) if callable(getattr(self.env, "pose", None)) else state

    def render(self, pose: Any) -> np.ndarray:
        if not can_render(self.env):
            raise UsageError(f"{self.name} cannot be drawn: it has no render method.")
        return self.env.render(pose)
