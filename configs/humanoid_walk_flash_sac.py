"""Playground's HumanoidWalk with FlashSAC, which trains on short episodes and is judged on whole ones."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import FlashSAC

TASK = "playground/HumanoidWalk"

config = Config(
    env=TASK,
    episode_length=100,  # or nearly all steps are spent on the ground, where there is no reward
    action_repeat=2,
    eval_env=TASK,
    agent=FlashSAC(hidden_sizes=(64,), updates_per_step=2, n_steps=3, gamma=0.98),
    num_envs=32,
    total_steps=2_000_000,
    eval_episodes=32,
)
