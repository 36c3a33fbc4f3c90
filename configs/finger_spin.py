"""Playground's FingerSpin, with SAC."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="playground/FingerSpin",
    agent=SAC(
        learning_rate=1e-3,
        tau=0.02,
        hidden_sizes=(128, 128),
        layer_norm=True,
        updates_per_step=4,
        actor_every=2,
        initial_alpha=0.1,
        gamma=0.97,
        n_steps=3,
    ),
    num_envs=128,
    total_steps=5_000_000,
)
