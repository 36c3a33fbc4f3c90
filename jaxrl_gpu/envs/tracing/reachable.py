"""The Python objects that an environment's functions can read, to tell when a trace is out of date.

They are its attributes at any depth, and of the user's own classes and functions also the code, the
closures and the globals. Libraries' code is taken to stay as it is.
"""

import collections
import functools
import pickle
import sys
import types
import zlib
from collections.abc import Iterable

import jax
import numpy as np

from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.support.imports import is_own_code

_PLAIN = types.NoneType, bool, int, float, complex, str, bytes, np.generic
_CODE = type | types.FunctionType | types.ModuleType


def reachable(root: object, through_code: bool = True) -> list[object]:
    """All that `root` leads to, in a stable order. `through_code` follows classes and functions."""
    found, waiting, seen = [], [root], set()
    while waiting:
        found.append(thing := waiting.pop())
        if not isinstance(thing, _PLAIN) and id(thing) not in seen:
            seen.add(id(thing))
            if through_code or not isinstance(thing, _CODE):
                waiting.extend(_held_by(thing))
    return found


class Fingerprint:
    """A snapshot of all that is reachable from an object. Two differ if there was an edit between."""

    def __init__(self, root: object, through_code: bool = True) -> None:
        self._things = reachable(root, through_code)  # kept, so that their ids are not reused
        contents = {id(t): t for t in self._things if not isinstance(t, _PLAIN)}
        self._marks = [t if isinstance(t, _PLAIN) else id(t) for t in self._things]
        self._marks += map(_checksum, contents.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._marks == other._marks


def _checksum(thing: object) -> int | None:
    """A checksum of an array or a MuJoCo model, which can be edited in place."""
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        return zlib.crc32(thing.tobytes())
    if isinstance(thing, getattr(sys.modules.get("mujoco"), "MjModel", ())):
        return zlib.crc32(pickle.dumps(thing))
    return None


def _held_by(thing: object) -> Iterable[object]:
    if isinstance(thing, jax.Array | np.ndarray | jax.core.Tracer):
        return ()
    if isinstance(thing, Task):
        return [thing.env]
    if isinstance(thing, dict):
        return [*thing.keys(), *thing.values()]
    if isinstance(thing, list | tuple | set | frozenset | collections.deque):
        return [*thing]
    if isinstance(thing, types.ModuleType):
        return _named(thing) if is_own_code(thing.__name__) else ()
    if isinstance(thing, type):
        return [*thing.__bases__, *_named(thing)] if is_own_code(thing.__module__) else ()
    if isinstance(thing, types.FunctionType):
        return _read_by(thing)
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.BuiltinMethodType):
        return [thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    return [type(thing), *_attributes(thing)]


def _named(namespace: types.ModuleType | type) -> list[object]:
    entries = vars(namespace).items()
    return [value for name, value in entries if callable(value) or not name.startswith("__")]


def _attributes(thing: object) -> list[object]:
    """An object's attributes, except the cached properties of libraries' classes."""
    found = []
    for name, value in [*getattr(thing, "__dict__", {}).items()]:
        declared = getattr(type(thing), name, None)
        cached = declared.func if isinstance(declared, functools.cached_property) else None
        if cached is None or is_own_code(cached.__module__):
            found += [name, value]
    slots = (vars(cls).values() for cls in type(thing).__mro__ if "__slots__" in vars(cls))
    members = (m for each in slots for m in each if isinstance(m, types.MemberDescriptorType))
    return found + [getattr(thing, member.__name__, None) for member in members]


def _read_by(function: types.FunctionType) -> list[object]:
    cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
    found: list[object] = [cell.cell_contents for cell in cells]
    if is_own_code(function.__globals__.get("__name__")):
        found += [function.__code__, function.__defaults__, function.__kwdefaults__]
        found += map(function.__globals__.get, _names_in(function.__code__))
    return found


def _names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
