"""From a file to MuJoCo's model and on to MJX's, with refusals in MJCF's own words."""

import contextlib
import copy
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import jax
import mujoco
import numpy as np
from mujoco import mjx

from jaxrl_gpu.envs.drawing.camera import silent_mujoco
from jaxrl_gpu.envs.loading import quiet
from jaxrl_gpu.errors import UsageError

Source: TypeAlias = str | os.PathLike[str] | mujoco.MjSpec | mujoco.MjModel

_ACTUATOR = "Use a motor, position, velocity or muscle actuator on a joint, a tendon or a site."
_LACKING = {
    r"implicitfast.*fluid": (
        'integrator="implicitfast" together with density, viscosity or wind',
        'Set integrator="Euler", or remove those from <option>.',
    ),
    r"condim=1": (
        'condim="1" together with cone="elliptic"',
        'Set condim="3", or cone="pyramidal".',
    ),
    r"Flex": ("<flex> and <flexcomp>", "Replace them with rigid bodies."),
    r"Contact sensor with (\w+)": (
        "a <contact> sensor that uses {0}",
        "Make it name geoms, and use another reduce than netforce.",
    ),
    r"mjGEOM_(\w+).*mjGEOM_(\w+).*margin": (
        "a margin between a {0} and a {1} geom",
        'Set margin="0" on both.',
    ),
    r"mjGEOM_(\w+).*mjGEOM_(\w+)": (
        "collisions between a {0} and a {1} geom",
        'Change one to type="capsule" or "sphere", or keep the two apart with contype and conaffinity.',
    ),
    r"mjINT_(\w+)": ('integrator="{0}"', 'Set it to "implicitfast", "Euler" or "RK4".'),
    r"mjSOL_PGS": ('solver="PGS"', 'Set it to "Newton" or "CG".'),
    r"mjENBL_(\w+)": ('<flag {0}="enable">', "Remove it."),
    r"mj(BIAS|DYN|GAIN)_(\w+)": ('an actuator with {0}type="{1}"', _ACTUATOR),
    r"mjTRN_BODY": ("an <adhesion> actuator, or any on a body", _ACTUATOR),
    r"mjTRN_(\w+)": ("an actuator with a {0} transmission (cranksite, for one)", _ACTUATOR),
    r"mjEQ_(\w+)": ("the <{0}> equality", "Use connect, weld, joint or tendon."),
    r"mjSENS_(?:GEOM)?(\w+)": ("the {0} sensor", "Remove it, and compute its value in observe."),
}
"""By a pattern in MJX's own message: what the file has, and the mend."""


def parse(path: str | os.PathLike[str]) -> mujoco.MjSpec:
    with _reading(path) as file:
        return mujoco.MjSpec.from_file(str(file))


def read(source: Source) -> mujoco.MjModel:
    if isinstance(source, mujoco.MjModel):
        model = copy.copy(source)
    elif isinstance(source, mujoco.MjSpec):
        try:
            with silent_mujoco():
                model = source.compile()
        except ValueError as error:
            raise UsageError(f"MuJoCo cannot compile the model: {_one_line(error)}") from error
    else:
        with _reading(source) as file:
            model = mujoco.MjModel.from_xml_path(str(file))
        if not model.nu and b"<robot" in file.read_bytes():
            raise UsageError(
                f"{source} has no actuator, since URDF has none that MuJoCo reads. In its place, "
                "pass jaxrl_gpu.envs.mjx.from_urdf(path, kp=...), which adds them."
            )
    if not model.nu:
        raise UsageError(
            f"{label(source)} has no actuator, so there is nothing to control. Add one, as in "
            '<actuator><motor joint="NAME" ctrlrange="-1 1"/></actuator>.'
        )
    return model


def label(source: Source) -> str:
    return "The model" if isinstance(source, mujoco.MjModel | mujoco.MjSpec) else str(source)


@contextlib.contextmanager
def _reading(given: str | os.PathLike[str]) -> Iterator[Path]:
    if not (path := Path(given).expanduser()).is_file():
        raise UsageError(f"There is no MJCF or URDF file {path}.")
    try:
        with silent_mujoco():
            yield path
    except ValueError as error:
        cause = _one_line(error)
        raise UsageError(f"MuJoCo cannot read {path} as a model in UTF-8: {cause}") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def content(model: mujoco.MjModel) -> bytes:
    """All of a model, to tell whether it was edited."""
    buffer = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    return buffer.tobytes()


def convert(model: mujoco.MjModel, name: str, edited: bool) -> mjx.Model:
    """The constants that MuJoCo's compiler derives are worked out again for an `edited` model."""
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
        raise UsageError(f"{name} uses a feature that MJX lacks: {_in_mjcf(str(error))}") from error
    ignored = {
        "noslip_iterations": model.opt.noslip_iterations,
        "<plugin>": model.nplugin,
        "delay and nsample": getattr(model, "nhistory", 0),
    }
    for feature in filter(ignored.get, ignored):
        warnings.warn(
            f"MJX ignores {feature} in {name}, and MuJoCo does not. Remove it.", stacklevel=2
        )
    return converted


def _in_mjcf(message: str) -> str:
    for pattern, (feature, mend) in _LACKING.items():
        if match := re.search(pattern, message):
            return f"{feature.format(*map(str.lower, match.groups()))}. {mend}"
    return f"{message.rstrip('.')}. Remove it from the model."
