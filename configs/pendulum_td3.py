"""A custom agent: TD3, from agents/td3.py, on Pendulum-v1."""

from agents.td3 import TD3
from jaxrl_gpu import Config

config = Config(
    env="classic/Pendulum-v1",
    agent=TD3(
        gamma=0.98,
        hidden_sizes=(128, 128),
        updates_per_step=2,
        warmup_steps=1_000,
        buffer_size=100_000,
    ),
    num_envs=4,
    total_steps=30_000,
)
