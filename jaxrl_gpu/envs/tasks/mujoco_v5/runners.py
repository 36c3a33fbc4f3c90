"""The tasks that run along x, except the humanoid."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from mujoco import mjx

from jaxrl_gpu.envs.mjx.randomization import Bounds
from jaxrl_gpu.envs.tasks.mujoco_v5.base import (
    Runner,
    Terms,
    Upright,
    XmlFile,
    contact_forces,
    inside,
    squares,
)
from jaxrl_gpu.errors import UsageError


class HalfCheetah(Runner):
    xml_file: XmlFile = "half_cheetah.xml"

    normal_velocities = True


class Swimmer(Runner):
    xml_file: XmlFile = "swimmer.xml"
    frame_skip: int = 4
    ctrl_cost_weight: float = 1e-4

    ground_coordinates = 2


class Walker2d(Upright):
    xml_file: XmlFile = "walker2d_v5.xml"
    frame_skip: int = 4
    ctrl_cost_weight: float = 1e-3
    reset_noise_scale: float = 5e-3
    healthy_z_range: Bounds = (0.8, 2.0)
    healthy_angle_range: Bounds = (-1.0, 1.0)

    def is_healthy(self, data: mjx.Data) -> Array:
        height, angle = data.qpos[1:3]
        return inside(height, self.healthy_z_range) & inside(angle, self.healthy_angle_range)

    def other_observations(self, data: mjx.Data) -> list[Array]:
        return [jnp.clip(data.qvel, -10, 10)]


class Hopper(Walker2d):
    xml_file: XmlFile = "hopper.xml"
    healthy_z_range: Bounds = (0.7, math.inf)
    healthy_angle_range: Bounds = (-0.2, 0.2)
    healthy_state_range: Bounds = (-100.0, 100.0)

    def is_healthy(self, data: mjx.Data) -> Array:
        angles_and_velocities = jnp.concatenate([data.qpos[2:], data.qvel])
        return super().is_healthy(data) & inside(angles_and_velocities, self.healthy_state_range)


class Ant(Upright):
    xml_file: XmlFile = "ant.xml"
    ctrl_cost_weight: float = 0.5
    contact_cost_weight: float = 5e-4
    main_body: int | str = 1
    healthy_z_range: Bounds = (0.2, 1.0)
    contact_force_range: Bounds = (-1.0, 1.0)
    include_cfrc_ext_in_observation: bool = True

    normal_velocities, ground_coordinates = True, 2

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self._body = self.mj_model.body(self.main_body).id
        except (KeyError, IndexError, TypeError):
            known = [self.mj_model.body(k).name for k in range(self.mj_model.nbody)]
            raise UsageError(
                f"main_body must be the name or index of one of {known}, not {self.main_body!r}."
            ) from None

    def x(self, data: mjx.Data) -> Array:
        return data.xpos[self._body, 0]

    def is_healthy(self, data: mjx.Data) -> Array:
        low, high = self.healthy_z_range
        return (low <= data.qpos[2]) & (data.qpos[2] <= high)

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Terms:
        contact = -self.contact_cost_weight * squares(self._forces(data))
        return super().reward(data, action, info) | {"contact": contact}

    def other_observations(self, data: mjx.Data) -> list[Array]:
        if not self.include_cfrc_ext_in_observation:
            return [data.qvel]
        return [data.qvel, self._forces(data)[1:].ravel()]

    def _forces(self, data: mjx.Data) -> Array:
        return jnp.clip(contact_forces(data), *self.contact_force_range)
