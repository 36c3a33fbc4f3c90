"""Playground's Go1 learns to follow a joystick, with randomised physics."""

import jax.numpy as jnp
from jax import Array

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

TASK = "playground/Go1JoystickFlatTerrain"
SCALES = {  # Playground's own
    "reward_config.scales.action_rate": -0.01,
    "reward_config.scales.energy": -0.001,
    "reward_config.scales.feet_clearance": -2.0,
    "reward_config.scales.feet_height": -0.2,
    "reward_config.scales.feet_slip": -0.1,
    "reward_config.scales.pose": 0.5,
    "reward_config.scales.stand_still": -1.0,
    "reward_config.scales.torques": -0.0002,
}


def raise_penalties(
    values: dict[str, Array], progress: Array, episodes: dict[str, Array]
) -> dict[str, Array]:
    """At their full weight, these terms make standing still too good to leave. So walk first."""
    share = jnp.interp(progress, jnp.array([0.2, 0.6]), jnp.array([0.15, 1.0]))
    return {name: share * scale for name, scale in SCALES.items()}


config = Config(
    env=TASK,
    env_options={"randomize": True, "adjustable": tuple(SCALES)},
    curriculum=raise_penalties,
    eval_env=TASK,
    agent=PPO(
        learning_rate=1e-3,
        hidden_sizes=(128, 128),
        gamma=0.97,
        num_epochs=3,
        num_minibatches=16,
        entropy_bonus=0.005,
        initial_log_std=-0.9,
    ),
    num_envs=1024,
    total_steps=30_000_000,
    stagger=True,
)
