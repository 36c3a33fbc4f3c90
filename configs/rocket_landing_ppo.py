"""A custom environment: PPO on envs/rocket_landing.py."""

from envs.rocket_landing import RocketLanding
from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env=RocketLanding,
    agent=PPO(gamma=0.995, rollout_length=32, num_epochs=4, entropy_bonus=0.003),
    num_envs=512,
    total_steps=10_000_000,
)
