"""`make`, which builds a task from a name, a class or an object, and the table of name prefixes."""

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from jaxrl_gpu.envs import adjustable
from jaxrl_gpu.envs.base import Adapter, Env, Task
from jaxrl_gpu.envs.episodes import Episodes
from jaxrl_gpu.envs.host.base import AnyTask, HostTask
from jaxrl_gpu.envs.loading import Options, build, unpin_mjx
from jaxrl_gpu.envs.tracing.reachable import Fingerprint
from jaxrl_gpu.envs.tracing.trace import Traced
from jaxrl_gpu.errors import UsageError, check_int, choose
from jaxrl_gpu.spaces import Space
from jaxrl_gpu.support import diagnostics

SOURCES = {
    "classic": ("tasks.classic", None),
    "mjx": ("tasks.mujoco_v5", None),
    "brax": ("adapters.brax", "brax"),
    "playground": ("adapters.playground", "mujoco_playground"),
    "gymnax": ("adapters.gymnax", "gymnax"),
    "dm_control": ("host.dm_control", None),
    "envpool": ("host.envpool", None),
    "gymnasium": ("host.gymnasium", "gymnasium"),
}
"""For each prefix of names: its adapter module, and the package whose objects that takes, if any.

An adapter has `names()` and `load(name, options)`. One that takes objects also has `owns(env)` and
`adapt(env)`. An optional `is_checked(name, options)` sets `Task.checked`.
"""


def adapter(source: str) -> ModuleType:
    name, _ = SOURCES[source]
    module = importlib.import_module(f"jaxrl_gpu.envs.{name}")
    unpin_mjx()
    return module


def make(
    env: object,
    *,
    episode_length: int | None = None,
    action_repeat: int | None = None,
    fuse: bool | None = None,
    **options: object,
) -> Any:
    """Builds an environment.

    Args:
        env: A name such as "brax/ant" or "classic/CartPole-v1"; an `Env`; an environment of
            Brax's, Playground's or gymnax's; a batched simulator of Gymnasium's or in Isaac Lab's
            convention; or a class or function that returns one of these or a Gymnasium environment.
        episode_length: The time limit, in the environment's own steps. By default, its `episode_length`.
        action_repeat: How many of those steps each action is held for. By default 1.
        fuse: False runs the step through XLA, and not as a kernel.
        **options: For the environment's constructor, such as Brax's `backend`; or new
            values for its `adjustable` attributes.
    """
    settings: dict[str, Any] = {}
    if episode_length is not None:
        settings["episode_length"] = check_int("episode_length", episode_length)
    if action_repeat is not None:
        settings["action_repeat"] = check_int("action_repeat", action_repeat)
    if fuse is not None:
        if fuse not in (True, False):
            raise UsageError(f"fuse must be True or False, not {fuse!r}.")
        settings["fuse"] = bool(fuse)

    unpin_mjx()
    if isinstance(env, str):
        task, is_new = _from_name(env, options), True
    elif isinstance(env, type) or (callable(env) and not hasattr(env, "step")):
        task, is_new = _from_function(env, options), True
    else:
        task, is_new = _with_values(_from_object(env), options), False
    if any(getattr(task, name) != value for name, value in settings.items()):
        task = dataclasses.replace(task, **settings)
    if is_new and isinstance(task, Task):
        task = dataclasses.replace(task, as_made=Fingerprint(task.env, through_code=False))
    return task


def make_pure(env: object) -> Task:
    """`make`, for callers that need the environment as JAX functions."""
    if isinstance(task := make(env), HostTask):
        raise UsageError(
            f"{task.name} runs on the host, and this needs an environment written in JAX. "
            "train accepts both kinds."
        )
    return task


def recipe(task: AnyTask) -> tuple[object, Options]:
    """The arguments of `make` that rebuild the task. After an edit, that is the object itself."""
    if isinstance(task, Task) and task.as_made is not None:
        if Fingerprint(task.env, through_code=False) != task.as_made:
            options: dict[str, Any] = dict(task.options)
            again = make(task.source, action_repeat=task.action_repeat, fuse=task.fuse, **options)
            if not Episodes.of(task).traced.computes_as(Traced(again)):
                return task.env, {}
    return task.source, dict(task.options)


def _from_name(full: str, options: Options) -> AnyTask:
    prefix, slash, name = full.strip().partition("/")
    if not slash:
        known = [f"{source}/{n}" for source in ("classic", "brax") for n in adapter(source).names()]
        try:
            choose("environment", full, known)
        except UsageError as error:
            raise UsageError(f"{error} Names start with one of: {'/, '.join(SOURCES)}/.") from None
    source = choose("source of environments", prefix, SOURCES)
    module = adapter(source)
    if source != "gymnasium" or ":" not in name:  # a module before a colon registers the id
        known = [f"{source}/{n}" for n in module.names()]
        name = choose("environment", f"{source}/{name}", known).partition("/")[2]
    full = f"{source}/{name}"
    task = _as_task(module.load(name, options), full)
    if hasattr(module, "is_checked"):
        task = dataclasses.replace(task, checked=module.is_checked(name, options))  # type: ignore[call-arg]
    return dataclasses.replace(task, source=full, options=options)


def _from_function(function: Callable[..., object], options: Options) -> AnyTask:
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, type) and (lack := diagnostics.missing_methods(function)):
        raise UsageError(lack)
    attributes = set(adjustable.declared(function))
    attributes -= set(inspect.signature(function).parameters) if attributes else set()
    values = {k: v for k, v in options.items() if k in attributes}
    own = {k: v for k, v in options.items() if k != "subprocesses" and k not in values}
    env = build(function, own, name)
    if "gymnasium" in sys.modules and adapter("gymnasium").is_single(env):
        factory = functools.partial(build, function, own, name)
        task = adapter("gymnasium").from_factory(name, factory, env, options.get("subprocesses"))
    elif "subprocesses" in options:
        raise UsageError(f"Only Gymnasium's environments run in subprocesses, not {name}.")
    else:
        task = _with_values(_from_object(env), values)
    return dataclasses.replace(task, source=function, options=options)


def _with_values(task: AnyTask, options: Options) -> AnyTask:
    if not options:
        return task
    if isinstance(task, HostTask) or not (own := adjustable.values_of(task.env)):
        raise UsageError(
            f"An environment that is already built takes no options: {[*options]}. Pass its class, "
            "or name these attributes in its `adjustable`."
        )
    env = adjustable.adjusted(task.env, jax.device_get(adjustable.changed(own, options)))
    return dataclasses.replace(task, env=env, options={**task.options, **options})


def _from_object(env: object) -> AnyTask:
    if isinstance(env, Task):
        env.check_unchanged()
    if isinstance(env, AnyTask):
        return env
    name, adapted = type(env).__name__, env
    for source, (_, package) in SOURCES.items():
        if package in sys.modules and not isinstance(env, Env) and adapter(source).owns(env):
            adapted = adapter(source).adapt(env)
            name = type(getattr(adapted, "env", env)).__name__
            break
    return dataclasses.replace(_as_task(adapted, name), source=env)


def _as_task(env: Any, name: str) -> AnyTask:
    if isinstance(env, HostTask):
        return dataclasses.replace(env, name=name)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise UsageError(f"A {name} is not an environment. Pass a name or a jaxrl_gpu.Env.")
    if not isinstance(getattr(env, "action_space", None), Space):
        raise UsageError(
            f"{name}.action_space must be a jaxrl_gpu.Box, Discrete, MultiDiscrete, MultiBinary, "
            f"Dict or Tuple{diagnostics.defined_at(type(env))}. In a subclass of jaxrl_gpu.Env, "
            "write for example action_space = jaxrl_gpu.Box(-1.0, 1.0, (2,))."
        )
    diagnostics.require_arguments(name, env.reset, ["key"])
    diagnostics.require_arguments(name, env.step, ["key", "state", "action"])
    limit = getattr(env, "episode_length", None)
    limit = None if limit is None else check_int("episode_length", limit)
    settings = env.default_settings() if isinstance(env, Adapter) else {}
    return Task(env, name, episode_length=limit, **settings)
