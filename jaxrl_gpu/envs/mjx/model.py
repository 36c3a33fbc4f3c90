"""Loads a MuJoCo model and converts it for MJX, refusing what MJX would simulate wrongly."""

import copy
import os
from pathlib import Path
from typing import TypeAlias

import jax
import mujoco
import numpy as np
from mujoco import mjx

from jaxrl_gpu.envs.loading import quiet
from jaxrl_gpu.envs.mujoco_utils import silent_mujoco
from jaxrl_gpu.errors import UsageError

Source: TypeAlias = str | os.PathLike[str] | mujoco.MjSpec | mujoco.MjModel

_ALTERNATIVES = (
    'Remove it, or use what MJX has: solver="Newton" or "CG"; integrator="Euler", "implicitfast" or '
    '"RK4"; motor, position, velocity and muscle actuators. Geoms that it cannot collide can become '
    "capsules or spheres, or be kept apart with contype and conaffinity (for a URDF, pass "
    "self_collisions=False to from_urdf)."
)
_IGNORED = {
    "a <plugin>": "nplugin",
    "delay, interval or nsample": "nhistory",
    "an actuator's actearly": "actuator_actearly",
    "an actuator's own damping or armature": "actuator_damping actuator_armature",
    "polynomial damping": "dof_dampingpoly tendon_dampingpoly actuator_dampingpoly",
    "polynomial stiffness": "jnt_stiffnesspoly tendon_stiffnesspoly",
    "a contact's adhesion": "geom_adhesion pair_adhesion",
    "a geom's surfacevel": "geom_surfacevel",
}
"""MJCF features that MJX silently ignores, and the model's fields that are 0 without each."""


def read(source: Source) -> mujoco.MjModel:
    if isinstance(source, mujoco.MjModel):
        model = copy.copy(source)
    elif isinstance(source, mujoco.MjSpec):
        model = compiled(source)
    else:
        model = _from_file(existing(source))
    try:
        model.names.decode()
    except UnicodeDecodeError as error:
        name = model.names[: error.start].rpartition(b"\0")[2] + model.names[error.start :]
        raise UsageError(
            f"{label(source)}, or a file that it includes, is not in UTF-8, in the name "
            f"{name.partition(bytes(1))[0].decode(errors='replace')}. Save it as UTF-8."
        ) from None
    if not model.nu:
        raise UsageError(
            f"{label(source)} has no actuator, so there is nothing to control. Add one, as in "
            '<actuator><motor joint="NAME" ctrlrange="-1 1"/></actuator>.'
        )
    return model


def label(source: Source) -> str:
    return "The model" if isinstance(source, mujoco.MjModel | mujoco.MjSpec) else str(source)


def existing(given: str | os.PathLike[str]) -> Path:
    if not (path := Path(given).expanduser()).is_file():
        raise UsageError(f"There is no MJCF or URDF file {path}.")
    return path


def compiled(spec: mujoco.MjSpec) -> mujoco.MjModel:
    try:
        with silent_mujoco():
            return spec.compile()
    except ValueError as error:
        raise UsageError(f"MuJoCo cannot compile the model: {_one_line(error)}") from error


def _from_file(path: Path) -> mujoco.MjModel:
    content = path.read_bytes()
    if b"<robot" in content and b"<link" in content:
        raise UsageError(
            f"{path} has no actuator, since URDF has none that MuJoCo reads. In its place, pass "
            "jaxrl_gpu.envs.mjx.from_urdf(path, kp=...), which adds them."
        )
    try:
        with silent_mujoco():
            return mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        cause = _one_line(error)
        raise UsageError(f"MuJoCo cannot read {path} as a model in UTF-8: {cause}") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def content(model: mujoco.MjModel) -> bytes:
    """The model's serialised bytes, to tell whether it was edited."""
    buffer = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    return buffer.tobytes()


def convert(model: mujoco.MjModel, name: str, edited: bool) -> mjx.Model:
    """MJX's version of `model`. If that was `edited`, its derived constants are recomputed."""
    if edited:
        model = copy.copy(model)
        try:
            mujoco.mj_setConst(model, mujoco.MjData(model))
        except mujoco.FatalError as error:
            raise UsageError(f"MuJoCo refuses the edits to {name}: {error}") from error
    try:
        with quiet(), jax.ensure_compile_time_eval():
            converted = mjx.put_model(model, impl="jax")
            jax.eval_shape(lambda: mjx.make_data(model, impl="jax"))  # which refuses some more
    except (NotImplementedError, ValueError) as error:
        cause = _one_line(error).rstrip(".")
        message = f"{name} uses a feature that MJX lacks: {cause}. {_ALTERNATIVES}"
        raise UsageError(message) from error
    if ignored := _ignored(model):
        raise UsageError(
            f"{name} uses what MJX would ignore, so it would simulate another robot: "
            f"{'; '.join(ignored)}. Remove that from the file, or from its MjSpec."
        )
    return converted


def _ignored(model: mujoco.MjModel) -> list[str]:
    """The model's features that change C MuJoCo's results, and that MJX silently ignores."""
    found = [words for words, fields in _IGNORED.items() if _any_of(model, fields)]
    groups = model.opt.disableactuator >> model.actuator_group.clip(0, 30) & 1
    has_fluid = model.opt.density or model.opt.viscosity
    found += ["noslip_iterations"] * bool(model.opt.noslip_iterations)
    found += ["actuatorgroupdisable"] * bool(groups.any())
    flags = mujoco.mjtDisableBit.mjDSBL_SPRING.value, mujoco.mjtDisableBit.mjDSBL_DAMPER.value
    springs_off, dampers_off = (bool(model.opt.disableflags & flag) for flag in flags)
    found += ["a flag that disables only one of spring and damper"] * (springs_off != dampers_off)
    return found + ['fluidshape="ellipsoid"'] * bool(has_fluid and model.geom_fluid.any())


def _any_of(model: mujoco.MjModel, fields: str) -> bool:
    return any(np.any(getattr(model, field, 0)) for field in fields.split())
