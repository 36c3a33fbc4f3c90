"""SAC on dm_control's cheetah, which steps on the host."""

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC

config = Config(
    env="dm_control/cheetah-run",
    agent=SAC(updates_per_step=4, initial_alpha=0.1, n_steps=3),
    num_envs=4,
    total_steps=500_000,
    eval_episodes=8,
)
