"""Brax's humanoid, on the spring back end, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="brax/humanoid",
    env_options={"backend": "spring"},
    agent=PPO(learning_rate=1e-3, num_epochs=3),
    num_envs=1024,
    total_steps=12_000_000,  # at half as many, slow seeds are still learning not to fall
)
