"""Gymnasium's Humanoid-v5, trained in JAX with SAC and evaluated in Gymnasium itself."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="mjx/Humanoid-v5",
    env_options={"forward_reward_weight": 3.0},  # training only: at 1.25, most seeds just stand
    agent=SAC(
        learning_rate=1e-3,
        final_rate_fraction=0.2,
        tau=0.02,
        hidden_sizes=(128, 128),
        layer_norm=True,
        updates_per_step=4,
        actor_every=2,
        initial_alpha=0.1,
        target_entropy=-0.5,
        n_steps=3,
        buffer_size=700_000,
    ),
    num_envs=32,
    total_steps=700_000,
    eval_env="gymnasium/Humanoid-v5",
    eval_episodes=16,
    eval_every=140_000,
    save_replay=False,  # the buffer would add 2 GB to each checkpoint
)
