"""Playground's HopperHop, with FlashSAC. PPO finds almost no reward on this task."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import FlashSAC

config = Config(
    env="playground/HopperHop",
    action_repeat=2,
    agent=FlashSAC(updates_per_step=4, n_steps=3, batch_size=128),
    num_envs=64,
    total_steps=2_400_000,
    eval_episodes=32,
)
