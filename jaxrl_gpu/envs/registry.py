"""`make`: from a name, a class or an object to an environment."""

from __future__ import annotations

import dataclasses
import importlib
import sys
from typing import Any

from jaxrl_gpu.envs.base import Env, Task
from jaxrl_gpu.envs.loading import build
from jaxrl_gpu.errors import UsageError, choose, whole
from jaxrl_gpu.spaces import Box, Discrete

SOURCES = {"classic": None, "brax": "brax"}
"""Each adapter module, which is also the prefix of its names, with the package that it adapts."""


def adapter(source: str) -> Any:
    return importlib.import_module(f"jaxrl_gpu.envs.{source}")


def make(
    env: Any,
    *,
    episode_length: int | None = None,
    action_repeat: int | None = None,
    fuse: bool | None = None,
    **options: Any,
) -> Task:
    """Builds an environment.

    Args:
        env: A name such as "brax/ant" or "classic/CartPole-v1"; an `Env` or an environment of
            Brax's; or a class or function that returns one.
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
        name = getattr(env, "__name__", type(env).__name__)
        task = dataclasses.replace(
            _from_object(build(env, options, name)), source=env, options=options
        )
    elif options:
        raise UsageError(
            f"An environment that is already built takes no options: {sorted(options)}."
        )
    else:
        task = _from_object(env)
    changed = any(getattr(task, name) != value for name, value in settings.items())
    return dataclasses.replace(task, **settings) if changed else task


def _from_name(full: str, options: dict[str, Any]) -> Task:
    prefix, slash, name = full.strip().partition("/")
    if not slash:
        everything = [
            f"{source}/{name}" for source in ("classic", "brax") for name in adapter(source).names()
        ]
        choose("environment", full, everything)
    source = choose("source of environments", prefix, SOURCES)
    module = adapter(source)
    full = choose("environment", f"{source}/{name}", [f"{source}/{n}" for n in module.names()])
    name = full.partition("/")[2]
    env = module.load(name, options)
    checked = module.is_checked(name, options)
    return Task(env, full, env.episode_length, checked=checked, source=full, options=options)


def _from_object(env: Any) -> Task:
    if isinstance(env, Task):
        return env
    for source, package in SOURCES.items():
        if package in sys.modules and not isinstance(env, Env) and adapter(source).owns(env):
            adapted, settings = adapter(source).adapt(env)
            settings = {"episode_length": adapted.episode_length, **settings}
            return Task(adapted, type(adapted.env).__name__, source=env, **settings)
    name = type(env).__name__
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise UsageError(
            f"A {name} is not an environment. Pass a name, or an Env with reset and step."
        )
    if not isinstance(getattr(env, "action_space", None), Box | Discrete):
        raise UsageError(f"{name}.action_space must be a jaxrl_gpu.Box or a jaxrl_gpu.Discrete.")
    limit = getattr(env, "episode_length", None)
    return Task(env, name, None if limit is None else whole("episode_length", limit), source=env)
