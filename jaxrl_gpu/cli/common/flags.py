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
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from jaxrl_gpu.errors import UsageError, items_in, plain

T = TypeVar("T")
EnvOptions = Annotated[dict[str, object] | None, tyro.conf.Suppress]
"""The type of a command's `env_options`, which `call` gathers."""

_OUR_OPTIONS = "episode_length", "action_repeat", "fuse", "subprocesses", "max_episode_steps"
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}


def count(text: str) -> int:
    """Parses 1000000, 1_000_000, 1,000,000, 1e6 or 1M."""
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
    """Rewrites `--Num_envs=8` as `--num-envs 8`. Users' own names, after a dot, keep their case."""
    words = []
    for arg in args:
        name, equals, value = arg.partition("=")
        if arg.startswith("--"):
            ours, dot, theirs = name.replace("_", "-").partition(".")
            words += [ours.lower() + dot + theirs, *([value] if equals else [])]
        else:
            words.append(arg)
    return words


def without(args: Sequence[str], flag: str) -> list[str]:
    """`args` without that flag and its value."""
    return [arg for before, arg in itertools.pairwise(["", *args]) if flag not in (before, arg)]


def values_of(args: Sequence[str], flag: str) -> list[str]:
    """The word after each use of that flag, however `choose` lets it be spelled."""
    pairs = itertools.pairwise(args)
    return [arg for before, arg in pairs if before[:2] == "--" and plain(before) == plain(flag)]


def names_of(kind: type) -> list[str]:
    return ["--" + field.name.replace("_", "-") for field in dataclasses.fields(kind)]


def cli(target: Any, **options: Any) -> Any:
    """`tyro.cli`, with our counts. The program's name defaults to that of the train command."""
    program = "train.py" if sys.argv[0].endswith("train.py") else "jaxrl-gpu train"
    options.setdefault("prog", program)
    return tyro.cli(target, registry=_REGISTRY, **options)


def take(kind: type[T], args: Sequence[str], **options: str) -> tuple[T, list[str]]:
    """A dataclass from the flags that it knows, and the other arguments."""
    return cli(kind, args=args, return_unknown_args=True, add_help=False, **options)


def take_options(args: list[str], prefix: str) -> dict[str, object]:
    """Removes each flag such as `--env-options.NAME VALUE` from `args`, and returns their values."""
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
    """Removes each `PREFIX.NAME WORD ...` from `args`, and returns the words by name."""
    found: dict[str, list[str]] = {}
    while flag := next((arg for arg in args if arg.startswith(prefix)), None):
        at = args.index(flag)
        words = list(itertools.takewhile(lambda arg: not arg.startswith("--"), args[at + 1 :]))
        del args[at : at + 1 + len(words)]
        found.setdefault(flag.removeprefix(prefix), []).extend(words)
    return found


def take_sweep(args: list[str]) -> dict[str, list[object]]:
    words = take_words(args, "--sweep.")
    if "--sweep" in args or not all(words.values()):
        raise UsageError("A sweep is written as in --sweep.learning-rate 1e-3 3e-3.")
    return {name: list(map(literal, items_in(" ".join(own)))) for name, own in words.items()}


def call(function: Callable[..., T], args: Sequence[str], command: str) -> T:
    """Calls a function with flags for its arguments. Its `env_options` come from dotted flags."""
    words, given = split(args), {}
    if "env_options" in inspect.signature(function).parameters:
        words = [re.sub("^--eval-env", "--env", word) for word in words]
        given["env_options"] = take_options(words, "--env-options.")

    @functools.wraps(function)
    def with_options(*positional: object, **named: object) -> T:
        return function(*positional, **named | given)

    return cli(with_options, args=words, prog=f"jaxrl-gpu {command}")
