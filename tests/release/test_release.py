"""A program written against a release keeps working.

api.json is the API of release 0.1.0. A function, class or method has a list of parameters, each
`[name, kind]` or `[name, kind, default]`, where the default is a repr, or null if it is not plain
data. An attribute has null. A command has its flags.
"""

import ast
import collections
import functools
import importlib
import inspect
import json
import re
from inspect import Parameter
from pathlib import Path

import pytest

from jaxrl_gpu import UsageError
from tests.commands import here

pytest.register_assert_rewrite("tests.release.program")
from tests.release import program  # noqa: E402  (so that its failed assertions show their values)

API = json.loads(Path(__file__).with_name("api.json").read_text())
NAMES, COMMANDS = API["names"], API["commands"]
SOURCE = Path(program.__file__).read_text()
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
SUBCLASSES = {"MjxEnv": "Puck"}
"""Abstract classes, and the program's class that takes their arguments."""


@pytest.mark.slow
@pytest.mark.parametrize("area", program.AREAS, ids=lambda area: area.__name__)
def test_the_program_runs(area, tmp_path):
    area(tmp_path)


def find(name):
    """The object, or None for a field, which only instances have."""
    module, _, path = name.partition(":")
    *owners, last = path.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        if any(last in inspect.get_annotations(cls) for cls in getattr(owner, "__mro__", ())):
            return None
        return getattr(owner, last)
    except UsageError as error:
        if "extra" not in str(error):
            raise
        pytest.skip(str(error))


def breaks(recorded, function):
    """The ways in which a call that fitted the `recorded` parameters may now go wrong."""
    today = {k: p for k, p in inspect.signature(function).parameters.items() if k != "self"}
    positional = [name for name, p in today.items() if p.kind.name in POSITIONAL]
    for place, (name, kind, *default) in enumerate(recorded):
        if kind in VARIADIC:
            if kind not in [p.kind.name for p in today.values()]:
                yield f"*{name} is gone"
        elif name not in today:
            yield f"{name} is gone"
        elif kind in POSITIONAL and positional[place : place + 1] != [name]:
            yield f"{name} has moved"
        elif today[name].kind.name not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} cannot be passed as before"
        elif default and today[name].default is Parameter.empty:
            yield f"{name} is now required"
        elif default and default[0] not in (None, repr(today[name].default)):
            yield f"{name} has another default"
    for name in sorted(today.keys() - {entry[0] for entry in recorded}):
        if today[name].default is Parameter.empty and today[name].kind.name not in VARIADIC:
            yield f"{name} is new and required"


@pytest.mark.parametrize("owner", [name for name in NAMES if "." not in name.partition(":")[2]])
def test_signatures_accept_the_recorded_calls(owner):
    for name in NAMES:
        if name == owner or name.startswith(f"{owner}."):
            found = find(name)
            assert NAMES[name] is None or list(breaks(NAMES[name], found)) == [], name


@pytest.mark.parametrize(
    "today, expected",
    [
        (lambda a, b=1, new=0, *, c=2: 0, []),
        (lambda a, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, /, b=1, *, c=2: 0, ["a cannot be passed as before"]),
        (lambda a, b, *, c=3: 0, ["b is now required", "c has another default"]),
        (lambda a, b=1, *, c=2, new: 0, ["new is new and required"]),
    ],
)
def test_only_changes_that_break_a_call_are_found(today, expected):
    either = "POSITIONAL_OR_KEYWORD"
    recorded = [["a", either], ["b", either, "1"], ["c", "KEYWORD_ONLY", "2"]]
    assert list(breaks(recorded, today)) == expected


def flags_in(text):
    """A switch counts in either of its forms, and `--sweep.NAME` as `--sweep.`."""
    flags = re.findall(r"--(?:sweep\.|env-options\.|[a-z][a-z0-9.-]*[a-z0-9])", text)
    return {re.sub(r"(?<=[-.])no-", "", flag) for flag in flags}


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_have_the_recorded_flags(command):
    status, out, _ = here(*command.split(), "--help")
    assert status == 0 and set(COMMANDS[command]) <= flags_in(out)


def test_the_program_uses_every_name_and_argument():
    """Methods are told apart by their names alone, since the source has no types."""
    words, keywords = set(), collections.defaultdict(set)
    for node in ast.walk(ast.parse(SOURCE)):
        words.add(word_of(node))
        if isinstance(node, ast.ImportFrom):
            words |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Call):
            for called in (word_of(node.func), "__call__"):
                keywords[called] |= {keyword.arg for keyword in node.keywords}
    words |= keywords["__call__"] | {"__call__"}

    unused = []
    for name, parameters in NAMES.items():
        last = re.split("[:.]", name)[-1]
        if last == "main":  # called in another process, and through `here`
            assert "main(argv=" in SOURCE
            continue
        passed = keywords[SUBCLASSES.get(last, last)]
        wanted = [entry[0] for entry in parameters or () if entry[1] not in VARIADIC]
        unused += [name] * (last not in words)
        unused += [f"{name}({argument}=)" for argument in wanted if argument not in passed]
    assert unused == []


def word_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_program_uses_every_command_and_flag(command):
    assert f'"{command.split()[0]}' in SOURCE
    assert set(COMMANDS[command]) <= flags_in(SOURCE)
