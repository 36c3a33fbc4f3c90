"""The fields of a model that an episode replaces."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from mujoco import mjx

from jaxrl_gpu.errors import UsageError, choose

Fields = dict[str, Array]
"""By their names in `mjx.Model`, with a dot for options: "dof_damping", "opt.gravity"."""
Range = tuple[float, float]

_GROUPS = "opt", "stat"


def _names(node: object, prefix: str = "") -> Iterator[str]:
    for field in dataclasses.fields(node):  # type: ignore[arg-type]
        if field.name in _GROUPS:
            yield from _names(getattr(node, field.name), f"{field.name}.")
        elif not field.name.startswith("_"):
            yield prefix + field.name


def field_of(model: mjx.Model, given: str) -> tuple[str, Array]:
    """The name and the value of a field that can differ between episodes."""
    name = choose("field of the model", given, _names(model))
    value = functools.reduce(getattr, name.split("."), model)
    if not isinstance(value, jax.Array):
        raise UsageError(f"MJX builds {name} into its program, so it cannot be randomised.")
    return name, value


def checked(model: mjx.Model, drawn: Mapping[str, ArrayLike]) -> Fields:
    fields: Fields = {}
    for given, value in drawn.items():
        if given in _GROUPS:  # replaced as a whole
            fields[given] = value  # type: ignore[assignment]
            continue
        name, own = field_of(model, given)
        if np.shape(value) != own.shape:
            raise UsageError(
                f"randomize gives {name} the shape {np.shape(value)}, not {own.shape}."
            )
        fields[name] = jnp.asarray(value, own.dtype)
    return fields


def check_range(name: str, bounds: object, above_zero: bool = True) -> None:
    array = np.asarray(bounds)
    fits = array.shape == (2,) and array.dtype.kind in "iuf" and array[0] <= array[1] < np.inf
    if not fits or array[0] < 0 or (above_zero and array[0] == 0):
        least = "above 0" if above_zero else "of at least 0"
        raise UsageError(f"{name} must be (low, high) {least}, not {bounds!r}.")


def varies(bounds: Range | Array) -> bool:
    """An adjustable range is traced, and may come to."""
    return isinstance(bounds, jax.core.Tracer) or tuple(bounds) != (1, 1)
