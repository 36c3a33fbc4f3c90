"""Classic control tasks in pure JAX, with the dynamics and limits of Gymnasium's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.loading import build
from jaxrl_gpu.spaces import Box, Discrete

Array = jax.Array


def _wrap(angle: Array) -> Array:
    """The same direction as an angle from -π to π."""
    return angle - 2 * math.pi * jnp.floor(angle / (2 * math.pi) + 0.5)


@dataclass(frozen=True)
class CartPole(Env):
    """Balance a pole on a cart (Barto, Sutton and Anderson, 1983). State: x, ẋ, θ, θ̇."""

    action_space = Discrete(2)
    episode_length = 500

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, state

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Outcome]:
        gravity, mass, pole_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (
            jnp.where(action == 1, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin
        ) / mass
        turn = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        slide = push - pole_mass * half_length * turn * cos / mass
        state = state + dt * jnp.stack([speed, slide, spin, turn])
        fallen = (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > math.radians(12))
        return state, Outcome(state, 1.0, fallen)


@dataclass(frozen=True)
class Pendulum(Env):
    """Swing a pendulum up with too little torque to lift it directly. State: θ, θ̇."""

    gravity: float = 10.0
    action_space = Box(-2.0, 2.0, (1,))
    episode_length = 200

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([math.pi, 1.0])
        return state, self._observe(state)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Outcome]:
        (angle, spin), torque, dt = state, jnp.clip(action[0], -2, 2), 0.05
        cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(spin + dt * (1.5 * self.gravity * jnp.sin(angle) + 3 * torque), -8, 8)
        state = jnp.stack([angle + dt * spin, spin])
        return state, Outcome(self._observe(state), -cost)

    def _observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


_TASKS: dict[str, type[Env]] = {"CartPole-v1": CartPole, "Pendulum-v1": Pendulum}


def names() -> list[str]:
    return list(_TASKS)


def load(name: str, options: dict[str, object]) -> Env:
    return build(_TASKS[name], options, f"classic/{name}")


def is_checked(name: str, options: dict[str, object]) -> bool:
    return True
