"""The adapter for Gymnasium."""

import contextlib
import functools
import importlib
import multiprocessing
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.envs.drawing.camera import silent_mujoco
from jaxrl_gpu.envs.host import conversion, tensors
from jaxrl_gpu.envs.host.base import ApiError, HostTask, Simulator, Step
from jaxrl_gpu.envs.loading import Options, needs, quiet, respell, traits_of
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.trees import Action, Obs

with needs("gymnasium"):
    import gymnasium

from jaxrl_gpu.envs.host.guard import LENGTH, Guarded

_MOST_PROCESSES = 1024
Factory = Callable[[], gymnasium.Env]
_Mode = gymnasium.vector.AutoresetMode


def _instance(factory: Factory, limit: int | None, repeat: int, apart: bool) -> gymnasium.Env:
    if apart and multiprocessing.parent_process() is not None:
        # A terminal or a scheduler signals every process. The trainer saves, and then ends them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    return Guarded(factory(), limit, repeat)


class Vector(Simulator):
    """A `VectorEnv` in either auto-reset mode."""

    def __init__(self, env: Any, owned: bool) -> None:
        self.env, self._owned = env, owned
        self._obs = functools.partial(conversion.observations, env.single_observation_space)
        self._same_step = _mode(env) == _Mode.SAME_STEP

    def reset(self, seeds: list[int]) -> Obs:
        kinds = gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv
        each = isinstance(self.env.unwrapped, kinds)
        self._resetting = np.zeros(len(seeds), bool)
        return self._obs(self.env.reset(seed=seeds if each else seeds[0])[0])

    def step(self, action: Action) -> Step:
        sent = conversion.actions(self.env.single_action_space, action)
        obs, reward, terminated, truncated, info = self.env.step(sent)
        obs = next_obs = self._obs(obs)
        done, length = terminated | truncated, (~self._resetting).astype(np.int32)
        if not self._same_step:
            self._resetting = done
        elif done.any():
            next_obs = jax.tree.map(np.copy, obs)
            for row in np.flatnonzero(done):
                final = jax.tree.leaves(self._obs(info["final_obs"][row]))
                for rows, value in zip(jax.tree.leaves(next_obs), final, strict=True):
                    rows[row] = value
        for part in (info, info.get("final_info", ())):
            if LENGTH in part:
                length = np.maximum(length, part[LENGTH]).astype(np.int32)
        reward = reward.astype(np.float32)
        return Step(obs, next_obs, reward, terminated.copy(), truncated.copy(), length)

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


def _end(processes: Iterable[BaseProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _mode(env: gymnasium.vector.VectorEnv) -> _Mode:
    """The attribute comes first: in Gymnasium 1.3, batches of one class share their metadata."""
    stated = env.metadata.get("autoreset_mode", _Mode.NEXT_STEP)
    return _Mode(getattr(env.unwrapped, "autoreset_mode", stated))


def _require_distinct(batches: Iterable[Any]) -> None:
    instances = [id(env.unwrapped) for batch in batches for env in getattr(batch, "envs", ())]
    if len(set(instances)) < len(instances):
        raise ApiError(
            "The same object stands for several environments, whose episodes would get mixed up. "
            "Build a new instance in each call: lambda: MyEnv(), and not lambda: env."
        )


def _open(
    factory: Factory, apart: bool, opened: weakref.WeakSet, task: HostTask, num_envs: int
) -> Simulator:
    """`opened` has the task's other batches, such as that for evaluation."""
    makers = [functools.partial(_instance, factory, task.episode_length, task.action_repeat, apart)]
    options: Options = {"autoreset_mode": _Mode.SAME_STEP, "copy": False}
    if not apart:
        batch = gymnasium.vector.SyncVectorEnv(makers * num_envs, **options)
        _require_distinct([batch, *(other for other in opened if not other.closed)])
        opened.add(batch)
        return Vector(batch, owned=True)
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
    name: str, factory: Factory, example: gymnasium.Env, apart: bool, limit: int | None = None
) -> HostTask:
    """`example` is one that the factory built. It is closed."""
    with example:
        for attribute in ("observation_space", "action_space"):
            if not isinstance(getattr(example, attribute, None), gymnasium.Space):
                raise UsageError(f"{name} needs an {attribute} from gymnasium.spaces. Set one.")
        about = conversion.described(example.observation_space, example.action_space)
        about |= {"traits": traits_of(example)} | ({"most_envs": _MOST_PROCESSES} if apart else {})
    opener = functools.partial(_open, factory, bool(apart), weakref.WeakSet())
    return HostTask(name, opener, episode_length=limit, **about)


def names() -> list[str]:
    return list(gymnasium.registry)


def _make(spec: str | gymnasium.envs.registration.EnvSpec, options: Options) -> gymnasium.Env:
    with quiet(), silent_mujoco():
        return gymnasium.make(spec, max_episode_steps=-1, disable_env_checker=True, **options)


def _spelled(name: str, options: Options) -> Options:
    module, _, id_ = name.rpartition(":")
    if module:
        importlib.import_module(module)
    entry: Any = gymnasium.spec(id_).entry_point
    creator = entry if callable(entry) else gymnasium.envs.registration.load_env_creator(entry)
    return respell(creator, options)


def load(name: str, options: Options) -> HostTask:
    options = dict(options)
    apart, limit = options.pop("subprocesses", False), options.pop("max_episode_steps", None)
    try:
        with quiet():
            options = _spelled(name, options)
        example = _make(name, options)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        cause = str(error).split(" was raised from")[0]
        raise UsageError(f"Gymnasium cannot build '{name}': {cause}") from error
    # Workers get the spec itself, since an id that was registered here is unknown to them.
    spec = gymnasium.spec(name.rpartition(":")[2])
    factory = functools.partial(_make, spec, options)
    return from_factory(name, factory, example, apart, limit or spec.max_episode_steps)


def is_single(env: object) -> bool:
    return isinstance(env, gymnasium.Env) and not tensors.owns(env)


def owns(env: object) -> bool:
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
    _require_distinct([env.unwrapped])
    about = conversion.described(env.single_observation_space, env.single_action_space)
    return HostTask(
        "", lambda *_: Vector(env, owned=False), built=env, traits=traits_of(env), **about
    )
