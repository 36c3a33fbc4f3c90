"""SAC on Brax's Ant, sized for a laptop's CPU."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="brax/ant",
    env_options={"backend": "spring"},
    agent=SAC(
        learning_rate=1e-3,
        final_rate_fraction=0.1,
        gamma=0.98,
        tau=0.02,
        hidden_sizes=(128, 128),
        batch_size=256,
        updates_per_step=4,
        actor_every=2,
        initial_alpha=0.1,
        n_steps=2,
        target_entropy=0.0,
    ),
    num_envs=256,
    total_steps=7_000_000,
)
