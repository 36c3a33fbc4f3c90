"""Builds a MuJoCo model with actuators from a URDF file, which has none.

MuJoCo's own reader invents masses, limits continuous joints and cannot find a ROS package's meshes.
So `description` reads the file by the format's specification, and `builder` makes the model.
"""

import os

import mujoco

from jaxrl_gpu.envs.mjx.model import compiled, existing
from jaxrl_gpu.envs.mjx.urdf.builder import Builder
from jaxrl_gpu.envs.mjx.urdf.description import read
from jaxrl_gpu.errors import UsageError, check_float


def from_urdf(
    path: str | os.PathLike[str],
    kp: float,
    kd: float = 0.0,
    height: float | None = None,
    self_collisions: bool | None = None,
) -> mujoco.MjSpec:
    """The robot with a position servo on each hinge and slide. Edit it, and pass it to `MjxEnv`.

    A servo has its joint's name and range, and the file's `effort` limits its force. A joint that
    mimics another has none, and nor has one whose effort or range is 0.

    Args:
        kp: The servos' stiffness.
        kd: Their damping.
        height: Makes a floating base, this far above a floor. By default the root link is fixed.
        self_collisions: Links that no joint connects collide with each other. By default they do
            if the root is fixed, and a free robot collides only with its floor.
    """
    check_float("kp", kp, 0, above=True)
    check_float("kd", kd, 0)
    if height is not None:
        check_float("height", height, 0)
    file = existing(path)
    self_collisions = height is None if self_collisions is None else self_collisions
    try:
        spec = Builder(read(file), file, kp=kp, kd=kd).build(height, self_collisions)
        compiled(spec.copy())
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from error
    return spec
