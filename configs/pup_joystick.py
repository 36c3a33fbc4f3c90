"""Velocity tracking for the quadruped of envs/pup_joystick.py, with PPO and a curriculum."""

import jax.numpy as jnp
from jax import Array

from envs.pup_joystick import with_real_sensors
from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO


def harder(
    values: dict[str, Array], progress: Array, episodes: dict[str, Array]
) -> dict[str, Array]:
    """Raises the top speed while tracking is good, and the push strength with progress."""
    keeps_up = episodes["reward/speed"] > 0.7 * 500
    top_speed = jnp.minimum(values["top_speed"] + 3e-4 * episodes["count"] * keeps_up, 1.0)
    return {"top_speed": top_speed, "push": 0.5 * progress}


config = Config(
    env=with_real_sensors,
    env_options={"top_speed": 0.5, "push": 0.0},
    curriculum=harder,
    eval_env_options={"top_speed": 1.0, "push": 0.5},
    agent=PPO(num_epochs=3, gamma=0.97),
    num_envs=1024,
    total_steps=8_000_000,
)
