"""Classic control tasks in pure JAX, with the dynamics and limits of Gymnasium's."""

import math
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_gpu.envs.base import Env, Outcome
from jaxrl_gpu.envs.drawing.canvas import Canvas
from jaxrl_gpu.envs.loading import build
from jaxrl_gpu.spaces import Box, Discrete, Space


def _wrap(angle: Array) -> Array:
    """The same direction as an angle from -π to π."""
    return angle - 2 * math.pi * jnp.floor(angle / (2 * math.pi) + 0.5)


@dataclass(frozen=True)
class CartPole(Env[Array]):
    """Balance a pole on a cart (Barto, Sutton and Anderson, 1983). State: x, ẋ, θ, θ̇."""

    action_space = Discrete(2)
    episode_length = 500
    dt = 0.02

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, state

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Outcome]:
        gravity, mass, pole_mass, half_length = 9.8, 1.1, 0.1, 0.5
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        force = jnp.where(action == 1, 10.0, -10.0)
        push = (force + pole_mass * half_length * spin**2 * sin) / mass
        turn = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        slide = push - pole_mass * half_length * turn * cos / mass
        state = state + self.dt * jnp.stack([speed, slide, spin, turn])
        fallen = (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > math.radians(12))
        return state, Outcome(state, 1.0, fallen)

    def render(self, pose: np.ndarray) -> np.ndarray:
        x, angle, canvas = pose[0], pose[2], Canvas(width=5.4, centre=(0, 0.5))
        canvas.line([(-2.4, -0.15), (2.4, -0.15)], 0.03, "gray")
        canvas.line([(x - 0.15, 0), (x + 0.15, 0)], 0.3)
        canvas.line([(x, 0), (x + np.sin(angle), np.cos(angle))], 0.08, "darkorange")
        return canvas.pixels()


@dataclass(frozen=True)
class Pendulum(Env[Array]):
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

    def render(self, pose: np.ndarray) -> np.ndarray:
        canvas = Canvas(width=3.2)
        canvas.line([(0, 0), (-np.sin(pose[0]), np.cos(pose[0]))], 0.16, "darkorange")
        canvas.line([(0, 0)], 0.08)
        return canvas.pixels()


@dataclass(frozen=True)
class Acrobot(Env[Array]):
    """Swing two links over a line by the joint between them (Sutton, 1996). State: θ₁, θ₂, θ̇₁, θ̇₂."""

    action_space = Discrete(3)
    episode_length = 500
    dt = 0.2

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, self._observe(state)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Outcome]:
        slopes = [self._slope(state, action - 1.0)]
        for share in (0.5, 0.5, 1.0):  # fourth-order Runge-Kutta
            slopes.append(self._slope(state + share * self.dt * slopes[-1], action - 1.0))
        state = state + self.dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        fastest = jnp.array([4 * math.pi, 9 * math.pi])
        state = jnp.concatenate([_wrap(state[:2]), jnp.clip(state[2:], -fastest, fastest)])
        over = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, Outcome(self._observe(state), over - 1.0, over)

    def _slope(self, state: Array, torque: Array) -> Array:
        """The state's derivative, for links of unit mass, length and inertia, centred midway."""
        upper, lower, upper_spin, lower_spin = state
        sin, cos, gravity = jnp.sin(lower), jnp.cos(lower), 9.8
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        on_lower = 0.5 * gravity * jnp.sin(upper + lower)
        coriolis = sin * lower_spin * (0.5 * lower_spin + upper_spin)
        on_upper = 1.5 * gravity * jnp.sin(upper) + on_lower - coriolis
        pull = torque + coupling / inertia * on_upper - 0.5 * sin * upper_spin**2 - on_lower
        lower_turn = pull / (1.25 - coupling**2 / inertia)
        upper_turn = -(coupling * lower_turn + on_upper) / inertia
        return jnp.stack([upper_spin, lower_spin, upper_turn, lower_turn])

    def _observe(self, state: Array) -> Array:
        return jnp.append(jnp.stack([jnp.cos(state[:2]), jnp.sin(state[:2])], axis=1), state[2:])

    def render(self, pose: np.ndarray) -> np.ndarray:
        angles, canvas = np.cumsum(pose[:2]), Canvas(width=5.8)
        joints = np.cumsum([np.sin(angles), -np.cos(angles)], axis=1).T
        canvas.line([(-2.5, 1), (2.5, 1)], 0.03, "gray")
        canvas.line([(0, 0), *joints], 0.16, "darkorange")
        canvas.line([joints[0]], 0.1)
        return canvas.pixels()


@dataclass(frozen=True)
class MountainCar(Env[Array]):
    """Rock a weak car out of a valley (Moore, 1990). State: x, ẋ."""

    action_space = cast(Space, Discrete(3))
    episode_length = 200
    dt = 1 / 30
    _goal = 0.5

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0])
        return state, state

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Outcome]:
        state, arrived = self._roll(state, 0.001 * (action - 1))
        return state, Outcome(state, -1.0, arrived)

    def _roll(self, state: Array, push: Array) -> tuple[Array, Array]:
        speed = jnp.clip(state[1] + push - 0.0025 * jnp.cos(3 * state[0]), -0.07, 0.07)
        x = jnp.clip(state[0] + speed, -1.2, 0.6)
        speed = jnp.where((x <= -1.2) & (speed < 0), 0, speed)
        return jnp.stack([x, speed]), (x >= self._goal) & (speed >= 0)

    def render(self, pose: np.ndarray) -> np.ndarray:
        def at(x: float, above: float = 0) -> tuple[float, float]:
            return x, 0.45 * math.sin(3 * x) + above

        canvas = Canvas(width=1.9, centre=(-0.3, 0.1))
        canvas.line([at(x) for x in np.linspace(-1.2, 0.6, 60)], 0.012, "gray")
        canvas.line([at(self._goal), at(self._goal, 0.2)], 0.012)
        canvas.line([at(pose[0] - 0.03, 0.05), at(pose[0] + 0.03, 0.05)], 0.07, "darkorange")
        return canvas.pixels()


@dataclass(frozen=True)
class MountainCarContinuous(MountainCar):
    """MountainCar with a continuous throttle, which is penalised. Arriving gives a reward of 100."""

    action_space = Box(-1.0, 1.0, (1,))
    episode_length = 999
    _goal = 0.45

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Outcome]:
        state, arrived = self._roll(state, 0.0015 * jnp.clip(action[0], -1, 1))
        return state, Outcome(state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived)


_TASKS: dict[str, type[Env]] = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
}


def names() -> list[str]:
    return list(_TASKS)


def load(name: str, options: dict[str, object]) -> Env:
    return build(_TASKS[name], options, f"classic/{name}")


def is_checked(name: str, options: dict[str, object]) -> bool:
    return True
