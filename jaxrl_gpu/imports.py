"""Keeps a command from loading what its dependencies import only because it is installed."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator

in_command = False
"""A library must leave its dependencies whole, since the caller may use the rest of them."""


@contextlib.contextmanager
def without(*packages: str) -> Iterator[None]:
    """In a command, packages that are not loaded yet count as missing within the block."""
    hidden = [name for name in packages if in_command and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def postponing(name: str) -> Iterator[None]:
    """Within the block, importing that module gives a stand-in, which loads it when it is used."""
    stand_in = types.ModuleType(name)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def attribute(wanted: str) -> object:
        if wanted.startswith("__"):  # the import system's own questions
            raise AttributeError(wanted)
        withdraw()
        return getattr(importlib.import_module(name), wanted)

    vars(stand_in)["__getattr__"] = attribute
    if in_command:
        sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()
