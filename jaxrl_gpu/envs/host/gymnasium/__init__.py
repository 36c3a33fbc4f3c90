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
import mujoco
import numpy as np

from jaxrl_gpu.envs.episodes import head_starts
from jaxrl_gpu.envs.host import conversion, tensors
from jaxrl_gpu.envs.host.base import ApiError, HostStep, HostTask, Simulator
from jaxrl_gpu.envs.loading import Options, needs, quiet, respell, traits_of
from jaxrl_gpu.envs.mujoco_utils import actuator_names, silent_mujoco
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import ACTION_MASK
from jaxrl_gpu.support.trees import Action, Obs

with needs("gymnasium"):
    import gymnasium

from gymnasium.wrappers import TimeLimit

from jaxrl_gpu.envs.host.gymnasium import masks
from jaxrl_gpu.envs.host.gymnasium.guard import CUT_SHORT, LENGTH, GuardedEnv
from jaxrl_gpu.envs.host.gymnasium.wrappers import check_wrappers, layers_of

_MOST_PROCESSES = 1024
Factory = Callable[[], gymnasium.Env]
_Mode = gymnasium.vector.AutoresetMode


def _instance(factory: Factory, subprocesses: bool, **guard: Any) -> gymnasium.Env:
    if subprocesses and multiprocessing.parent_process() is not None:
        # A terminal or a scheduler signals every process. The trainer saves, and then ends them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    return GuardedEnv(factory(), **guard)


class Vector(Simulator):
    """A `VectorEnv` in either auto-reset mode. `info` is the latest that it gave."""

    def __init__(self, env: Any, owned: bool) -> None:
        self.env, self._owned = env, owned
        self._obs = functools.partial(conversion.observations, env.single_observation_space)
        self._same_step = _mode(env) == _Mode.SAME_STEP

    def reset(self, seeds: list[int]) -> Obs:
        kinds = gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv
        each = isinstance(self.env.unwrapped, kinds)
        self._resetting = np.zeros(len(seeds), bool)
        obs, self.info = self.env.reset(seed=seeds if each else seeds[0])
        return self._obs(obs)

    def step(self, action: Action) -> HostStep:
        sent = conversion.actions(self.env.single_action_space, action)
        obs, reward, terminated, truncated, info = self.env.step(sent)
        obs = next_obs = self._obs(obs)
        self.info, cut_short = info, info.get("final_info", {}).get(CUT_SHORT, False)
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
        terminated, truncated = terminated.copy(), truncated.copy()
        return HostStep(obs, next_obs, reward, terminated, truncated, length, cut_short=cut_short)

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


class _Maskable(Vector):
    """A `VectorEnv` that the user built, whose actions are choices that a mask may rule out."""

    def __init__(self, env: Any, masking: masks.Masking) -> None:
        super().__init__(env, owned=False)
        self._masking, self._method = masking, _mask_method(env)
        self.masked = self._method is not None or ACTION_MASK in env.reset()[1]

    def reset(self, seeds: list[int]) -> Obs:
        return self._with_masks(super().reset(seeds), self.info, np.zeros(len(seeds), bool))

    def step(self, action: Action) -> HostStep:
        step = super().step(action)
        done = np.asarray(step.terminated | step.truncated)
        obs = self._with_masks(step.obs, self.info, is_last=done & (not self._same_step))
        if not self.masked or step.next_obs is step.obs:
            return step._replace(obs=obs, next_obs=obs if self.masked else step.next_obs)
        # The masks from before the resets are in final_info, or else they are lost.
        last, known = np.copy(obs[ACTION_MASK]), ~np.asarray(step.truncated)  # type: ignore[index]
        for row in np.flatnonzero(done).tolist():
            info: Any = masks.row_of(self.info.get("final_info", {}), row)
            last[row] = self._masking.flat(info.get(ACTION_MASK), is_last=True)
            known[row] |= step.terminated[row] or ACTION_MASK in info
        return step._replace(obs=obs, next_obs=self._masking.join(step.next_obs, last), known=known)

    def _with_masks(self, obs: Obs, info: Options, is_last: np.ndarray) -> Obs:
        if not self.masked:
            masks.refuse_late(info)
            return obs
        own = {name: info[name] for name in (ACTION_MASK, f"_{ACTION_MASK}") if name in info}
        rows: Any = [masks.row_of(own, row) for row in range(len(is_last))]
        given = self._method() if self._method else [row.get(ACTION_MASK) for row in rows]
        return self._masking.join(obs, np.stack(list(map(self._masking.flat, given, is_last))))


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """A function that returns every environment's `action_masks()`, if they have that method."""
    while isinstance(env, gymnasium.vector.VectorWrapper) and not hasattr(env, masks.METHOD):
        env = env.env
    if hasattr(env, masks.METHOD):
        return getattr(env, masks.METHOD)
    if hasattr(env, "call") and all(env.call("has_wrapper_attr", masks.METHOD)):
        return functools.partial(env.call, masks.METHOD)
    return None


def _end(processes: Iterable[BaseProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _mode(env: gymnasium.vector.VectorEnv) -> _Mode:
    """The auto-reset mode. The attribute wins, since Gymnasium 1.3's batches share metadata."""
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
    factory: Factory, subprocesses: bool, opened: weakref.WeakSet, task: HostTask, num_envs: int
) -> Simulator:
    """Builds a batch. `opened` holds the task's other batches, such as the one for evaluation."""
    guard = {"limit": task.episode_length, "repeat": task.action_repeat, "masked": bool(task.bare)}
    limit = task.time_limit if task.stagger and task.time_limit else 0
    cuts = [limit - steps if steps else np.inf for steps in head_starts(limit, num_envs).tolist()]
    build = functools.partial(_instance, factory, subprocesses, **guard)
    makers = [functools.partial(build, cut_first_at=cut) for cut in cuts]
    options: Options = {"autoreset_mode": _Mode.SAME_STEP, "copy": False}
    if not subprocesses:
        batch = gymnasium.vector.SyncVectorEnv(makers, **options)
        _require_distinct([batch, *(other for other in opened if not other.closed)])
        opened.add(batch)
        return Vector(batch, owned=True)
    import cloudpickle

    if config := sys.modules.get("jaxrl_gpu_config"):  # a config file, which workers cannot import
        cloudpickle.register_pickle_by_value(config)
    others = set(multiprocessing.active_children())
    try:  # JAX's threads do not survive a fork
        env = gymnasium.vector.AsyncVectorEnv(makers, context="spawn", **options)
    except BaseException as error:
        _end(set(multiprocessing.active_children()) - others, seconds=0)
        if isinstance(error, EOFError | ConnectionError):
            raise RuntimeError("a worker process died as it started") from error
        raise
    return Vector(env, owned=True)


def from_factory(
    name: str,
    factory: Factory,
    example: gymnasium.Env,
    subprocesses: bool,
    limit: int | None = None,
) -> HostTask:
    """The task for instances like `example`, which `factory` built and which this closes."""
    with example:
        for attribute in ("observation_space", "action_space"):
            if not isinstance(getattr(example, attribute, None), gymnasium.Space):
                raise UsageError(f"{name} needs an {attribute} from gymnasium.spaces. Set one.")
        check_wrappers(layers := list(layers_of(example)))
        traits, actuators = traits_of(example), _actuators(example)
        guarded, masked = GuardedEnv(example, limit, repeat=1), False
        with contextlib.suppress(Exception):  # the run meets the same error, and explains it
            masked = guarded.gives_mask()
    limits = (each._max_episode_steps for each in layers if isinstance(each, TimeLimit))
    return HostTask(
        name,
        open=functools.partial(_open, factory, bool(subprocesses), weakref.WeakSet()),
        episode_length=limit,
        traits=traits,
        actuators=actuators,
        inner_limit=min(limits, default=None),
        most_envs=_MOST_PROCESSES if subprocesses else HostTask.most_envs,
        can_stagger=True,
        **_described(example.observation_space, example.action_space, masked),
    )


def _described(obs: gymnasium.Space, action: gymnasium.Space, masked: bool) -> Options:
    if not masked or (masking := masks.Masking.of(obs, action)) is None:
        return conversion.described(obs, action)
    return conversion.described(masking.observation_space, action) | {"bare": masking.bare}


def _actuators(env: gymnasium.Env) -> tuple[str, ...]:
    model = getattr(env.unwrapped, "model", None)  # as Gymnasium's MuJoCo tasks have it
    return actuator_names(model) if isinstance(model, mujoco.MjModel) else ()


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
    subprocesses, limit = options.pop("subprocesses", False), options.pop("max_episode_steps", None)
    try:
        with quiet():
            options = _spelled(name, options)
        example = _make(name, options)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise UsageError(f"Gymnasium cannot build '{name}': {error}") from error
    # Workers get the spec itself, since an id that was registered here is unknown to them.
    spec = gymnasium.spec(name.rpartition(":")[2])
    factory = functools.partial(_make, spec, options)
    return from_factory(name, factory, example, subprocesses, limit or spec.max_episode_steps)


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
    check_wrappers(layers := list(layers_of(env)))
    obs, action = env.single_observation_space, env.single_action_space
    masking = masks.Masking.of(obs, action)
    vector = Vector(env, owned=False) if masking is None else _Maskable(env, masking)
    about = _described(obs, action, masked=isinstance(vector, _Maskable) and vector.masked)
    about |= {"traits": traits_of(env), "actuators": _actuators(layers[-1])}
    return HostTask("", lambda *_: vector, built=env, **about)
