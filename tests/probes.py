"""Tiny environments whose right answers are known, and helpers that drive them."""

import dataclasses
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu import (
    Box,
    Dict,
    Discrete,
    Env,
    MultiBinary,
    MultiDiscrete,
    Outcome,
    Policy,
    Tuple,
    Vectorize,
    make,
)
from jaxrl_gpu.agents import Agent, Spec


@dataclass(frozen=True)
class Counter(Env):
    """Starts at observation 0, adds 1 and pays 1 each step, and is truncated after so many steps."""

    episode_length: int | None = None
    terminate_at: float = np.inf
    action_space = Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        state = state + 1
        return state, Outcome(state, 1.0, state[0] >= self.terminate_at, metrics={"twos": 2.0})


@dataclass(frozen=True)
class Constant(Env):
    """Observation 0 and reward 1 for ever: its value is 1 / (1 - γ), whatever the time limit."""

    episode_length: int | None = 5
    action_space = Discrete(2)

    def reset(self, key):
        return None, jnp.zeros(1)

    def step(self, key, state, action):
        return None, Outcome(jnp.zeros(1), 1.0)


class Noise(Env):
    """Observes [what its reset drew, what its last step drew]. Action 1 terminates it."""

    action_space = Discrete(2)

    def reset(self, key):
        start = jax.random.uniform(key)
        return start, jnp.stack([start, 0.0])

    def step(self, key, start, action):
        return start, Outcome(jnp.stack([start, jax.random.uniform(key)]), 0.0, action == 1)


class Echo(Env):
    """Observes the action that it was given, and pays their sum."""

    action_space = Box([-3.0, 0.0], [3.0, 10.0])
    episode_length = 4

    def reset(self, key):
        return None, jnp.zeros(2)

    def step(self, key, state, action):
        return None, Outcome(action, action.sum())


class Match(Env):
    """One step: it shows one of three cards, and pays 1 for naming it."""

    action_space = Discrete(3)

    def reset(self, key):
        card = jax.random.randint(key, (), 0, 3)
        return card, jax.nn.one_hot(card, 3)

    def step(self, key, card, action):
        return card, Outcome(jnp.zeros(3), action == card, True)


class Aim(Env):
    """One step: it shows x in [-1, 1], and the best action, which pays 0, is 5 + 2x."""

    action_space = Box(0.0, 10.0, (1,))

    def reset(self, key):
        x = jax.random.uniform(key, (1,), minval=-1)
        return x, x

    def step(self, key, x, action):
        return x, Outcome(x, -((action - 5 - 2 * x)[0] ** 2), True)


@functools.cache
def _task(env, fuse, settings):
    # The first-use comparison with XLA has tests of its own, and would double the others' time.
    return dataclasses.replace(make(env, fuse=fuse, **dict(settings)), checked=True)


def batch(env, num_envs, fuse=True, **settings):
    """`Vectorize(make(env, ...), num_envs)`, compiled once for equal arguments."""
    return Vectorize(_task(env, fuse, tuple(settings.items())), num_envs)


@functools.partial(jax.jit, static_argnums=0)
def _play(envs, key, actions):
    keys = jax.random.split(key, len(actions) + 1)
    state, obs = envs.reset(keys[0])
    _, steps = jax.lax.scan(lambda s, x: envs.step(x[0], s, x[1]), state, (keys[1:], actions))
    return obs, steps


def play(envs, actions, seed=0):
    """The first observations, and the `[time, env]` transitions that `actions` lead to, in NumPy.

    An int stands for that many steps of action 0.
    """
    space = envs.action_space
    if isinstance(actions, int):
        actions = np.zeros((actions, envs.num_envs, *space.shape))
    return jax.device_get(_play(envs, jax.random.key(seed), np.asarray(actions, space.dtype)))


class Fixed(Agent):
    """Always takes the same action. Its state is the last rollout, for a test to look at."""

    action: float = 0.0
    rollout_length: int = 4

    def init(self, key, spec):
        return {"spec": spec}, None

    def act(self, state, key, carry, obs, explore):
        space, rows = state["spec"].action_space, len(jax.tree.leaves(obs)[0])
        action = jnp.full((rows, *space.shape), self.action).astype(space.dtype)
        return carry, action, jax.random.uniform(key, (rows,))

    def learn(self, state, memory, key, rollout):
        return state | {"rollout": rollout}, None, {"reward": rollout.reward.mean()}


class Remembering(Fixed):
    """Carries the number of steps that it has taken in this episode, and takes action 1 at `action`."""

    def initial_carry(self, batch):
        return jnp.zeros(batch, jnp.int32)

    def act(self, state, key, carry, obs, explore):
        return carry + 1, (carry + 1 == self.action).astype(jnp.int32), carry


def untrained(agent, envs):
    """The agent's first policy for `envs`."""
    spec = Spec(envs.obs_shape, envs.action_space, envs.num_envs, num_updates=1)
    return Policy(agent, jax.jit(type(agent).init)(agent, jax.random.key(0), spec)[0], spec)


class Recall(Env):
    """Shows one of two cues, then nothing for four steps, and pays 1 for naming it in the last."""

    action_space = Discrete(2)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), jnp.array([2.0 * cue - 1, 0])

    def step(self, key, state, action):
        cue, time = state[0], state[1] + 1
        obs = jnp.array([0.0, time == 4])
        return (cue, time), Outcome(obs, (time == 5) & (action == cue), time == 5)


class Spot(Env):
    """One step: a bright pixel in a uint8 image. Pays for an action of the sign of its side."""

    action_space = Box(-1.0, 1.0, (1,))

    def reset(self, key):
        row, column = jax.random.randint(key, (2,), 0, 6)
        image = jnp.zeros((6, 6, 1), jnp.uint8).at[row, column].set(255)
        return column, {"image": image, "speed": jnp.ones(2)}

    def step(self, key, column, action):
        return column, Outcome(self.reset(key)[1], jnp.sign(column - 2.5) * action[0], True)


class Panel(Env):
    """One step, with a control of every kind. Each pays 1 at its best, and the dial up to 1.

    The higher of gears 4 to 7 pay more, but the mask rules out those above a drawn one.
    """

    action_space = Dict(
        gear=Discrete(4, start=4),
        levers=MultiDiscrete([2, 3], start=[0, -1]),
        rest=Tuple([MultiBinary(2), Box(0.0, 4.0, (1, 1))]),
    )

    def reset(self, key):
        top = jax.random.randint(key, (), 0, 4)
        return top, {"bias": jnp.ones(1), "action_mask": {"gear": jnp.arange(4) <= top}}

    def step(self, key, top, action):
        gear, (switches, dial) = action["gear"] - 4, action["rest"]
        levers = (action["levers"] == np.array([1, -1])).mean()
        reward = (gear >= top) + levers + (switches == np.array([1, 0])).mean()
        reward += 1 - abs(dial[0, 0] - 3) / 3
        return top, Outcome(self.reset(key)[1], reward, True, metrics={"cheats": gear > top})


def critic_values(agent, state, obs, action):
    """An off-policy agent's two Q-values, in the environment's units of reward."""
    values = agent.apply_critics(state.params, state.normalizer.normalize(obs), action)
    return values / agent._reward_factor(state)
