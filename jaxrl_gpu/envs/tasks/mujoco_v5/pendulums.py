"""One pole or two, balanced on a cart."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from mujoco import mjx

from jaxrl_gpu.envs.tasks.mujoco_v5.base import NoisyStart, Terms, XmlFile


class InvertedPendulum(NoisyStart):
    xml_file: XmlFile = "inverted_pendulum.xml"
    frame_skip: int = 2
    reset_noise_scale: float = 0.01

    def terminated(self, data: mjx.Data, info: Any = None) -> Array:
        return abs(data.qpos[1]) > 0.2

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Array:
        return 1.0 - self.terminated(data)

    def observe(self, data: mjx.Data, info: Any = None) -> Array:
        return jnp.concatenate([data.qpos, data.qvel])


class InvertedDoublePendulum(NoisyStart):
    xml_file: XmlFile = "inverted_double_pendulum.xml"
    healthy_reward: float = 10.0

    normal_velocities = True

    def terminated(self, data: mjx.Data, info: Any = None) -> Array:
        tip_height = data.site_xpos[0, 2]
        return tip_height <= 1

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Terms:
        (tip_x, _, tip_height), (_, lower, upper) = data.site_xpos[0], data.qvel
        return {
            "survive": self.healthy_reward * ~self.terminated(data),
            "distance": -0.01 * tip_x**2 - (tip_height - 2) ** 2,
            "velocity": -1e-3 * lower**2 - 5e-3 * upper**2,
        }

    def observe(self, data: mjx.Data, info: Any = None) -> Array:
        cart, angles = data.qpos[:1], data.qpos[1:]
        velocities_and_stop = jnp.clip(jnp.append(data.qvel, data.qfrc_constraint[0]), -10, 10)
        return jnp.concatenate([cart, jnp.sin(angles), jnp.cos(angles), velocities_and_stop])
