"""The humanoid, which runs or gets up."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from mujoco import mjx

from jaxrl_gpu.envs.mjx.randomization import Bounds
from jaxrl_gpu.envs.tasks.mujoco_v5 import base
from jaxrl_gpu.envs.tasks.mujoco_v5.base import Terms, XmlFile, contact_forces, inside, squares


class _Body(base.NoisyStart):
    """The observation that both tasks share."""

    exclude_current_positions_from_observation: bool = True
    include_cinert_in_observation: bool = True
    include_cvel_in_observation: bool = True
    include_qfrc_actuator_in_observation: bool = True
    include_cfrc_ext_in_observation: bool = True

    def observe(self, data: mjx.Data, info: Any = None) -> Array:
        parts = [data.qpos[2 * self.exclude_current_positions_from_observation :], data.qvel]
        if self.include_cinert_in_observation:
            parts.append(data._impl.cinert[1:])
        if self.include_cvel_in_observation:
            parts.append(data.cvel[1:])
        if self.include_qfrc_actuator_in_observation:
            parts.append(data.qfrc_actuator[6:])
        if self.include_cfrc_ext_in_observation:
            parts.append(contact_forces(data)[1:])
        return jnp.concatenate([part.ravel() for part in parts])


class Humanoid(_Body, base.Upright):
    xml_file: XmlFile = "humanoid.xml"
    reset_noise_scale: float = 0.01
    forward_reward_weight: float = 1.25
    healthy_reward: float = 5.0
    healthy_z_range: Bounds = (1.0, 2.0)
    contact_cost_weight: float = 5e-7
    contact_cost_range: Bounds = (-math.inf, 10.0)

    def x(self, data: mjx.Data) -> Array:
        """The x of the centre of mass."""
        masses = self.mj_model.body_mass
        return data.xipos[:, 0] @ (masses / masses.sum())

    def is_healthy(self, data: mjx.Data) -> Array:
        return inside(data.qpos[2], self.healthy_z_range)

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Terms:
        cost = self.contact_cost_weight * squares(contact_forces(data))
        contact = -jnp.clip(cost, *self.contact_cost_range)
        return super().reward(data, action, info) | {"contact": contact}


class HumanoidStandup(_Body):
    xml_file: XmlFile = "humanoidstandup.xml"
    reset_noise_scale: float = 0.01
    uph_cost_weight: float = 1.0
    ctrl_cost_weight: float = 0.1
    impact_cost_weight: float = 5e-7
    impact_cost_range: Bounds = (-math.inf, 10.0)

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Terms:
        impact = self.impact_cost_weight * squares(contact_forces(data))
        return {
            "height": self.uph_cost_weight * data.qpos[2] / self.mj_model.opt.timestep,
            "ctrl": -self.ctrl_cost_weight * squares(action),
            "impact": -jnp.clip(impact, *self.impact_cost_range),
            "survive": jnp.ones(()),
        }
