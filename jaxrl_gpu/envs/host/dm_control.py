"""The adapter for dm_control's suite, by way of a Gymnasium environment."""

import dataclasses
import functools
import math
import os
import sys
from types import ModuleType
from typing import Any
from unittest import mock

import mujoco  # noqa: F401  (it would read the MUJOCO_GL that `_suite` sets)
import numpy as np

from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.loading import Options, needs, respell
from jaxrl_gpu.envs.mujoco_utils import silent_mujoco
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.support.trees import Obs

with needs("dm-control"):
    import gymnasium
    from dm_control.rl.control import PhysicsError

from jaxrl_gpu.envs.host.gymnasium import from_factory


@functools.cache
def _suite() -> ModuleType:
    """dm_control loads a GL library as it is imported, and complains if there is no display."""
    library = {"MUJOCO_GL": os.environ.get("MUJOCO_GL", "off")}
    with mock.patch.dict(os.environ, library), needs("dm-control"):
        from dm_control import suite
    return suite


class _Control(gymnasium.Env):
    def __init__(self, env: Any) -> None:
        self.env, actions, box = env, env.action_spec(), gymnasium.spaces.Box
        low, high = (np.broadcast_to(a, actions.shape) for a in (actions.minimum, actions.maximum))
        self.model = env.physics.model.ptr  # as Gymnasium's MuJoCo tasks have it
        self.action_space = box(low, high, dtype=np.float64)
        self._shapes = {name: spec.shape for name, spec in env.observation_spec().items()}
        boxes = {k: box(-np.inf, np.inf, shape, np.float64) for k, shape in self._shapes.items()}
        self.observation_space = gymnasium.spaces.Dict(dict(boxes))

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Obs, Options]:
        if seed is not None:
            self.env.task.random.seed(seed)
        return dict(self.env.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple[Obs, float, bool, bool, Options]:
        try:
            step = self.env.step(action)
        except PhysicsError:
            obs = {name: np.full(shape, np.nan) for name, shape in self._shapes.items()}
            return obs, 0.0, False, True, {}
        terminated = bool(step.last() and step.discount == 0)
        return dict(step.observation), step.reward, terminated, step.last() and not terminated, {}

    def close(self) -> None:
        self.env.close()


def names() -> list[str]:
    return [f"{domain}-{task}" for domain, task in _suite().ALL_TASKS]


def _make(name: str, options: Options) -> _Control:
    suite = _suite()
    # Some tasks randomise their model as they are built. Every instance gets the same one.
    with silent_mujoco():
        return _Control(suite.load(*name.split("-"), task_kwargs={"random": 0} | options))


def load(name: str, options: Options) -> HostTask:
    """The options are the task's, such as `time_limit`, and `subprocesses`."""
    options = dict(options)
    subprocesses = options.pop("subprocesses", False)
    domain, task = name.split("-")
    options = respell(getattr(_suite(), domain).SUITE[task], options)
    if name == "quadruped-escape" and sys.modules["dm_control._render"].BACKEND == "off":
        raise UsageError("dm_control/quadruped-escape needs a GL library. Set MUJOCO_GL=egl.")
    try:
        example = _make(name, options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"dm_control cannot build '{name}' with {options}: {error}") from error
    steps = example.env._step_limit
    loaded = from_factory(name, functools.partial(_make, name, options), example, subprocesses)
    return dataclasses.replace(loaded, inner_limit=math.ceil(steps) if steps < math.inf else None)
