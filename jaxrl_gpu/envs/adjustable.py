"""The attributes of an environment that may change during a run.

They reach the compiled step as arguments. The environment itself never changes: its functions are
traced on a copy that holds those arguments.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs.base import BaseWrapper, Env, layers
from jaxrl_gpu.errors import UsageError, choose

Values: TypeAlias = Mapping[str, jax.Array | np.ndarray]
"""Floats, by the names in `Env.adjustable`."""

_MOST_NUMBERS = 256
"""The size limit of one value. Each number is a column of the log."""


def declared(env: object) -> tuple[str, ...]:
    """The names in `env.adjustable`, without those of what it wraps."""
    names = getattr(env, "adjustable", ())
    names = (names,) if isinstance(names, str) else names  # ("speed") lacks its comma
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"adjustable must name attributes, as in ('speed',), not {names!r}.")
    return tuple(names)


def values_of(env: Env) -> dict[str, np.ndarray]:
    """The current values of `env` and of what it wraps. Integers become floats."""
    values: dict[str, np.ndarray] = {}
    for layer in layers(env):
        for name in declared(layer):
            label = f"{type(layer).__name__}.{name}"
            if name in values:
                raise UsageError(f"{label} is adjustable, and so is a wrapper's. Rename one.")
            if not hasattr(layer, name):
                raise UsageError(f"{label} is adjustable, but there is no such attribute. Set it.")
            if isinstance(getattr(type(layer), name, None), property):
                raise UsageError(f"{label} is adjustable, so it cannot be a property.")
            values[name] = _as_floats(label, getattr(layer, name))
    return values


def _as_floats(label: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or np.isnan(array).any():
        raise UsageError(f"{label} must be a number or an array of them, not {value!r}.")
    if not 0 < array.size <= _MOST_NUMBERS:
        raise UsageError(f"{label} has {array.size:,} numbers, and can have 1 to {_MOST_NUMBERS}.")
    return array.astype(jax.dtypes.canonicalize_dtype(float))


def adjusted(env: Env, values: Mapping[str, object]) -> Env:
    """A copy of `env` with `values` as its attributes. They may be tracers."""
    if not values:
        return env
    other = copy.copy(env)
    for name in values.keys() & set(declared(env)):
        object.__setattr__(other, name, values[name])  # also in a frozen dataclass
    if isinstance(other, BaseWrapper):
        other.env = adjusted(other.env, values)
    return other


def spelled(name: object, own: Values) -> str:
    """The key of `own` that `name` means, in any letter case."""
    if not own:
        raise UsageError(
            f"'{name}' cannot be adjusted: nothing in this environment can. Name its attributes in "
            "`adjustable`, or for Playground pass adjustable=(...) as an option."
        )
    return choose("adjustable value", name, own)


def changed(own: Values, changes: object) -> dict[str, jax.Array]:
    """`own` with some of its values replaced, in its shapes and dtypes."""
    if not isinstance(changes, Mapping):
        raise UsageError(f"Adjustable values must be a dict by name, not {type(changes).__name__}.")
    result = {name: jnp.asarray(value) for name, value in own.items()}
    for given, value in changes.items():
        name = spelled(given, own)
        like = result[name]
        try:
            result[name] = jnp.broadcast_to(jnp.asarray(value, like.dtype), like.shape)
        except (TypeError, ValueError):
            got = f"of shape {value.shape}" if hasattr(value, "shape") else repr(value)
            raise UsageError(f"{name} must be numbers of shape {like.shape}, not {got}.") from None
    return result


def never_read(names: Sequence[str]) -> str:
    """The warning about unread values, to follow the environment's name."""
    return (
        f"never reads {', '.join(sorted(names))} in reset or step, so adjusting it has no effect. "
        "Values that the constructor derives from it are not recomputed."
    )
