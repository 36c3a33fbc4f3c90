"""An environment of your own: PPO lands the rocket of envs/rocket_landing.py."""

from envs.rocket_landing import RocketLanding
from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env=RocketLanding,
    agent=PPO(gamma=0.99, rollout_length=32, num_epochs=4),
    num_envs=512,
    total_steps=6_000_000,
)
