"""Velocity tracking for Playground's Go1, with PPO and domain randomization, sized for a laptop."""

import jax.numpy as jnp
from jax import Array

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

TASK = "playground/Go1JoystickFlatTerrain"
WEIGHTS = {  # initial and final reward weights
    "reward_config.scales.tracking_lin_vel": (4.0, 1.1),
    "reward_config.scales.tracking_ang_vel": (1.5, 0.55),
    "reward_config.scales.lin_vel_z": (-4.0, -2.5),  # else some seeds bound instead of trot
}


def walk_first(
    values: dict[str, Array], progress: Array, episodes: dict[str, Array]
) -> dict[str, Array]:
    """Weights tracking more at first: with Playground's weights, standing is a local optimum."""
    ramp = jnp.array([0.04, 0.2])
    return {name: jnp.interp(progress, ramp, jnp.array(ends)) for name, ends in WEIGHTS.items()}


config = Config(
    env=TASK,
    env_options={
        "randomize": True,
        "adjustable": tuple(WEIGHTS),
        # Probabilities of a nonzero forward, lateral and yaw command. Playground's give so few
        # turns on the spot that some seeds never learn them.
        "command_config.b": [0.7, 0.3, 0.6],
    },
    curriculum=walk_first,
    eval_env=TASK,
    agent=PPO(
        learning_rate=1e-3,
        hidden_sizes=(128, 128),
        activation="elu",
        critic_keys=("privileged_state",),  # includes the actor's observation
        gamma=0.97,
        gae_lambda=0.9,
        num_epochs=3,
        entropy_bonus=0.008,
        initial_log_std=-0.9,
    ),
    num_envs=1024,
    total_steps=52_000_000,
    eval_every=26_000_000,
    eval_episodes=256,
)
