"""SAC on dm_control's cheetah-run, a host simulator."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="dm_control/cheetah-run",
    agent=SAC(
        learning_rate=1e-3,
        final_rate_fraction=0.1,
        gamma=0.98,
        tau=0.02,
        hidden_sizes=(128, 128),
        layer_norm=True,
        updates_per_step=4,
        actor_every=2,
        target_entropy=-0.5,
        initial_alpha=0.1,
        n_steps=3,
    ),
    num_envs=16,
    total_steps=300_000,
    eval_episodes=8,
)
