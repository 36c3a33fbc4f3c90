"""Domain randomisation: checks and draws the fields of a model that an episode replaces."""

import dataclasses
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from jax.interpreters import partial_eval
from jax.typing import ArrayLike
from mujoco import mjx

from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.support.trees import Key

Fields = dict[str, Array]
"""Arrays by their names in `mjx.Model`, with a dot for options: "dof_damping", "opt.gravity"."""
Bounds = tuple[float, float]

_GAIN, _BIAS = "actuator_gainprm", "actuator_biasprm"
_UNIT_LENGTH = "body_quat body_iquat geom_quat site_quat cam_quat jnt_axis".split()
_ACTS_ONLY_WITH = {
    "opt.wind": ("opt.density", "opt.viscosity"),
    "qpos_spring": ("jnt_stiffness",),
    "tendon_lengthspring": ("tendon_stiffness",),
    "jnt_actfrcrange": ("jnt_actfrclimited",),
    "actuator_ctrlrange": ("actuator_ctrllimited",),
    "actuator_forcerange": ("actuator_forcelimited",),
    "actuator_actrange": ("actuator_actlimited",),
}
"""Fields that the physics always reads, but ignores while those others are all 0."""
_MUSCLE_FORCE = slice(2, 4)
"""The columns of a muscle's parameters that hold its strength. The others are its shape."""


def _names(node: object, prefix: str = "") -> Iterator[str]:
    for field in dataclasses.fields(node):  # type: ignore[arg-type]
        if field.name in ("opt", "stat"):
            yield from _names(getattr(node, field.name), f"{field.name}.")
        elif not field.name.startswith("_"):
            yield prefix + field.name


def field_of(model: mjx.Model, given: str) -> tuple[str, Array]:
    """The name and the value of a field that can differ between episodes."""
    name = choose("field of the model", given, _names(model))
    value = attrgetter(name)(model)
    if not isinstance(value, jax.Array):
        raise UsageError(f"MJX builds {name} into its program, so it cannot be randomised.")
    return name, value


def checked(model: mjx.Model, drawn: Mapping[str, ArrayLike]) -> Fields:
    """The result of `randomize`, checked against the model's names and shapes, in its dtypes."""
    fields: Fields = {}
    for given, value in drawn.items():
        name, own = field_of(model, given)
        if np.shape(value) != own.shape:
            raise UsageError(f"randomize gives {name} shape {np.shape(value)}, not {own.shape}.")
        fields[name] = jnp.asarray(value, own.dtype)
    return fields


def check_range(name: str, bounds: object, above_zero: bool = True) -> None:
    array = np.asarray(bounds)
    fits = array.shape == (2,) and array.dtype.kind in "iuf" and array[0] <= array[1] < np.inf
    if not fits or array[0] < 0 or (above_zero and array[0] == 0):
        least = "above 0" if above_zero else "of at least 0"
        raise UsageError(f"{name} must be (low, high) {least}, not {bounds!r}.")


def varies(bounds: Bounds | Array) -> bool:
    """Whether the factors can differ from 1. An adjustable range is traced, and always can."""
    return isinstance(bounds, jax.core.Tracer) or tuple(bounds) != (1, 1)


def scaled(key: Key, model: mjx.Model, ranges: Mapping[str, Bounds], drawn: Fields) -> Fields:
    """The fields that `ranges` names, times random factors. They start from `drawn`, or the model.

    Each body, joint or geom has its own factor, and an option has one. Fields that are physically
    one number, such as mass and inertia, share theirs.
    """
    factors = {}
    for index, (given, bounds) in enumerate(ranges.items(), 2):
        name, own = field_of(model, given)
        if name in (_GAIN, _BIAS) and not varies(bounds):  # which leaves it to follow the other
            continue
        rows = () if "." in name else own.shape[:1]
        drawn_factors = jax.random.uniform(jax.random.fold_in(key, index), rows, own.dtype, *bounds)
        if name.startswith("dof_"):  # a ball joint has one damping
            drawn_factors = drawn_factors[model.dof_jntid]
        factors[name] = drawn_factors.reshape(rows + (1,) * (own.ndim - len(rows)))
    if "body_mass" in factors:  # a denser body
        factors["body_inertia"] = _inertia_factors(model, ranges, factors)
    if factors.keys() & {_GAIN, _BIAS}:
        factors |= _actuator_factors(model, factors.get(_GAIN), factors.get(_BIAS))
    return {name: by * drawn.get(name, field_of(model, name)[1]) for name, by in factors.items()}


def _inertia_factors(model: mjx.Model, ranges: Mapping[str, Bounds], factors: Fields) -> Array:
    """The mass factors, or if inertia has its own range, the same quantiles of that."""
    by_name = {field_of(model, given)[0]: bounds for given, bounds in ranges.items()}
    (low, high), of_mass = by_name["body_mass"], factors["body_mass"][:, None]
    least, most = by_name.get("body_inertia", (low, high))
    if low == high:
        return factors.get("body_inertia", of_mass)
    return least + (most - least) * (of_mass - low) / (high - low)


def _actuator_factors(model: mjx.Model, of_gain: Array | None, of_bias: Array | None) -> Fields:
    """Factors that scale a servo's kp, or a muscle's strength, alike in its gain and its bias."""
    gain, bias = np.asarray(model.actuator_gainprm), np.asarray(model.actuator_biasprm)
    is_affine = model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE.value
    is_muscle = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE.value
    in_gain, in_bias = np.zeros(gain.shape, bool), np.zeros(bias.shape, bool)
    in_bias[:, 1] = is_affine & (bias[:, 1] != 0)  # a position servo
    in_bias[:, 2] = is_affine & (bias[:, 1] == 0) & (bias[:, 2] == -gain[:, 0])  # a velocity servo
    in_gain[:, 0] = in_bias.any(axis=1)
    in_gain[is_muscle, _MUSCLE_FORCE] = in_bias[is_muscle, _MUSCLE_FORCE] = True
    shared: Any = of_bias if of_gain is None else of_gain

    def factors(own: Array | None, tied: np.ndarray) -> Array:
        others = jnp.where(is_muscle[:, None], 1, 1.0 if own is None else own)
        return jnp.where(tied, shared, others)

    return {_GAIN: factors(of_gain, in_gain), _BIAS: factors(of_bias, in_bias)}


def require_effect(model: mjx.Model, ranges: Mapping[str, Bounds], blank: mjx.Data) -> None:
    """Refuses a range that could change nothing."""
    fields = dict(field_of(model, given) for given in ranges)
    for name, value in fields.items():
        if name in _UNIT_LENGTH:
            raise UsageError(f"{name} is a direction, which has no scale. Draw it in randomize.")
        if not np.asarray(value).any():
            raise UsageError(
                f"The range of {name} can have no effect, since it scales a field that is 0 "
                "throughout this model. Give the model some first, or draw it in randomize."
            )
        needed = _ACTS_ONLY_WITH.get(name, ())
        if needed and not any(np.asarray(attrgetter(each)(model)).any() for each in needed):
            raise UsageError(
                f"The range of {name} can have no effect, since this model has no "
                f"{' or '.join(needed)}. Leave it out."
            )
    traced = jax.make_jaxpr(lambda drawn: mjx.step(model.tree_replace(drawn), blank))(fields)
    _, read = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    for name, is_read in zip(sorted(fields), read, strict=True):
        if not is_read:
            raise UsageError(
                f"The range of {name} can have no effect, since this model's physics never reads "
                "that field. Leave it out."
            )
