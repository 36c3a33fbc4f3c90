"""The arms, which reach for a goal or push a cylinder to one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from mujoco import mjx

from jaxrl_gpu.envs.tasks.mujoco_v5.base import Terms, V5Env, XmlFile, squares, uniform
from jaxrl_gpu.support.trees import Key


class _Arm(V5Env):
    reward_dist_weight: float = 1.0
    reward_control_weight: float = 1.0

    def _place(self, data: mjx.Data, body: str) -> Array:
        return data.xpos[self.mj_model.body(body).id]

    def _distance(self, data: mjx.Data, one: str, other: str) -> Array:
        return jnp.linalg.norm(self._place(data, one) - self._place(data, other))

    def _first_velocities(self, key: Key) -> Array:
        """Small velocities for the arm's joints, which come first, and zero for the others."""
        model = self.mj_model
        return jnp.zeros(model.nv).at[: model.nu].set(0.005 * uniform(key, (model.nu,)))


class Reacher(_Arm):
    xml_file: XmlFile = "reacher.xml"
    frame_skip: int = 2

    episode_length = 50

    def start(self, key: Key, data: mjx.Data, info: Any = None) -> mjx.Data:
        arm_key, target_key, velocity_key = jax.random.split(key, 3)
        arm = data.qpos[:2] + 0.1 * uniform(arm_key, (2,))
        area, turn = jax.random.uniform(target_key, (2,))  # evenly over a disc
        angle = 2 * jnp.pi * turn
        target = 0.2 * jnp.sqrt(area) * jnp.array([jnp.cos(angle), jnp.sin(angle)])
        return data.replace(qpos=jnp.append(arm, target), qvel=self._first_velocities(velocity_key))

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Terms:
        return {
            "dist": -self.reward_dist_weight * self._distance(data, "fingertip", "target"),
            "ctrl": -self.reward_control_weight * squares(action),
        }

    def observe(self, data: mjx.Data, info: Any = None) -> Array:
        angles, target = data.qpos[:2], data.qpos[2:]
        miss = self._place(data, "fingertip") - self._place(data, "target")
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles), target, data.qvel[:2], miss[:2]])


class Pusher(_Arm):
    xml_file: XmlFile = "pusher_v5.xml"
    reward_near_weight: float = 0.5
    reward_control_weight: float = 0.1

    episode_length = 100

    def start(self, key: Key, data: mjx.Data, info: Any = None) -> mjx.Data:
        place_key, velocity_key = jax.random.split(key)
        low, high = jnp.array([-0.3, -0.2]), jnp.array([0.0, 0.2])
        # The first of 32 draws that is far enough from the goal. All fail once in 10^13 episodes.
        places = jax.random.uniform(place_key, (32, 2), minval=low, maxval=high)
        cylinder = places[jnp.argmax(jnp.linalg.norm(places, axis=1) > 0.17)]
        qpos = jnp.asarray(data.qpos).at[-4:-2].set(cylinder)
        return data.replace(qpos=qpos, qvel=self._first_velocities(velocity_key))

    def reward(self, data: mjx.Data, action: Array, info: Any = None) -> Terms:
        return {
            "near": -self.reward_near_weight * self._distance(data, "object", "tips_arm"),
            "dist": -self.reward_dist_weight * self._distance(data, "object", "goal"),
            "ctrl": -self.reward_control_weight * squares(action),
        }

    def observe(self, data: mjx.Data, info: Any = None) -> Array:
        places = [self._place(data, body) for body in ("tips_arm", "object", "goal")]
        return jnp.concatenate([data.qpos[:7], data.qvel[:7], *places])
