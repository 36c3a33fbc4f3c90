"""Command-line flags, through tyro."""

from __future__ import annotations

import ast
import dataclasses
import decimal
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import tyro

from jaxrl_gpu.errors import UsageError, choose

T = TypeVar("T")

_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}


def count(text: str) -> int:
    """1000000, 1_000_000, 1,000,000, 1e6 or 1M."""
    plain = text.strip().lower().replace("_", "")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", plain):
        plain = plain.replace(",", "")
    match = re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?) ?([kmbg]?)", plain)
    value = decimal.Decimal(match[1]) * _SCALES[match[2]] if match else None
    if value is None or value != int(value):
        raise ValueError(f"'{text}' is not a whole number such as 1000, 1e6 or 1M")
    return int(value)


def literal(text: str) -> Any:
    """A Python literal if the text is one, else the text."""
    words = {"true": True, "false": False, "none": None}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


_REGISTRY = tyro.constructors.ConstructorRegistry()


@_REGISTRY.primitive_rule
def _counts(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    if info.type is not int:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda args: count(args[0]),
        is_instance=lambda value: isinstance(value, int | float),
        str_from_instance=lambda value: [str(value)],
    )


def split(args: Sequence[str]) -> list[str]:
    """`--Num_envs=8` as `--num-envs 8`."""
    words = []
    for arg in args:
        name, equals, value = arg.partition("=")
        if arg.startswith("--"):
            words += [name.lower().replace("_", "-"), *([value] if equals else [])]
        else:
            words.append(arg)
    return words


def take(args: list[str], flag: str) -> str | None:
    """Removes a flag from `args` and returns its value."""
    value = None
    while flag in args:
        at = args.index(flag)
        if at + 1 == len(args) or args[at + 1].startswith("--"):
            raise UsageError(f"{flag} needs a value.")
        value = args[at + 1]
        del args[at : at + 2]
    return value


def take_sweep(args: list[str]) -> dict[str, list[Any]]:
    """Removes each `--sweep.NAME VALUE ...` and `--sweep NAME=VALUE,...` from `args`."""
    sweep: dict[str, list[Any]] = {}
    while flag := next((a for a in args if a == "--sweep" or a.startswith("--sweep.")), None):
        at, name = args.index(flag), flag[len("--sweep.") :]
        words = list(itertools.takewhile(lambda arg: not arg.startswith("--"), args[at + 1 :]))
        del args[at : at + 1 + len(words)]
        if not words or not (name or "=" in words[0]):
            raise UsageError("A sweep is written as in --sweep.learning-rate 1e-3 3e-3.")
        for word in words:
            if "=" in word:
                name, _, word = word.partition("=")
            sweep.setdefault(name, []).extend(map(literal, re.findall(r"[^\s,()\[\]]+", word)))
    return sweep


def call(function: Callable[..., T], args: Sequence[str], command: str) -> T:
    """Calls a function with flags for its arguments."""
    return tyro.cli(function, args=split(args), prog=f"jaxrl-gpu {command}", registry=_REGISTRY)


_HIDDEN = Annotated[Any, tyro.conf.Suppress]


def _is_typable(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, bool | int | float | str | None) for item in items)


def for_flags(agent: Any, hints: dict[str, Any]) -> Any:
    """`agent` as an instance of a subclass that hides the settings no flag can spell: networks."""
    values = vars(agent)
    hidden = [k for k in hints if "Module" in str(hints[k]) or not _is_typable(values[k])]
    body = {"__annotations__": dict.fromkeys(hidden, _HIDDEN), "__doc__": type(agent).__doc__}
    return type(type(agent).__name__, (type(agent),), body)(**values)


def override(default: T, args: Sequence[str], description: str, **types: Any) -> T:
    """A dataclass with the fields that `args` set. `types` replace annotations; None hides a field."""
    values = {field.name: getattr(default, field.name) for field in dataclasses.fields(default)}  # type: ignore[arg-type]
    fields = [(name, _HIDDEN if hint is None else hint) for name, hint in types.items()]
    flags = dataclasses.make_dataclass(
        "Flags", fields, bases=(type(default),), frozen=True, kw_only=True
    )
    parsed = tyro.cli(
        flags,
        default=flags(**values),
        args=_forgiving(args, _flags(default)),
        prog="train.py" if sys.argv[0].endswith("train.py") else "jaxrl-gpu train",
        description=description,
        registry=_REGISTRY,
    )
    return type(default)(**{name: getattr(parsed, name) for name in values})


def _flags(settings: Any, prefix: str = "--") -> dict[str, Any]:
    """Each flag of a dataclass, with its present value."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        flag, value = prefix + field.name.replace("_", "-"), getattr(settings, field.name)
        nested = (
            dataclasses.is_dataclass(value) and not isinstance(value, type) and field.name != "env"
        )
        found |= _flags(value, f"{flag}.") if nested else {flag: value}
    return found


def _negated(flag: str) -> str:
    group, dot, name = flag[2:].rpartition(".")
    return f"--{group}{dot}no-{name}"


def _forgiving(args: Sequence[str], known: dict[str, Any]) -> list[str]:
    """Also accepts `--fuse false` and `64,64`, and names the nearest flag to an unknown one."""
    switches = [flag for flag, value in known.items() if isinstance(value, bool)]
    words: list[str] = []
    flag = ""
    for arg in args:
        if arg.startswith("--"):
            if f"--agent.{arg[2:]}" in known and arg not in known:
                raise UsageError(f"Unknown option '{arg}'. Did you mean '--agent.{arg[2:]}'?")
            flag = choose("option", arg, [*known, *map(_negated, switches), "--help"])
            words.append(flag)
        elif flag in switches and words[-1] == flag and literal(arg) in (True, False):
            words[-1] = flag if literal(arg) else _negated(flag)
        elif isinstance(known.get(flag), tuple):
            words += re.findall(r"[^\s,()\[\]]+", arg)
        else:
            words.append("None" if arg == "none" else arg)
    return words
