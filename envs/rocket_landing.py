"""An environment from equations: land a falling rocket on its pad, upright and gently."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu import Box, Env, Outcome
from jaxrl_gpu.envs import Canvas

Array = jax.Array


class Rocket(NamedTuple):
    position: Array  # x and height in metres, tilt in radians
    velocity: Array
    throttle: Array


class RocketLanding(Env):
    action_space = Box([0.0, -0.3], [1.0, 0.3])  # the throttle, and the nozzle's angle
    episode_length = 400
    dt = 0.05

    def reset(self, key: Array) -> tuple[Rocket, Array]:
        spread = jnp.array([[20, 10, 0.3], [4, 4, 0.2]])
        centre = jnp.array([[0, 50, 0], [0, -8, 0]])
        position, velocity = centre + spread * jax.random.uniform(key, (2, 3), minval=-1)
        return Rocket(position, velocity, jnp.zeros(())), jnp.append(position, velocity)

    def step(self, key: Array, state: Rocket, action: Array) -> tuple[Rocket, Outcome]:
        throttle, nozzle = action
        thrust, direction = 20 * throttle, state.position[2] + nozzle
        gust = 2 * jax.random.normal(key)
        sideways, upwards = thrust * jnp.sin(direction) + gust, thrust * jnp.cos(direction) - 9.8
        turn = -0.6 * thrust * jnp.sin(nozzle)
        velocity = state.velocity + self.dt * jnp.stack([sideways, upwards, turn])
        after = Rocket(state.position + self.dt * velocity, velocity, throttle)

        x, height, tilt = after.position
        gentle = (jnp.hypot(velocity[0], velocity[1]) < 2) & (jnp.abs(tilt) < 0.15)
        landed = (height <= 0) & gentle & (jnp.abs(x) < 4)
        over = (height <= 0) | (height > 100) | (jnp.abs(x) > 60) | (jnp.abs(tilt) > 1.5)
        reward = self._cost(state) - self._cost(after) - 0.02 * throttle + 10.0 * landed
        obs = jnp.append(after.position, velocity)
        return after, Outcome(obs, reward, terminated=over, metrics={"landed": landed})

    def _cost(self, state: Rocket) -> Array:
        """How far the rocket is from resting on the pad. The reward is its decrease."""
        distance, speed = jnp.linalg.norm(state.position[:2]), jnp.linalg.norm(state.velocity[:2])
        return 0.2 * distance + 0.4 * speed + 3 * jnp.abs(state.position[2])

    def render(self, pose: Rocket) -> np.ndarray:
        base, tilt = pose.position[:2], pose.position[2]
        axis = np.array([np.sin(tilt), np.cos(tilt)])
        canvas = Canvas(width=100, centre=(0, 33))
        canvas.line([(-60, -1.2), (60, -1.2)], 0.4, "gray")
        canvas.line([(-4, -1.2), (4, -1.2)], 1, "seagreen")
        canvas.line([base, base - 6 * pose.throttle * axis], 0.9, "darkorange")
        canvas.line([base, base + 7 * axis], 1.6)
        return canvas.pixels()
