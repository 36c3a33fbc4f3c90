"""Velocity tracking for Playground's G1 humanoid, with PPO, domain randomization and pushes."""

import jax.numpy as jnp
from jax import Array

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

TASK = "playground/G1JoystickFlatTerrain"
WEIGHTS = {  # initial and final reward weights
    "reward_config.scales.alive": (1.0, 0.5),
    "reward_config.scales.tracking_lin_vel": (2.5, 1.25),
    "reward_config.scales.feet_phase": (8.0, 1.5),
    "reward_config.scales.stand_still": (-0.1, -1.0),
    "reward_config.scales.contact_force": (-0.001, -0.01),
}


def step_first(
    values: dict[str, Array], progress: Array, episodes: dict[str, Array]
) -> dict[str, Array]:
    """Weights the gait-phase reward heavily at first. Otherwise the robot learns to shuffle."""
    ramp = jnp.array([0.2, 0.5])
    return {name: jnp.interp(progress, ramp, jnp.array(ends)) for name, ends in WEIGHTS.items()}


config = Config(
    env=TASK,
    env_options={"randomize": True, "adjustable": tuple(WEIGHTS)},
    curriculum=step_first,
    eval_env=TASK,
    agent=PPO(
        learning_rate=4e-4,
        hidden_sizes=(256, 128),
        activation="elu",
        critic_keys=("privileged_state",),  # includes the actor's observation
        gamma=0.98,
        gae_lambda=0.9,
        num_epochs=4,
        entropy_bonus=0.0005,
        initial_log_std=-1.4,
    ),
    num_envs=1024,
    total_steps=36_000_000,
    eval_every=12_000_000,
)
