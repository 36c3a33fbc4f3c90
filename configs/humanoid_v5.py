"""Gymnasium's Humanoid-v5, trained in JAX with SAC and evaluated in Gymnasium itself."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="mjx/Humanoid-v5",
    agent=SAC(
        learning_rate=1e-3,
        tau=0.02,
        hidden_sizes=(128, 128),
        layer_norm=True,
        updates_per_step=4,
        actor_every=2,
        initial_alpha=0.1,
        n_steps=3,
    ),
    num_envs=32,
    total_steps=1_000_000,
    eval_env="gymnasium/Humanoid-v5",
    eval_episodes=16,
)
