"""A task for a real controller: the pup follows commands, from noisy sensors, while it is pushed."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from mujoco import mjx

import jaxrl_gpu as jrl
from jaxrl_gpu.envs.mjx import MjxEnv
from jaxrl_gpu.envs.wrappers import ActionDelay, ObservationNoise


class Info(NamedTuple):
    command: Array  # forward in m/s, and turning in rad/s
    last_action: Array


class PupJoystick(MjxEnv):
    episode_length = 500
    action_space = jrl.Box(-1.0, 1.0, (8,))
    adjustable = ("top_speed", "push")

    def __init__(self, top_speed: float = 1.0, push: float = 0.5) -> None:
        super().__init__(
            Path(__file__).with_name("pup.xml"),
            substeps=4,
            mass_range=(0.8, 1.2),
            friction_range=(0.5, 1.3),
            ranges={"dof_damping": (0.7, 1.3)},
        )
        self.top_speed, self.push = top_speed, push
        self.standing = self.mj_model.key("standing").qpos[7:]

    def initial_info(self, key: Array) -> Info:
        command = jax.random.uniform(key, (2,), minval=-1) * jnp.array([self.top_speed, 1.0])
        return Info(command, last_action=jnp.zeros(8))

    def before_step(self, key: Array, data: mjx.Data, info: Info) -> mjx.Data:
        """A random push of up to `push` m/s, about every four seconds."""
        when, how = jax.random.split(key)
        push = self.push * jax.random.uniform(how, (2,), minval=-1)
        push *= jax.random.bernoulli(when, self.dt / 4)
        return data.replace(qvel=data.qvel.at[:2].add(push))

    def to_controls(self, data: mjx.Data, action: Array, info: Info) -> Array:
        """Targets for the model's position servos."""
        return self.standing + 0.6 * action

    def reward(self, data: mjx.Data, action: Array, info: Info) -> dict[str, Array]:
        forward, sideways, upward = data.qvel[:3] @ data.xmat[1]
        return {
            "speed": jnp.exp(-4 * ((forward - info.command[0]) ** 2 + sideways**2)),
            "turning": 0.5 * jnp.exp(-4 * (data.qvel[5] - info.command[1]) ** 2),
            "level": -5 * (1 - data.xmat[1, 2, 2]) - 0.5 * upward**2,
            "smooth": -0.02 * jnp.sum((action - info.last_action) ** 2),
            "effort": -5e-4 * jnp.sum(data.actuator_force**2),
        }

    def terminated(self, data: mjx.Data, info: Info) -> Array:
        return (data.qpos[2] < 0.13) | (data.xmat[1, 2, 2] < 0.6)

    def after_step(self, key: Array, data: mjx.Data, action: Array, info: Info) -> Info:
        """A new command, about every five seconds."""
        when, which = jax.random.split(key)
        due = jax.random.bernoulli(when, self.dt / 5)
        return Info(jnp.where(due, self.initial_info(which).command, info.command), action)

    def observe(self, data: mjx.Data, info: Info) -> dict[str, Array]:
        return {
            "command": info.command,
            "gyro": data.qvel[3:6],
            "joint_angles": data.qpos[7:],
            "joint_speeds": data.qvel[6:],
            "last_action": info.last_action,
            "up": data.xmat[1, 2],
            "privileged_velocity": data.qvel[:3] @ data.xmat[1],  # only the critic sees this
        }


def with_real_sensors(top_speed: float = 1.0, push: float = 0.5) -> jrl.Env:
    noise = {"gyro": 0.1, "joint_angles": 0.01, "joint_speeds": 0.5, "up": 0.02}
    return ActionDelay(ObservationNoise(PupJoystick(top_speed, push), noise), steps=(0, 1))
