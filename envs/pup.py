"""An environment from an MJCF file: a small quadruped learns to trot at a given speed."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_gpu.envs.mjx import MjxEnv

Array = jax.Array


class Pup(MjxEnv):
    episode_length = 500

    def __init__(self, speed: float = 1.5) -> None:
        path = Path(__file__).with_name("pup.xml")
        super().__init__(path, substeps=4, mass_range=(0.8, 1.2), friction_range=(0.5, 1.3))
        self.speed = speed

    def observe(self, data: Any) -> Array:
        return jnp.concatenate([data.qpos[2:], data.qvel])

    def reward(self, data: Any, action: Array) -> Array:
        """The reward, at most 1, for tracking the forward speed while facing ahead."""
        pace = 1 - jnp.hypot(data.qvel[0] - self.speed, data.qvel[1]) / self.speed
        askew = 1 - data.qpos[3] ** 2
        return 0.2 + 0.8 * pace - 2 * askew - 2e-4 * jnp.sum(data.actuator_force**2)

    def terminated(self, data: Any) -> Array:
        return (data.qpos[2] < 0.13) | (data.qpos[3] ** 2 < 0.8)
