"""A flag for every field of a `Config` and of its agent, through tyro."""

import dataclasses
import operator
import os
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import tyro

from jaxrl_gpu.agents.base import Agent, field_types
from jaxrl_gpu.cli.common import flags
from jaxrl_gpu.config import Config
from jaxrl_gpu.errors import UsageError, choose, items_in

_HIDDEN = Annotated[Any, tyro.conf.Suppress]
_TEXT = str | None
_CONFIG_TYPES = {
    **dict.fromkeys(("env", "eval_env"), _TEXT),
    **dict.fromkeys(("env_options", "eval_env_options", "sweep", "curriculum"), _HIDDEN),
    "num_envs": int | None,
    "stagger": bool,
}
"""The types of the flags that differ from their fields' annotations."""


def parse(config: Config, args: Sequence[str], about: str, also: Sequence[str]) -> dict[str, Any]:
    """The settings that `args` give, as arguments of `config.replace`.

    Args:
        config: Decides the agent's flags, and the defaults that `--help` shows.
        also: The command's other flags, which an unknown one may be a typo of.
    """
    agent = _schema(config.agent, {})
    shown = config.replace(agent=agent, stagger=config.stagger is not False)
    schema = _schema(shown, _CONFIG_TYPES | {"agent": type(agent)})
    types = {f"agent.{name}": hint for name, hint in field_types(agent.__class__).items()}
    types |= {name: hint for name, hint in field_types(schema.__class__).items() if name != "agent"}
    words, names = _normalize(args, types, also)
    # tyro warns of generic classes, and of values of the wrong type, which get our own messages.
    with warnings.catch_warnings(action="ignore"):
        parsed = flags.cli(type(schema), default=schema, args=words, description=about)

    given = {name: operator.attrgetter(name)(parsed) for name in names}
    settings = {name: value for name, value in given.items() if "." not in name}
    hyperparameters = {k.removeprefix("agent."): v for k, v in given.items() if "." in k}
    if hyperparameters:
        settings["agent"] = config.agent.replace(**hyperparameters)
    return settings


def _schema(settings: Any, types: dict[str, object]) -> Any:
    """`settings` as an instance of a subclass that shows tyro only what a flag can spell."""
    cls: type = type(settings)
    values, types = dict(vars(settings)), dict(types)
    for name, hint in field_types(cls).items():
        value = values[name]
        if types.get(name) == _TEXT or "PathLike" in str(hint):
            types[name], values[name] = _TEXT, _as_text(value)
        elif "Module" in str(hint) or not _is_plain(value):
            types.setdefault(name, _HIDDEN)
    subclass = type(cls.__name__, (cls,), {"__annotations__": types, "__doc__": cls.__doc__})
    if not issubclass(cls, Agent):  # whose subclasses become dataclasses by themselves
        subclass = dataclasses.dataclass(subclass, frozen=True, kw_only=True)  # type: ignore[call-overload]
    return subclass(**values)


def _as_text(value: object) -> str | None:
    if isinstance(value, str | os.PathLike | None):
        return value and os.fspath(value)  # type: ignore[return-value]
    return getattr(value, "__name__", type(value).__name__)


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, bool | int | float | str | None) for item in items)


def _normalize(
    args: Sequence[str], types: dict[str, object], also: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The arguments as tyro takes them, also `--fuse false` and `64,64`, and the settings that they name."""
    names = {"--" + name.replace("_", "-"): name for name in types}
    switches = [flag for flag, name in names.items() if types[name] is bool]
    names |= {_negated(flag): names[flag] for flag in switches}
    words: list[str] = []
    flag = ""
    for arg in args:
        if arg.startswith("--"):
            if f"--agent.{arg[2:]}" in names and arg not in names:
                raise UsageError(f"Unknown option '{arg}'. Did you mean '--agent.{arg[2:]}'?")
            flag = choose("option", arg, [*names, *also, "--help"])
            words.append(flag)
        elif flag in switches and words[-1] == flag and flags.literal(arg) in (True, False):
            words[-1] = flag if flags.literal(arg) else _negated(flag)
        elif flag in names and "tuple" in str(types[names[flag]]) and arg != "none":
            words += items_in(arg)
        else:
            words.append("None" if arg == "none" else arg)
    return words, [names[word] for word in words if word in names]


def _negated(flag: str) -> str:
    group, dot, name = flag[2:].rpartition(".")
    return f"--{group}{dot}no-{name}"
