"""Gymnasium's Walker2d-v5, trained in JAX with PPO and evaluated in Gymnasium itself."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="mjx/Walker2d-v5",
    agent=PPO(
        learning_rate=1e-3,
        gamma=0.99,
        hidden_sizes=(128, 128),
        rollout_length=64,
        num_epochs=4,
        num_minibatches=16,
        final_rate_fraction=0.0,
    ),
    num_envs=256,
    total_steps=8_000_000,
    eval_env="gymnasium/Walker2d-v5",
    eval_episodes=16,
)
