"""Playground's Go1 learns to follow a joystick, with randomised physics, on a laptop."""

import jax.numpy as jnp
from jax import Array

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

TASK = "playground/Go1JoystickFlatTerrain"
WEIGHTS = {  # while it learns to walk, and in the end
    "reward_config.scales.tracking_lin_vel": (4.0, 1.1),
    "reward_config.scales.tracking_ang_vel": (1.5, 0.55),
    "reward_config.scales.lin_vel_z": (-4.0, -2.5),  # or some seeds bound, and do not trot
}


def walk_first(
    values: dict[str, Array], progress: Array, episodes: dict[str, Array]
) -> dict[str, Array]:
    """At Playground's weights, standing still is too good to leave. So at first, following pays more."""
    ramp = jnp.array([0.04, 0.2])
    return {name: jnp.interp(progress, ramp, jnp.array(ends)) for name, ends in WEIGHTS.items()}


config = Config(
    env=TASK,
    env_options={
        "randomize": True,
        "adjustable": tuple(WEIGHTS),
        # How often it is told to go forward, sideways and round. Playground's odds, with few turns
        # on the spot, leave some seeds unable to make one.
        "command_config.b": [0.7, 0.3, 0.6],
    },
    curriculum=walk_first,
    eval_env=TASK,
    agent=PPO(
        learning_rate=1e-3,
        hidden_sizes=(128, 128),
        activation="elu",
        critic_keys=("privileged_state",),  # which holds the actor's too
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
