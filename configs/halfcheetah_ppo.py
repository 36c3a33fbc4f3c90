"""Brax's half cheetah, on the spring back end, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="brax/halfcheetah",
    env_options={"backend": "spring"},
    agent=PPO(gamma=0.97, num_epochs=3),
    num_envs=1024,
    total_steps=12_000_000,
)
