"""Settings as JSON. Classes and functions are recorded by name; nothing is pickled."""

import collections
import dataclasses
import functools
import json
import math
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.agents import Spec
from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.spaces import Box, Choices, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from jaxrl_gpu.storage.format.names import BUILT_IN
from jaxrl_gpu.support.trees import Shapes

JsonObject = dict[str, Any]
"""An object of JSON."""
Json = JsonObject | list["Json"] | str | float | None

Trust = bool | Callable[[str], bool]
"""Whether a record may import modules: any, none, or those for which a function says so."""

_FLAX_FIELDS = ("parent", "name")


class Unavailable(UsageError):
    """A record names something that cannot, or may not, be had."""


def untrusted(name: str) -> Unavailable:
    return Unavailable(
        f"The run needs {name}, and importing it runs its code. If you trust the directory, "
        "pass trust=True (in a command: --trust)."
    )


def is_data(record: Json) -> bool:
    """Whether it stands for no class, function or object."""
    return not isinstance(record, dict) or "$float" in record


def code_in(record: Json) -> set[str]:
    """The classes and functions that it names."""
    if isinstance(record, dict):
        named = {str(record[key]) for key in record.keys() & {"$class", "$import"}}
        return named | code_in(list(record.values()))
    return set().union(*map(code_in, record)) if isinstance(record, list) else set()


def _name(thing: Any) -> str:
    known = (name for name, built_in in BUILT_IN.items() if built_in is thing)
    return next(known, None) or f"{thing.__module__}:{thing.__qualname__}"


def encode(value: object) -> Json:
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
    if type(value) is list or type(value) is tuple:
        return [encode(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: encode(item) for key, item in value.items()}
    if callable(value) and hasattr(value, "__qualname__"):
        return {"$import": _name(value)}
    if isinstance(value, functools.partial) and not value.args:
        return {"$partial": encode(value.func), **{k: encode(v) for k, v in value.keywords.items()}}
    if isinstance(value, Spec):
        return {"$spec": encode_spec(value)}
    if dataclasses.is_dataclass(value):
        skipped = _FLAX_FIELDS if hasattr(value, "lazy_init") else ()
        fields = [f for f in dataclasses.fields(value) if f.metadata.get("recorded", f.init)]
        names = [f.name for f in fields if f.name not in skipped]
        return {"$class": _name(type(value)), **{n: encode(getattr(value, n)) for n in names}}
    if type(value).__init__ is object.__init__ and getattr(value, "__dict__", None) == {}:
        return {"$class": _name(type(value))}
    return {"$opaque": _name(type(value))}


def decode(record: Json, trust: Trust) -> Any:
    """The inverse of `encode`, with lists as tuples. Only `trust` lets it import anything."""
    if isinstance(record, list):
        return tuple(decode(item, trust) for item in record)
    if not isinstance(record, dict):
        return record
    if "$opaque" in record:
        raise Unavailable(
            f"The run used a {record['$opaque']} object, which its settings cannot rebuild. "
            "Give it again: with --config when resuming, or as an argument in Python."
        )
    if "$spec" in record:
        return decode_spec(record["$spec"], num_envs=1)  # type: ignore[arg-type]
    fields = {key: decode(item, trust) for key, item in record.items()}
    if "$float" in fields:
        return float(fields["$float"])
    if "$array" in fields:
        return np.array(fields["$array"], fields["dtype"])
    if "$partial" in fields:
        return functools.partial(fields.pop("$partial"), **fields)
    if "$import" in fields:
        return _find(fields["$import"], trust)
    return _find(fields.pop("$class"), trust)(**fields) if "$class" in fields else fields


def may_import(module: str, trust: Trust) -> bool:
    return trust if isinstance(trust, bool) else trust(module)


def _find(name: str, trust: Trust) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not may_import(str(name).partition(":")[0], trust):
        raise untrusted(name)
    try:
        found = pkgutil.resolve_name(name)
        # A module also holds all that it imports, as in `envs.pup:os.system`.
        if trust is not True and _name(found) != name:
            raise untrusted(name)
        return found
    except Unavailable:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise Unavailable(
            f"The run needs {name}, which cannot be imported ({error}). Work from its project's "
            "folder, add --config when resuming, or pass the object in Python."
        ) from error


def short_name(record: Json) -> str:
    """Of the class or function that `record` stands for, or of a named environment."""
    if isinstance(record, dict):
        return str(next(iter(record.values()))).rpartition(":")[2]
    return str(record)


def as_text(record: Json, name: str = "") -> Iterator[tuple[str, str]]:
    """Each value that `record` holds, under a name with dots."""
    if isinstance(record, dict):
        for key, item in record.items():
            inner = name if key in ("$class", "$import") else f"{name}.{key}".lstrip(".")
            yield from as_text(item, inner)
    else:
        yield name, record if isinstance(record, str) else json.dumps(record, ensure_ascii=False)


def encode_spec(spec: Spec) -> JsonObject:
    """What the settings of its run do not say."""
    return {
        "obs": encode_shapes(spec.obs),
        "action_space": encode_space(spec.action_space),
        "num_updates": spec.num_updates,
        "one_hot": [space and encode_space(space) for space in spec.one_hot],
        "period": spec.period,
        "actuators": list(spec.actuators),
        "older_inputs": spec.older_inputs,
    }


def decode_spec(record: JsonObject, num_envs: int) -> Spec:
    one_hot: Any = tuple(each and decode_space(each) for each in record["one_hot"])
    return Spec(
        decode_shapes(record["obs"]),
        decode_space(record["action_space"]),
        num_envs,
        check_int("num_updates", record["num_updates"]),
        one_hot=one_hot,
        period=record["period"] and float(record["period"]),
        actuators=tuple(map(str, record["actuators"])),
        older_inputs=bool(record["older_inputs"]),
    )


def encode_space(space: Space | Choices) -> JsonObject:
    if isinstance(space, Dict):
        return {"dict": {name: encode_space(part) for name, part in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"tuple": list(map(encode_space, space.spaces))}
    if isinstance(space, MultiBinary):
        return {"binary": list(space.shape)}
    if isinstance(space, Discrete):
        return {"n": space.n} | ({"start": space.start} if space.start else {})
    if isinstance(space, Choices):
        return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    return {"low": encode(space.low.tolist()), "high": encode(space.high.tolist())}


def decode_space(record: JsonObject) -> Space:
    if "dict" in record:
        return Dict({name: decode_space(part) for name, part in record["dict"].items()})
    if "tuple" in record:
        return Tuple(list(map(decode_space, record["tuple"])))
    if "binary" in record:
        return MultiBinary(record["binary"])
    if "low" in record:  # the weights were trained for these very bounds
        return Box(**decode(record, trust=False), exact=True)
    return (Discrete if "n" in record else MultiDiscrete)(**record)


def encode_shapes(tree: object) -> Json:
    """A pytree of shapes. A user's node types are recorded by their fields alone."""
    if tree is None:
        return None
    if isinstance(tree, jax.ShapeDtypeStruct):
        return {"shape": list(tree.shape), "dtype": str(tree.dtype)}
    children = jax.tree.leaves_with_path(tree, lambda node: node is not tree)
    keys = [key for (key,), _ in children]
    values = [encode_shapes(child) for _, child in children]
    if keys and isinstance(keys[0], jax.tree_util.DictKey):
        return {"dict": [[key.key, value] for key, value in zip(keys, values, strict=True)]}
    if keys and isinstance(keys[0], jax.tree_util.GetAttrKey):
        return {"fields": [[key.name, value] for key, value in zip(keys, values, strict=True)]}
    return values


def decode_shapes(record: Any) -> Shapes:
    if not isinstance(record, dict):
        return record and tuple(map(decode_shapes, record))
    if "shape" in record:
        return jax.ShapeDtypeStruct(tuple(record["shape"]), jax.numpy.dtype(record["dtype"]))
    children = {key: decode_shapes(value) for key, value in record.get("dict") or record["fields"]}
    if "fields" in record:
        return collections.namedtuple("Observation", children)(**children)
    return children if list(children) == sorted(children) else collections.OrderedDict(children)
