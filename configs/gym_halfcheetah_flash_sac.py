"""FlashSAC on Gymnasium's HalfCheetah-v5, a host simulator (C MuJoCo)."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import FlashSAC

config = Config(
    env="gymnasium/HalfCheetah-v5",
    agent=FlashSAC(updates_per_step=4),
    num_envs=4,
    total_steps=100_000,
    eval_episodes=8,
)
