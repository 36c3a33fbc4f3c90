"""The environment protocol `Env`, and `Task`, which adds the settings of `make` to one."""

import abc
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import Space
from jaxrl_gpu.support.trees import Key, Obs

if TYPE_CHECKING:  # importing MuJoCo is slow
    from jaxrl_gpu.envs.drawing.camera import Camera

State = TypeVar("State")


class Outcome(NamedTuple):
    """The result of one step.

    Attributes:
        obs: An array, or a pytree of arrays.
        terminated: The episode reached a terminal state, so the return is not bootstrapped.
        truncated: The episode was cut short. Leave the time limit to `episode_length`.
        metrics: Scalars whose sums over each episode are logged.
    """

    obs: Obs
    reward: ArrayLike
    terminated: ArrayLike = False
    truncated: ArrayLike = False
    metrics: Mapping[str, ArrayLike] | None = None


class Env(abc.ABC, Generic[State]):
    """One instance of a task, as pure functions: no batching, time limit or auto-reset.

    A subclass sets `action_space` and writes `reset` and `step`. The other methods and attributes
    here are optional, and no other name has a meaning: the action repeat is a setting of `make`.
    JAX traces the methods once, so they keep all that changes in the state, and draw from `key`.

    Attributes:
        action_space: A `Box`, `Discrete`, `MultiDiscrete`, `MultiBinary`, `Dict` or `Tuple`.
        episode_length: The default time limit in steps, or None for no limit.
        dt: The seconds of one step, for videos and for an exported policy's control period.
        adjustable: The attributes that a curriculum or a sweep may change. In `reset`, `restart`
            and `step` they are traced floats.
        mj_camera: The camera that renders its MuJoCo model, if it has one. Videos choose a view
            through it, and policies record the model's actuator order. `MjxEnv` sets it.
    """

    action_space: Space
    episode_length: int | None = None
    dt: float = 0.05
    adjustable: tuple[str, ...] = ()
    mj_camera: "Camera | None" = None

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
        """Optional: the part of the state that `render` needs. Less of it makes training faster."""
        return state


class Adapter(Env):
    """Base of our own classes around another environment, which carry its settings over to `make`.

    Only these are asked for settings, so the attributes of users' classes may have any name.
    """

    @abc.abstractmethod
    def default_settings(self) -> dict[str, Any]:
        """The defaults of the task's `action_repeat` and `fuse`, by name."""

    @abc.abstractmethod
    def with_action_repeat(self, action_repeat: int) -> Self:
        """A version that knows the task's action repeat, which Brax's step counters depend on."""


class BaseWrapper(Adapter):
    """Passes every call on to `self.env`. Subclass `wrappers.Wrapper`, which adds a constructor."""

    env: Env
    _task: "Task"
    """`self.env`, with the settings that it was given."""

    def reset(self, key: Key) -> tuple[Any, Obs]:
        return self.env.reset(key)

    def step(self, key: Key, state: Any, action: Any) -> tuple[Any, Outcome]:
        return self.env.step(key, state, action)

    def inner_state(self, state: Any) -> Any:
        """The part of `state` that is `self.env`'s. Override it if you keep state of your own."""
        if type(self).reset is not BaseWrapper.reset:
            own = jax.eval_shape(lambda: self.env.reset(jax.random.key(0))[0])
            if jax.tree.structure(state) != jax.tree.structure(own):  # type: ignore[operator]
                raise UsageError(
                    f"{type(self).__name__} keeps state of its own, so give it a method "
                    "inner_state(self, state) that returns the wrapped environment's part."
                )
        return state

    def restart(self, key: Key, state: Any) -> tuple[Any, Obs]:
        """This wrapper's `reset`, around the wrapped environment's `restart`."""
        inner, again = self.inner_state(state), copy.copy(self)
        again.env = copy.copy(self.env)
        object.__setattr__(again.env, "reset", lambda key: _restart(self.env, key, inner))
        return again.reset(key)

    def pose(self, state: Any) -> Any:
        return _pose(self.env, self.inner_state(state))

    def render(self, pose: Any) -> np.ndarray:
        return self.env.render(pose)

    def default_settings(self) -> dict[str, Any]:
        return {"action_repeat": self._task.action_repeat, "fuse": self._task.fuse}

    def with_action_repeat(self, action_repeat: int) -> Self:
        if (inner := _with_action_repeat(self.env, action_repeat)) is self.env:
            return self
        other = copy.copy(self)
        other.env = inner
        return other


def layers(env: Env) -> list[Env]:
    """`env` and all that it wraps, from the outside in."""
    return [env, *layers(env.env)] if isinstance(env, BaseWrapper) else [env]


def defines(env: Env, method: str) -> bool:
    """Whether `env`, or what it wraps, overrides an optional method."""
    usual = getattr(Env, method), getattr(BaseWrapper, method)
    found = [getattr(layer, method, None) for layer in layers(env)]
    return any(callable(each) and getattr(each, "__func__", each) not in usual for each in found)


def can_render(env: Env) -> bool:
    return defines(env, "render") and env.render is not None


def _restart(env: Env, key: Key, state: Any) -> tuple[Any, Obs]:
    return env.restart(key, state) if defines(env, "restart") else env.reset(key)


def _pose(env: Env, state: Any) -> Any:
    return env.pose(state) if callable(getattr(env, "pose", None)) else state


def _with_action_repeat(env: Env, action_repeat: int) -> Env:
    return env.with_action_repeat(action_repeat) if isinstance(env, Adapter) else env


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
    """A fingerprint of the attributes of an `env` that `make` built, to detect such edits."""
    action_space: Space = field(default=None, repr=False)  # type: ignore[assignment]
    older_inputs: bool = field(default=False, repr=False)
    """As in `Spec`, for a run that continues from the weights of an older format."""
    cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    # What a run also asks of a `HostTask`, where these are described.
    on_host, default_num_envs, can_stagger = False, 1024, True
    num_envs, actor_keys, one_hot = None, None, ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "action_space", self.action_space or self.env.action_space)
        object.__setattr__(self, "env", _with_action_repeat(self.env, self.action_repeat))
        dt = getattr(self.env, "dt", None)
        object.__setattr__(self, "dt", Env.dt if dt is None else float(dt))
        self.cache["declared"] = self._declared()

    def _declared(self) -> dict[str, object]:
        return {k: getattr(self.env, k, None) for k in ("action_space", "episode_length", "dt")}

    def check_unchanged(self) -> None:
        """Refuses an edit to the attributes that the task copied from its environment."""
        if isinstance(self.env, BaseWrapper):
            self.env._task.check_unchanged()
        for name, now in self._declared().items():
            if now != (then := self.cache["declared"][name]):
                raise UsageError(
                    f"{self.name}.{name} has changed from {then} to {now} since the environment was "
                    "given to make or to a wrapper. Change it before that, or do that again."
                )

    @property
    def time_limit(self) -> int | None:
        return self.episode_length

    @property
    def period(self) -> float | None:
        """The control period in seconds, if the environment sets `dt`."""
        return None if self.dt is Env.dt else self.dt * self.action_repeat

    @property
    def actuators(self) -> tuple[str, ...]:
        """The names of its MuJoCo model's actuators, in the order of the controls, if it has one."""
        camera = getattr(layers(self.env)[-1], "mj_camera", None)
        return () if camera is None else camera.actuators

    def reset(self, key: Key) -> tuple[State, Obs]:
        return self.env.reset(key)

    def step(self, key: Key, state: State, action: Any) -> tuple[State, Outcome]:
        return self.env.step(key, state, action)

    def restart(self, key: Key, state: State) -> tuple[State, Obs]:
        return _restart(self.env, key, state)

    def pose(self, state: State) -> Any:
        return _pose(self.env, state) if can_render(self.env) else None

    def render(self, pose: Any) -> np.ndarray:
        if not can_render(self.env):
            raise UsageError(f"{self.name} cannot be drawn: it has no render method.")
        return self.env.render(pose)
