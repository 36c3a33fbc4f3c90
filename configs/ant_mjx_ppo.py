"""Brax's Ant on MuJoCo's physics (MJX), with PPO."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="brax/ant",
    env_options={"backend": "mjx"},
    agent=PPO(
        learning_rate=1e-3,
        gamma=0.98,
        hidden_sizes=(128, 128),
        rollout_length=32,
        num_minibatches=16,
        num_epochs=3,
    ),
    num_envs=1024,
    total_steps=24_000_000,
)
