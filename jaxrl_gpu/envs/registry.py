"""`make`: from a name, a class or an object to an environment."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from typing import Any

from jaxrl_gpu.envs.base import Env, Task
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.loading import build
from jaxrl_gpu.errors import UsageError, choose, whole
from jaxrl_gpu.spaces import Box, Discrete

SOURCES = {
    "classic": ("classic", None),
    "brax": ("brax", "brax"),
    "playground": ("playground", "mujoco_playground"),
    "gymnax": ("gymnax", "gymnax"),
    "dm_control": ("host.dm_control", "dm_control"),
    "envpool": ("host.envpool", "envpool"),
    "gymnasium": ("host.gymnasium", "gymnasium"),
}
"""For each prefix of names, its adapter and the package that it adapts.

An adapter has `names()` and `load(name, options)`. If it takes objects, also `owns` and `adapt`.
"""


def adapter(source: str) -> Any:
    return importlib.import_module(f"jaxrl_gpu.envs.{SOURCES[source][0]}")


def make(
    env: Any,
    *,
    episode_length: int | None = None,
    action_repeat: int | None = None,
    fuse: bool | None = None,
    **options: Any,
) -> Any:
    """Builds an environment.

    Args:
        env: A name such as "brax/ant" or "classic/CartPole-v1"; an `Env`; an environment of
            Brax's, Playground's or gymnax's; a batched simulator of Gymnasium's or in Isaac Lab's
            convention; or a class or function that returns one of these or a Gymnasium environment.
        episode_length: The time limit, in the environment's own steps. By default, its usual one.
        action_repeat: How many of those steps each action is held for. By default 1.
        fuse: False runs the step through XLA on a CPU too.
        **options: For the environment's constructor, such as Brax's `backend`.
    """
    settings: dict[str, Any] = {}
    if episode_length is not None:
        settings["episode_length"] = whole("episode_length", episode_length)
    if action_repeat is not None:
        settings["action_repeat"] = whole("action_repeat", action_repeat)
    if fuse is not None:
        if fuse not in (True, False):
            raise UsageError(f"fuse must be True or False, not {fuse!r}.")
        settings["fuse"] = bool(fuse)

    if isinstance(env, str):
        task = _from_name(env, options)
    elif isinstance(env, type) or (callable(env) and not hasattr(env, "step")):
        task = _from_function(env, options)
    elif options:
        raise UsageError(
            f"An environment that is already built takes no options: {sorted(options)}."
        )
    else:
        task = _from_object(env)
    changed = any(getattr(task, name) != value for name, value in settings.items())
    return dataclasses.replace(task, **settings) if changed else task


def make_pure(env: Any) -> Task:
    """`make`, for callers that need the environment as JAX functions."""
    if isinstance(task := make(env), HostTask):
        raise UsageError(
            f"{task.name} runs on the host, and this needs an environment written in JAX. "
            "train accepts both kinds."
        )
    return task


def _from_name(full: str, options: dict[str, Any]) -> Task | HostTask:
    prefix, slash, name = full.strip().partition("/")
    if not slash:
        known = [f"{source}/{n}" for source in ("classic", "brax") for n in adapter(source).names()]
        try:
            choose("environment", full, known)
        except UsageError as error:
            raise UsageError(f"{error} Names start with one of: {'/, '.join(SOURCES)}/.") from None
    source = choose("source of environments", prefix, SOURCES)
    module = adapter(source)
    if ":" not in name:  # Gymnasium imports the module before a colon, which registers the id
        known = [f"{source}/{n}" for n in module.names()]
        name = choose("environment", f"{source}/{name}", known).partition("/")[2]
    full = f"{source}/{name}"
    task = _as_task(module.load(name, options), full)
    if hasattr(module, "is_checked"):
        task = dataclasses.replace(task, checked=module.is_checked(name, options))  # type: ignore[call-arg]
    return dataclasses.replace(task, source=full, options=options)


def _from_function(function: Any, options: dict[str, Any]) -> Task | HostTask:
    name = getattr(function, "__name__", type(function).__name__)
    own = {k: v for k, v in options.items() if k != "subprocesses"}
    env = build(function, own, name)
    if "gymnasium" in sys.modules and adapter("gymnasium").is_single(env):
        factory = functools.partial(build, function, own, name)
        task = adapter("gymnasium").from_factory(
            name, factory, env, options.get("subprocesses", False)
        )
    elif own != options:
        raise UsageError(f"Only Gymnasium's environments run in subprocesses, and {name} is none.")
    else:
        task = _from_object(env)
    return dataclasses.replace(task, source=function, options=options)


def _from_object(env: Any) -> Task | HostTask:
    if isinstance(env, Task | HostTask):
        return env
    name, adapted = type(env).__name__, env
    for source, (_, package) in SOURCES.items():
        if package in sys.modules and not isinstance(env, Env) and adapter(source).owns(env):
            adapted = adapter(source).adapt(env)
            name = type(getattr(adapted, "env", env)).__name__
            break
    return dataclasses.replace(_as_task(adapted, name), source=env)


def _as_task(env: Any, name: str) -> Task | HostTask:
    if isinstance(env, HostTask):
        return dataclasses.replace(env, name=name)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise UsageError(
            f"A {name} is not an environment. Pass a name, or an Env with reset and step."
        )
    if not isinstance(getattr(env, "action_space", None), Box | Discrete):
        raise UsageError(f"{name}.action_space must be a jaxrl_gpu.Box or a jaxrl_gpu.Discrete.")
    limit = getattr(env, "episode_length", None)
    limit = None if limit is None else whole("episode_length", limit)
    return Task(env, name, limit, whole("action_repeat", getattr(env, "action_repeat", 1)))
