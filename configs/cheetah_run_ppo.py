"""Playground's CheetahRun, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="playground/CheetahRun",
    agent=PPO(
        learning_rate=1e-3,
        gamma=0.98,
        hidden_sizes=(128, 128),
        rollout_length=32,
        num_epochs=3,
        num_minibatches=16,
        entropy_bonus=0.005,
        initial_log_std=-0.3,
    ),
    action_repeat=2,
    num_envs=512,
    total_steps=12_000_000,
)
