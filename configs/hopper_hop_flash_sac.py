"""Playground's HopperHop, on which PPO finds hardly any reward, with FlashSAC."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import FlashSAC

config = Config(
    env="playground/HopperHop",
    agent=FlashSAC(updates_per_step=2, n_steps=3),
    num_envs=64,
    total_steps=2_000_000,
    eval_episodes=32,
)
