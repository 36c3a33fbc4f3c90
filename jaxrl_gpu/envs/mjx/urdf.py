"""From a URDF file, which has no actuators, to a model that can be controlled."""

import os

import mujoco

from jaxrl_gpu.envs.mjx.model import parse
from jaxrl_gpu.errors import UsageError, within

_SCALAR = mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE


def from_urdf(
    path: str | os.PathLike[str], kp: float, kd: float = 0.0, height: float | None = None
) -> mujoco.MjSpec:
    """The robot with a position servo on each hinge and slide. Edit it, and pass it to `MjxEnv`.

    A servo has its joint's name and range, and the file's `effort` limits its force.

    Args:
        kp: The servos' stiffness.
        kd: Their damping.
        height: Frees the root link, so far above a floor. The robot then collides only with that
            floor. By default the root is fixed.
    """
    within("kp", kp, 0, above=True)
    within("kd", kd, 0)
    spec = parse(path)
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # stable under stiff damping
    for joint in spec.joints:
        if joint.type in _SCALAR:
            _add_servo(spec, joint, kp, kd)
    if height is not None:
        within("height", height, 0)
        _set_free(spec, height)
    return spec


def _add_servo(spec: mujoco.MjSpec, joint: mujoco.MjsJoint, kp: float, kd: float) -> None:
    servo = spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    servo.biastype, servo.ctrlrange = mujoco.mjtBias.mjBIAS_AFFINE, joint.range
    servo.gainprm[0], servo.biasprm[1:3] = kp, (-kp, -kd)


def _set_free(spec: mujoco.MjSpec, height: float) -> None:
    root = spec.worldbody.first_body()
    if root is None or len(spec.worldbody.bodies) > 1 or root.joints:
        raise UsageError("height needs one root link, which no joint ties to a link named world.")
    root.add_freejoint()
    root.pos[2] = height
    for geom in spec.geoms:
        geom.conaffinity = 0
    spec.worldbody.add_geom(name="floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1))
