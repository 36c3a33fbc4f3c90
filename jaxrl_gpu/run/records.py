"""Settings as JSON. Classes and functions are recorded by import path; nothing is pickled."""

from __future__ import annotations

import collections
import dataclasses
import importlib
import math
import os
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_gpu import agents, networks
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.spaces import Box, Discrete, Space

_BUILT_IN = {
    f"{module.__name__}:{name}": getattr(module, name)
    for module in (agents, networks)
    for name in module.__all__
}
"""What loads from data alone, under names that stay when modules move."""

_FLAX_FIELDS = ("parent", "name")


def _path(thing: Any) -> str:
    names = [name for name, built_in in _BUILT_IN.items() if built_in is thing]
    return names[0] if names else f"{thing.__module__}:{thing.__qualname__}"


def encode(value: Any) -> Any:
    """JSON for a setting. What cannot be rebuilt is recorded as `{"$opaque": its type}`."""
    if isinstance(value, np.ndarray | jax.Array) and value.ndim:
        return {"$array": encode(value.tolist()), "dtype": str(value.dtype)}
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple):
        return [encode(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: encode(item) for key, item in value.items()}
    if callable(value) and hasattr(value, "__qualname__"):
        return {"$import": _path(value)}
    if dataclasses.is_dataclass(value):
        skipped = _FLAX_FIELDS if hasattr(value, "lazy_init") else ()
        names = [f.name for f in dataclasses.fields(value) if f.init and f.name not in skipped]
        return {"$class": _path(type(value)), **{n: encode(getattr(value, n)) for n in names}}
    if type(value).__init__ is object.__init__ and getattr(value, "__dict__", None) == {}:
        return {"$class": _path(type(value))}
    return {"$opaque": _path(type(value))}


def decode(record: Any, trust: bool) -> Any:
    """The inverse of `encode`, with lists as tuples. Only `trust` lets it import anything."""
    if isinstance(record, list):
        return tuple(decode(item, trust) for item in record)
    if not isinstance(record, dict):
        return record
    if "$opaque" in record:
        raise UsageError(
            f"The run used a {record['$opaque']} object, which its settings cannot rebuild. "
            "Give it again: with --config when resuming, or as an argument in Python."
        )
    fields = {key: decode(item, trust) for key, item in record.items()}
    if "$float" in fields:
        return float(fields["$float"])
    if "$array" in fields:
        return np.array(fields["$array"], fields["dtype"])
    if "$import" in fields:
        return _find(fields["$import"], trust)
    return _find(fields.pop("$class"), trust)(**fields) if "$class" in fields else fields


def _find(path: str, trust: bool) -> Any:
    if path in _BUILT_IN:
        return _BUILT_IN[path]
    if not trust:
        raise UsageError(
            f"The run needs {path}, and importing it runs its code. If you trust the directory, "
            "pass trust=True (in a command: --trust)."
        )
    module, _, name = path.partition(":")
    try:
        found: types.ModuleType | Any = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"The run needs {path}, which cannot be imported ({error}). Work from its project's "
            "folder, add --config when resuming, or pass the object in Python."
        ) from error
    return found


def encode_space(space: Space) -> dict[str, Any]:
    if isinstance(space, Discrete):
        return {"n": space.n}
    return {"low": encode(space.low.tolist()), "high": encode(space.high.tolist())}


def decode_space(record: dict[str, Any]) -> Space:
    return (Discrete if "n" in record else Box)(**decode(record, trust=False))


def encode_shapes(tree: Any) -> Any:
    """A pytree of shapes. A user's node types are recorded by their fields alone."""
    if tree is None:
        return None
    if isinstance(tree, jax.ShapeDtypeStruct):
        return {"shape": list(tree.shape), "dtype": str(tree.dtype)}
    children = jax.tree.leaves_with_path(tree, lambda node: node is not tree)
    keys = [path[0] for path, _ in children]
    values = [encode_shapes(child) for _, child in children]
    if keys and isinstance(keys[0], jax.tree_util.DictKey):
        return {"dict": [[key.key, value] for key, value in zip(keys, values, strict=True)]}
    if keys and isinstance(keys[0], jax.tree_util.GetAttrKey):
        return {"fields": [[key.name, value] for key, value in zip(keys, values, strict=True)]}
    return values


def decode_shapes(record: Any) -> Any:
    if not isinstance(record, dict):
        return record and tuple(map(decode_shapes, record))
    if "shape" in record:
        return jax.ShapeDtypeStruct(tuple(record["shape"]), jax.numpy.dtype(record["dtype"]))
    children = {key: decode_shapes(value) for key, value in record.get("dict") or record["fields"]}
    if "fields" in record:
        return collections.namedtuple("Observation", children)(**children)
    return children if list(children) == sorted(children) else collections.OrderedDict(children)
