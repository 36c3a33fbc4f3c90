"""Playground's CartpoleSwingup, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="playground/CartpoleSwingup",
    agent=PPO(
        gamma=0.995, rollout_length=64, num_epochs=4, num_minibatches=16, initial_log_std=-0.3
    ),
    num_envs=512,
    total_steps=8_000_000,
    stagger=True,
)
