"""Gymnasium's HalfCheetah-v5, trained in JAX with SAC and evaluated in Gymnasium itself."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="mjx/HalfCheetah-v5",
    agent=SAC(
        learning_rate=1e-3,
        final_rate_fraction=0.1,
        tau=0.02,
        hidden_sizes=(128, 128),
        layer_norm=True,
        updates_per_step=4,
        actor_every=2,
        target_entropy=-0.5,
        warmup_steps=64_000,
        buffer_size=200_000,  # with a million, some seeds keep a slow gait for too long
        gamma=0.98,
    ),
    num_envs=64,
    total_steps=4_000_000,
    eval_env="gymnasium/HalfCheetah-v5",
    eval_episodes=16,
    eval_every=1_000_000,
)
