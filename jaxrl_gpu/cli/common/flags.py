"""Command-line flags, through tyro."""

import ast
import contextlib
import dataclasses
import decimal
import functools
import inspect
import itertools
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from jaxrl_gpu.errors import UsageError, choose, items_in, plain

T = TypeVar("T")
EnvOptions = Annotated[dict[str, object] | None, tyro.conf.Suppress]
"""For a command's `env_options`, which `call` gathers."""

_OUR_OPTIONS = "episode_length", "action_repeat", "fuse", "subprocesses", "max_episode_steps"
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


def literal(text: str) -> object:
    """A Python literal if the text is one, else the text."""
    words = {"true": True, "false": False, "none": None}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def value(text: str) -> object:
    """A `literal`, or a `count` such as 4k."""
    with contextlib.suppress(ValueError):
        return count(text)
    return literal(text)


_REGISTRY = ConstructorRegistry()


@_REGISTRY.primitive_rule
def _counts(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[int] | None:
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda args: count(args[0]),
        is_instance=lambda value: isinstance(value, int | float),
        str_from_instance=lambda value: [str(value)],
    )


def split(args: Sequence[str]) -> list[str]:
    """`--Num_envs=8` as `--num-envs 8`. After a dot come users' own names, which keep their case."""
    words = []
    for arg in args:
        name, equals, value = arg.partition("=")
        if arg.startswith("--"):
            ours, dot, theirs = name.replace("_", "-").partition(".")
            words += [ours.lower() + dot + theirs, *([value] if equals else [])]
        else:
            words.append(arg)
    return words


def settings_in(args: Sequence[str]) -> set[str]:
    """The names of those that the flags set."""
    return {arg[2:].rpartition(".")[2].replace("-", "_") for arg in args if arg.startswith("--")}


def without(args: Sequence[str], flag: str) -> list[str]:
    """Less that flag and its value."""
    return [arg for before, arg in itertools.pairwise(["", *args]) if flag not in (before, arg)]


def values_of(args: Sequence[str], flag: str) -> list[str]:
    """The word after each use of that flag, however `choose` lets it be spelled."""
    pairs = itertools.pairwise(args)
    return [arg for before, arg in pairs if before[:2] == "--" and plain(before) == plain(flag)]


def names_of(kind: type) -> list[str]:
    return ["--" + field.name.replace("_", "-") for field in dataclasses.fields(kind)]


def show_help(kind: type, about: str, program: str) -> None:
    """For a dataclass of flags. It exits."""
    tyro.cli(kind, args=["--help"], prog=program, description=about, registry=_REGISTRY)


def take(kind: type[T], args: Sequence[str], program: str | None = None) -> tuple[T, list[str]]:
    """A dataclass from the flags that it knows, and the other arguments."""
    parse = functools.partial(tyro.cli, prog=program or _program(), registry=_REGISTRY)
    return parse(kind, args=args, return_unknown_args=True, add_help=False)


def take_options(args: list[str], prefix: str = "--env-options.") -> dict[str, object]:
    """Removes each `--env-options.NAME VALUE`, or its like with another `prefix`, from `args`."""
    options = {}
    while flag := next((arg for arg in args if arg.startswith(prefix)), None):
        at = args.index(flag)
        if at + 1 == len(args) or args[at + 1].startswith("--"):
            raise UsageError(f"{flag} needs a value.")
        name = flag.removeprefix(prefix).replace("-", "_")
        options[name.lower() if name.lower() in _OUR_OPTIONS else name] = literal(args[at + 1])
        del args[at : at + 2]
    return options


def take_words(args: list[str], prefix: str) -> dict[str, list[str]]:
    """Removes each flag that starts with `prefix` from `args`, and gives its words by the rest."""
    found: dict[str, list[str]] = {}
    while flag := next((arg for arg in args if arg.startswith(prefix)), None):
        found.setdefault(flag.removeprefix(prefix), []).extend(_take_values(args, flag))
    return found


def _take_values(args: list[str], flag: str) -> list[str]:
    at = args.index(flag)
    words = list(itertools.takewhile(lambda arg: not arg.startswith("--"), args[at + 1 :]))
    del args[at : at + 1 + len(words)]
    return words


def take_sweep(args: list[str]) -> dict[str, list[object]]:
    """Removes each `--sweep.NAME VALUE ...` and `--sweep NAME=VALUE,...` from `args`."""
    sweep: dict[str, list[object]] = {}
    while flag := next((a for a in args if a == "--sweep" or a.startswith("--sweep.")), None):
        name, words = flag[len("--sweep.") :], _take_values(args, flag)
        if not words or not (name or "=" in words[0]):
            raise UsageError("A sweep is written as in --sweep.learning-rate 1e-3 3e-3.")
        for word in words:
            if "=" in word:
                name, _, word = word.partition("=")
            sweep.setdefault(name, []).extend(map(literal, items_in(word)))
    return sweep


def call(function: Callable[..., T], args: Sequence[str], command: str) -> T:
    """Calls a function with flags for its arguments.

    One with `env_options` plays in an evaluation's environment, so `train`'s flags for that work too.
    """
    words, given = split(args), {}
    if "env_options" in inspect.signature(function).parameters:
        words = [re.sub("^--eval-env", "--env", word) for word in words]
        given["env_options"] = take_options(words)

    @functools.wraps(function)
    def with_options(*positional: object, **named: object) -> T:
        return function(*positional, **named | given)

    return tyro.cli(with_options, args=words, prog=f"jaxrl-gpu {command}", registry=_REGISTRY)


_HIDDEN = Annotated[Any, tyro.conf.Suppress]


def _is_typable(value: object) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, bool | int | float | str | None) for item in items)


def for_flags(agent: T, hints: dict[str, object]) -> T:
    """`agent` as an instance of a subclass that hides the settings no flag can spell: networks.

    A setting that may be a path is text.
    """
    values = vars(agent)
    types: dict[str, object] = {k: str | None for k in hints if "PathLike" in str(hints[k])}
    types |= {k: _HIDDEN for k in hints if "Module" in str(hints[k]) or not _is_typable(values[k])}
    body = {"__annotations__": types, "__doc__": type(agent).__doc__}
    return type(type(agent).__name__, (type(agent),), body)(**values)


def override(
    default: T, args: Sequence[str], about: str, also: Sequence[str], **types: object
) -> T:
    """A dataclass with the fields that `args` set. `types` replace annotations; None hides a field.

    `also` has the command's other flags, which an unknown one may be a slip for.
    """
    values = {field.name: getattr(default, field.name) for field in dataclasses.fields(default)}  # type: ignore[arg-type]
    fields = [(name, _HIDDEN if hint is None else hint) for name, hint in types.items()]
    bases = (type(default),)
    flags = dataclasses.make_dataclass("Flags", fields, bases=bases, frozen=True, kw_only=True)
    parse = functools.partial(tyro.cli, prog=_program(), description=about, registry=_REGISTRY)
    words = _forgiving(args, _flags(default) | dict.fromkeys(also, ""))
    # It remarks on generic classes, and on values of the wrong type, which get messages of our own.
    with warnings.catch_warnings(action="ignore"):
        parsed = parse(flags, default=flags(**values), args=words)
    return type(default)(**{name: getattr(parsed, name) for name in values})


def _program() -> str:
    return "train.py" if sys.argv[0].endswith("train.py") else "jaxrl-gpu train"


def _flags(settings: Any, prefix: str = "--") -> dict[str, str]:
    """Each flag of a dataclass, with the type of its value and its annotation."""
    found: dict[str, str] = {}
    for field in dataclasses.fields(settings):
        flag, value = prefix + field.name.replace("_", "-"), getattr(settings, field.name)
        opaque = isinstance(value, type) or field.name in ("env", "eval_env", "curriculum")
        if dataclasses.is_dataclass(value) and not opaque:
            found |= _flags(value, f"{flag}.")
        else:
            found[flag] = f"{type(value).__name__} {field.type}"
    return found


def _negated(flag: str) -> str:
    group, dot, name = flag[2:].rpartition(".")
    return f"--{group}{dot}no-{name}"


def _forgiving(args: Sequence[str], known: dict[str, str]) -> list[str]:
    """Also accepts `--fuse false` and `64,64`, and names the nearest flag to an unknown one."""
    switches = [flag for flag, kind in known.items() if kind.startswith("bool ")]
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
        elif "tuple" in known.get(flag, "") and arg != "none":
            words += items_in(arg)
        else:
            words.append("None" if arg == "none" else arg)
    return words
