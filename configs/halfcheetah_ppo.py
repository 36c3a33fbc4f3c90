"""Brax's half cheetah, on the spring back end, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="brax/halfcheetah",
    env_options={"backend": "spring"},
    agent=PPO(num_epochs=3, initial_log_std=0.0, entropy_bonus=0.003),
    num_envs=1024,
    total_steps=8_000_000,
)
