"""Playground's HumanoidWalk, with FlashSAC at the paper's sizes. Not run on a GPU."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import FlashSAC

config = Config(
    env="playground/HumanoidWalk",
    agent=FlashSAC(
        learning_rate=3e-4,
        hidden_sizes=(128,),
        critic_hidden_sizes=(256,),
        residual_blocks=2,
        batch_size=2048,
        updates_per_step=2,
        buffer_size=10_000_000,
        warmup_steps=100_000,
    ),
    num_envs=1024,
    total_steps=50_000_000,
)
