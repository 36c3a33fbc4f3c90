"""A custom robot: PPO trains the quadruped of envs/pup.py to trot."""

from envs.pup import Pup
from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env=Pup,
    agent=PPO(num_epochs=3),
    num_envs=1024,
    total_steps=4_000_000,
)
