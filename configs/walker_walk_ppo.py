"""Playground's WalkerWalk, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="playground/WalkerWalk",
    agent=PPO(
        learning_rate=1e-3,
        hidden_sizes=(128, 128),
        rollout_length=32,
        num_epochs=3,
        num_minibatches=32,
        entropy_bonus=0.003,
        initial_log_std=-0.3,
    ),
    num_envs=1024,
    total_steps=22_000_000,
    eval_every=2_000_000,
)
