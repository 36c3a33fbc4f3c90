"""Playground's FingerSpin, with SAC. Trained on a shaped reward, and evaluated on the original."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_gpu import Config, Outcome
from jaxrl_gpu.agents import SAC
from jaxrl_gpu.envs.wrappers import Wrapper

TASK = "playground/FingerSpin"
HINGE_VELOCITY = 6  # index in the observation


class PaidForSpeed(Wrapper):
    """Shapes the sparse reward (1 above 15 rad/s), with which some seeds stay at a weak stroke."""

    def __init__(self) -> None:
        super().__init__(TASK)

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, Outcome]:
        state, outcome = self.env.step(key, state, action)
        speed = jnp.clip(-outcome.obs[HINGE_VELOCITY] / 20, 0, 1)
        return state, outcome._replace(reward=0.5 * outcome.reward + speed)


config = Config(
    env=PaidForSpeed,
    eval_env=TASK,
    agent=SAC(
        learning_rate=1e-3,
        final_rate_fraction=0.1,
        tau=0.02,
        hidden_sizes=(128, 128),
        layer_norm=True,
        updates_per_step=4,
        actor_every=2,
        initial_alpha=0.1,
        target_entropy=-2.0,
        gamma=0.95,
        n_steps=2,
    ),
    num_envs=128,
    total_steps=5_000_000,
    stagger=True,
)
