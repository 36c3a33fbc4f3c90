"""Playground's CartpoleSwingup, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="playground/CartpoleSwingup",
    agent=PPO(
        gamma=0.995,
        rollout_length=64,
        num_epochs=4,
        num_minibatches=16,
        entropy_bonus=0.005,
        initial_log_std=0.0,
    ),
    num_envs=512,
    total_steps=10_000_000,
)
