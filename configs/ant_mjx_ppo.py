"""Brax's Ant on MuJoCo's physics (MJX), with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="brax/ant",
    env_options={"backend": "mjx"},
    agent=PPO(
        gamma=0.99,
        hidden_sizes=(128, 128),
        learning_rate=1e-3,
        rollout_length=32,
        num_minibatches=16,
        num_epochs=3,
        entropy_bonus=0.003,
    ),
    num_envs=1024,
    total_steps=25_000_000,
)
