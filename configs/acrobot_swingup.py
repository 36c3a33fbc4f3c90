"""Playground's AcrobotSwingup, with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="playground/AcrobotSwingup",
    agent=PPO(
        learning_rate=1e-3,
        gamma=0.99,
        rollout_length=32,
        num_epochs=3,
        num_minibatches=32,
        initial_log_std=0.0,
        entropy_bonus=0.02,
        gae_lambda=0.85,
        hidden_sizes=(96, 96, 96),
        squash=True,
        state_dependent_std=True,
    ),
    action_repeat=4,
    num_envs=1024,
    total_steps=20_000_000,
)
