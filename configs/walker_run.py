"""Playground's WalkerRun, with SAC."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="playground/WalkerRun",
    agent=SAC(
        learning_rate=1e-3,
        final_rate_fraction=0.1,
        tau=0.02,
        hidden_sizes=(128, 128),
        layer_norm=True,
        updates_per_step=4,
        actor_every=2,
        initial_alpha=0.1,
        gamma=0.97,
        n_steps=2,
        target_entropy=-0.5,
    ),
    num_envs=128,
    total_steps=6_000_000,
)
