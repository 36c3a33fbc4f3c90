"""The adapter for dm_control's suite, by way of a Gymnasium environment."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl_gpu.envs.camera import silent_mujoco
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.loading import require
from jaxrl_gpu.errors import UsageError


@contextlib.contextmanager
def _without_gl() -> Iterator[None]:
    """dm_control loads a GL library as it is imported, and complains if there is no display."""
    unset = "MUJOCO_GL" not in os.environ and "dm_control._render" not in sys.modules
    if unset:
        import mujoco  # noqa: F401  (it would read the variable too)

        os.environ["MUJOCO_GL"] = "off"
    try:
        yield
    finally:
        if unset:
            del os.environ["MUJOCO_GL"]


@functools.cache
def _suite() -> Any:
    with _without_gl():
        return require("dm_control.suite", "dm-control")


require("dm_control", "dm-control")
gymnasium = require("gymnasium", "dm-control")


class _Control(gymnasium.Env):  # type: ignore[name-defined]
    def __init__(self, env: Any) -> None:
        self.env, actions, box = env, env.action_spec(), gymnasium.spaces.Box
        low, high = (np.broadcast_to(a, actions.shape) for a in (actions.minimum, actions.maximum))
        self.action_space = box(low, high, dtype=np.float64)
        self.observation_space = gymnasium.spaces.Dict(
            {
                k: box(-np.inf, np.inf, v.shape, np.float64)
                for k, v in env.observation_spec().items()
            }
        )
        self._diverged = sys.modules["dm_control.rl.control"].PhysicsError

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.env.task.random.seed(seed)
        return dict(self.env.reset().observation), {}

    def step(self, action: np.ndarray) -> Any:
        try:
            step = self.env.step(action)
        except self._diverged:
            obs = {name: np.full(box.shape, np.nan) for name, box in self.observation_space.items()}
            return obs, 0.0, False, True, {}
        terminated = bool(step.last() and step.discount == 0)
        return dict(step.observation), step.reward, terminated, step.last() and not terminated, {}

    def close(self) -> None:
        self.env.close()


def names() -> list[str]:
    return [f"{domain}-{task}" for domain, task in _suite().ALL_TASKS]


def _make(name: str, options: dict[str, Any]) -> Any:
    suite = _suite()
    # Some tasks draw their model as they are built. Every instance gets the same one.
    with silent_mujoco():
        return _Control(suite.load(*name.split("-"), task_kwargs={"random": 0} | options))


def load(name: str, options: dict[str, Any]) -> HostTask:
    """The options are the task's, such as `time_limit`, and `subprocesses`."""
    from jaxrl_gpu.envs.host.gymnasium import from_factory

    options = dict(options)
    apart, _ = options.pop("subprocesses", False), _suite()
    if name == "quadruped-escape" and sys.modules["dm_control._render"].BACKEND == "off":
        raise UsageError("dm_control/quadruped-escape needs a GL library. Set MUJOCO_GL=egl.")
    try:
        example = _make(name, options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"dm_control cannot build '{name}' with {options}: {error}") from error
    return from_factory(name, functools.partial(_make, name, options), example, apart)


def owns(env: Any) -> bool:
    return False
