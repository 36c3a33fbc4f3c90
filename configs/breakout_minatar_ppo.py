"""MinAtar's Breakout from pixels, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="gymnax/Breakout-MinAtar",
    agent=PPO(
        learning_rate=3e-3,
        gamma=0.99,
        rollout_length=64,
        entropy_bonus=0.01,
        normalize_values=False,
    ),
    num_envs=128,
    total_steps=5_000_000,
)
