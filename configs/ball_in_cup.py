"""Playground's BallInCup, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="playground/BallInCup",
    agent=PPO(
        gamma=0.97,
        rollout_length=32,
        num_epochs=4,
        num_minibatches=16,
        initial_log_std=0.0,
        entropy_bonus=0.005,
    ),
    action_repeat=2,
    num_envs=512,
    total_steps=6_000_000,
)
