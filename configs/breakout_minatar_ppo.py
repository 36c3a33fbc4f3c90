"""MinAtar's Breakout from pixels, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="gymnax/Breakout-MinAtar",
    agent=PPO(
        gamma=0.99,
        hidden_sizes=(128, 64),
        rollout_length=32,
        num_epochs=3,
        entropy_bonus=0.01,
        normalize_obs=False,
    ),
    num_envs=256,
    total_steps=6_000_000,
)
