"""Brax's Ant learns to run with PPO, sized for a laptop's CPU."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="brax/ant",
    env_options={"backend": "spring"},
    agent=PPO(reward_scale=0.02, normalize_values=False, entropy_bonus=0.004),
    num_envs=1024,
    total_steps=10_000_000,
    eval_every=500_000,
)
