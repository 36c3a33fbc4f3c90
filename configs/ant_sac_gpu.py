"""SAC on Brax's Ant, with batch sizes for a GPU. Not run or tuned on one."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="brax/ant",
    env_options={"backend": "spring"},
    agent=SAC(
        gamma=0.97,
        tau=0.02,
        hidden_sizes=(512, 512),
        layer_norm=True,
        batch_size=4096,
        buffer_size=4_000_000,
        warmup_steps=50_000,
        updates_per_step=4,
        actor_every=2,
        initial_alpha=0.01,
    ),
    num_envs=2048,
    total_steps=40_000_000,
)
