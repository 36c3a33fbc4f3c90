"""Gymnasium's Ant-v5, trained in JAX with SAC and evaluated in Gymnasium itself."""

import flax.linen as nn
from jax import Array

from jaxrl_gpu import Config
from jaxrl_gpu.agents import SAC


class WithoutContactForces(nn.Module):
    """Keeps the 27 positions and velocities, and drops the 78 contact forces."""

    def __call__(self, obs: Array) -> Array:
        return obs[:, :27]


config = Config(
    env="mjx/Ant-v5",
    agent=SAC(
        learning_rate=1e-3,
        final_rate_fraction=0.1,
        tau=0.02,
        hidden_sizes=(128, 128),
        encoder=WithoutContactForces(),
        layer_norm=True,
        updates_per_step=4,
        actor_every=2,
        initial_alpha=0.1,
        target_entropy=0.15,  # at the usual -1, no run found the fast gait
        gamma=0.98,
        n_steps=2,
    ),
    num_envs=64,
    total_steps=2_400_000,
    eval_env="gymnasium/Ant-v5",
    eval_episodes=16,
    eval_every=480_000,
    save_replay=False,  # the buffer would add 1 GB to each checkpoint
)
