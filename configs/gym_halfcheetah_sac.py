"""SAC on Gymnasium's HalfCheetah, which C MuJoCo steps on the host."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="gymnasium/HalfCheetah-v5",
    agent=SAC(updates_per_step=4),
    num_envs=4,
    total_steps=1_000_000,
    eval_episodes=8,
)
