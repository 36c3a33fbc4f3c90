"""The adapter for Gymnasium."""

from __future__ import annotations

import contextlib
import copy
import functools
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs.camera import silent_mujoco
from jaxrl_gpu.envs.episodes import DIVERGED
from jaxrl_gpu.envs.host import conversion, tensors
from jaxrl_gpu.envs.host.base import HostTask, Simulator, Step
from jaxrl_gpu.envs.loading import quiet, require
from jaxrl_gpu.errors import UsageError

gymnasium = require("gymnasium", "gymnasium")
_Mode = gymnasium.vector.AutoresetMode


class _Guarded(gymnasium.Wrapper):  # type: ignore[name-defined]
    """Adds the action repeat and the time limit, and ends an episode whose physics diverged."""

    def __init__(self, env: Any, limit: int | None, repeat: int) -> None:
        super().__init__(env)
        self.metadata = dict(env.metadata)  # Gymnasium 1.3's vector environments write into it
        self._limit, self._repeat, self._steps = limit or np.inf, repeat, 0

    def reset(self, **options: Any) -> Any:
        self._steps = 0
        return self.env.reset(**options)[0], {}

    def step(self, action: Any) -> Any:
        total, before = 0.0, self._steps
        for _ in range(self._repeat):
            obs, reward, terminated, truncated, _ = self.env.step(action)
            total, self._steps = total + float(reward), self._steps + 1
            sound = abs(total) < DIVERGED and all(
                np.abs(a).max(initial=0) < DIVERGED for a in jax.tree.leaves(obs)
            )
            truncated = truncated or not sound or self._steps >= self._limit
            if terminated or truncated:
                obs = copy.deepcopy(obs)  # the reset may write into the same array
                break
        length = self._steps - before
        return obs, total, terminated, truncated, {"jaxrl_gpu/length": length} if length > 1 else {}


def _instance(factory: Callable[[], Any], limit: int | None, repeat: int, apart: bool) -> Any:
    if apart and multiprocessing.parent_process() is not None:
        # A terminal or a scheduler signals every process. The trainer saves, and then ends them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    return _Guarded(factory(), limit, repeat)


class Vector(Simulator):
    """A `VectorEnv` in either auto-reset mode."""

    def __init__(self, env: Any, owned: bool) -> None:
        self.env, self._owned = env, owned
        self._obs = functools.partial(conversion.observations, env.single_observation_space)
        self._same_step = _mode(env) == _Mode.SAME_STEP

    def reset(self, seeds: list[int]) -> Any:
        kinds = gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv
        each = isinstance(self.env.unwrapped, kinds)
        self._resetting = np.zeros(len(seeds), bool)
        return self._obs(self.env.reset(seed=seeds if each else seeds[0])[0])

    def step(self, action: jax.Array) -> Step:
        sent = conversion.actions(self.env.single_action_space, action)
        obs, reward, terminated, truncated, info = self.env.step(sent)
        obs = next_obs = self._obs(obs)
        done, length = terminated | truncated, np.int32(~self._resetting)
        if not self._same_step:
            self._resetting = done
        elif done.any():
            next_obs = jax.tree.map(np.copy, obs)
            for row in np.flatnonzero(done):
                final = jax.tree.leaves(self._obs(info["final_obs"][row]))
                for rows, value in zip(jax.tree.leaves(next_obs), final, strict=True):
                    rows[row] = value
        for part in (info, info.get("final_info", ())):
            if "jaxrl_gpu/length" in part:
                length = np.int32(np.maximum(length, part["jaxrl_gpu/length"]))
        return Step(obs, next_obs, np.float32(reward), terminated.copy(), truncated.copy(), length)

    @property
    def has_workers(self) -> bool:
        return hasattr(self.env.unwrapped, "processes")

    def close(self) -> None:
        if self._owned and self.has_workers:
            # Gymnasium's own close would wait for ever for a worker that is stuck.
            self.env.closed = True
            for pipe in filter(None, self.env.parent_pipes):
                with contextlib.suppress(OSError):
                    pipe.send(("close", None))
            _end(self.env.processes, seconds=5)
        elif self._owned:
            self.env.close()


def _end(processes: Iterable[Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _mode(env: Any) -> Any:
    """The attribute comes first: in Gymnasium 1.3, batches of one class share their metadata."""
    stated = env.metadata.get("autoreset_mode", _Mode.NEXT_STEP)
    return _Mode(getattr(env.unwrapped, "autoreset_mode", stated))


def _open(factory: Callable[[], Any], apart: bool, task: HostTask, num_envs: int) -> Simulator:
    makers = [functools.partial(_instance, factory, task.episode_length, task.action_repeat, apart)]
    options = {"autoreset_mode": _Mode.SAME_STEP, "copy": False}
    if not apart:
        return Vector(gymnasium.vector.SyncVectorEnv(makers * num_envs, **options), owned=True)
    import cloudpickle

    if config := sys.modules.get("jaxrl_gpu_config"):  # a config file, which workers cannot import
        cloudpickle.register_pickle_by_value(config)
    others = set(multiprocessing.active_children())
    try:  # JAX's threads do not survive a fork
        env = gymnasium.vector.AsyncVectorEnv(makers * num_envs, context="spawn", **options)
    except BaseException as error:
        _end(set(multiprocessing.active_children()) - others, seconds=0)
        if isinstance(error, EOFError | ConnectionError):
            raise RuntimeError("a worker process died as it started") from error
        raise
    return Vector(env, owned=True)


def from_factory(
    name: str, factory: Callable[[], Any], example: Any, apart: bool, limit: int | None = None
) -> HostTask:
    """`example` is one that the factory built. It is closed."""
    with example:
        obs = conversion.obs_shape(example.observation_space)
        space = conversion.action_space(example.action_space)
    return HostTask(name, functools.partial(_open, factory, bool(apart)), obs, space, limit)


def names() -> list[str]:
    return list(gymnasium.registry)


def _make(spec: Any, options: dict[str, Any]) -> Any:
    with quiet(), silent_mujoco():
        return gymnasium.make(spec, max_episode_steps=-1, disable_env_checker=True, **options)


def load(name: str, options: dict[str, Any]) -> HostTask:
    options = dict(options)
    apart, limit = options.pop("subprocesses", False), options.pop("max_episode_steps", None)
    try:
        example = _make(name, options)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        cause = str(error).split(" was raised from")[0]
        raise UsageError(f"Gymnasium cannot build '{name}': {cause}") from error
    # Workers get the spec itself, since an id that was registered here is unknown to them.
    spec = gymnasium.spec(name.rpartition(":")[2])
    factory = functools.partial(_make, spec, options)
    return from_factory(name, factory, example, apart, limit or spec.max_episode_steps)


def is_single(env: Any) -> bool:
    return isinstance(env, gymnasium.Env) and not tensors.owns(env)


def owns(env: Any) -> bool:
    return isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv) or tensors.owns(env)


def adapt(env: Any) -> HostTask:
    if tensors.owns(env):
        return tensors.adapt(env)
    if is_single(env):
        raise UsageError(
            "Training needs several instances of a Gymnasium environment. Pass a function that "
            "builds one, such as lambda: gymnasium.make(...), or a name such as gymnasium/Ant-v5."
        )
    if _mode(env) == _Mode.DISABLED:
        raise UsageError("This VectorEnv does not reset itself. Choose another autoreset_mode.")
    obs = conversion.obs_shape(env.single_observation_space)
    space = conversion.action_space(env.single_action_space)
    return HostTask("", lambda *_: Vector(env, owned=False), obs, space, built=env)
