"""Gymnasium's Ant-v5, trained in JAX with SAC and evaluated in Gymnasium itself."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl_gpu import Config, Outcome
from jaxrl_gpu.agents import SAC
from jaxrl_gpu.envs.wrappers import Wrapper


class OneLegAhead(Wrapper):
    """In training, pays for a turn of 45°, where it rows with two legs at 6 m/s.

    Without that, two seeds in five settle on hopping on all four, at 4 m/s.
    """

    def __init__(self) -> None:
        super().__init__("mjx/Ant-v5")

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, Outcome]:
        state, outcome = self.env.step(key, state, action)
        w, x, y, z = outcome.obs[1:5]  # the torso's quaternion
        yaw = jnp.arctan2(2 * (w * z + x * y), 1 - 2 * (y**2 + z**2))
        return state, outcome._replace(reward=outcome.reward + 3 * jnp.cos(yaw - jnp.pi / 4))


class WithoutContactForces(nn.Module):
    """Keeps the 27 positions and velocities. With the 78 forces after them, it learns far less."""

    def __call__(self, obs: Array) -> Array:
        return obs[:, :27]


config = Config(
    env=OneLegAhead,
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
        target_entropy=0.15,  # at the usual -1, it keeps a slower gait and falls often
        gamma=0.98,
        n_steps=2,
    ),
    num_envs=64,
    total_steps=1_400_000,
    eval_env="gymnasium/Ant-v5",
    eval_episodes=16,
    eval_every=280_000,
    save_replay=False,  # it would be 1 GB in each checkpoint
)
