"""Helpers for MuJoCo models that need no MJX, shared by JAX and host environments."""

import contextlib
from collections.abc import Iterator

import mujoco
import numpy as np

_TRANSMISSION, _OBJECT = mujoco.mjtTrn, mujoco.mjtObj
_TARGETS = {
    _TRANSMISSION.mjTRN_JOINT.value: _OBJECT.mjOBJ_JOINT,
    _TRANSMISSION.mjTRN_JOINTINPARENT.value: _OBJECT.mjOBJ_JOINT,
    _TRANSMISSION.mjTRN_SLIDERCRANK.value: _OBJECT.mjOBJ_SITE,
    _TRANSMISSION.mjTRN_TENDON.value: _OBJECT.mjOBJ_TENDON,
    _TRANSMISSION.mjTRN_SITE.value: _OBJECT.mjOBJ_SITE,
    _TRANSMISSION.mjTRN_BODY.value: _OBJECT.mjOBJ_BODY,
}


@contextlib.contextmanager
def silent_mujoco() -> Iterator[None]:
    """Drops MuJoCo's warnings, which would go to the terminal and to ./MUJOCO_LOG.TXT."""
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)


def actuator_names(model: mujoco.MjModel) -> tuple[str, ...]:
    """The actuators' names in the order of the controls, so that a policy can detect a reordering.

    One without a name takes that of its joint or site, with its kind and gear axis if several
    share that: "hip/position0".
    """
    names = [model.actuator(k).name or _target(model, k) for k in range(model.nu)]
    return tuple(
        f"{name}/{_kind(model, k)}" if name and names.count(name) > 1 else name
        for k, name in enumerate(names)
    )


def _target(model: mujoco.MjModel, actuator: int) -> str:
    kind = _TARGETS.get(model.actuator_trntype[actuator], _OBJECT.mjOBJ_UNKNOWN)
    return mujoco.mj_id2name(model, kind, model.actuator_trnid[actuator, 0]) or ""


def _kind(model: mujoco.MjModel, actuator: int) -> str:
    _, stiffness, damping = model.actuator_biasprm[actuator, :3]
    kind = "position" if stiffness else "velocity" if damping else "motor"
    return f"{kind}{np.abs(model.actuator_gear[actuator]).argmax()}"
