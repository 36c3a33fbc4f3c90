"""Playground's CartpoleSwingup, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="playground/CartpoleSwingup",
    agent=PPO(
        learning_rate=1e-3,
        gamma=0.99,
        rollout_length=32,
        num_epochs=4,
        num_minibatches=16,
        initial_log_std=0.0,
        entropy_bonus=0.05,  # else the std collapses while balancing, and the swing-up degrades
    ),
    action_repeat=4,  # for an effective horizon of 4 s
    num_envs=512,
    total_steps=2_500_000,
)
