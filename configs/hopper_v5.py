"""Gymnasium's Hopper-v5, trained in JAX with PPO and evaluated in Gymnasium itself."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import PPO

config = Config(
    env="mjx/Hopper-v5",
    agent=PPO(
        learning_rate=1e-3,
        gamma=0.995,
        rollout_length=64,
        num_epochs=4,
        num_minibatches=16,
        final_rate_fraction=0.0,
    ),
    num_envs=256,
    total_steps=6_000_000,
    eval_env="gymnasium/Hopper-v5",
    eval_episodes=16,
)
