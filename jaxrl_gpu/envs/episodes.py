"""An endless run of episodes in one instance: action repeat, time limit, NaN guard and reset."""

from __future__ import annotations

import functools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_gpu.envs.base import Outcome, Task
from jaxrl_gpu.envs.trace import State, Traced, key_shape
from jaxrl_gpu.kernels.primitive import Program
from jaxrl_gpu.trees import where

DIVERGED = 1e12
"""An observation or reward this large counts as not finite: its square would soon overflow."""

_RESETS_PER_BATCH = 32
"""On XLA, resets run for one in this many environments at a time."""


class Episode(NamedTuple):
    """Sums over an episode so far. `length` counts the environment's own steps."""

    reward: jax.Array
    length: jax.Array
    metrics: dict[str, jax.Array]


class EnvState(NamedTuple):
    state: State
    episode: Episode
    sound: jax.Array
    """False if the reset itself gave an observation that is not finite."""


class Transition(NamedTuple):
    """What one step of `Vectorize` gave.

    Attributes:
        obs: The observation to act on next. Where an episode ended, it is the next one's first.
        next_obs: The observation that the action led to, even where the episode ended.
        terminated: The task ended. It wins if the time limit falls on the same step.
        truncated: The episode ended for another reason.
        valid: False for a row that is no transition, such as a diverged one. It is truncated too.
        episode: The sums up to this step, which are the whole episode's where it ended.
        diverged: The physics gave a value that is not finite.
    """

    obs: Any
    next_obs: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    episode: Episode
    diverged: jax.Array

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated

    @property
    def completed(self) -> jax.Array:
        """Where `episode` holds the sums of a whole episode."""
        whole = (self.episode.length > 0) & (self.episode.reward == self.episode.reward)  # no NaN
        return self.done & ~self.diverged & whole


def _finite(tree: Any) -> jax.Array:
    floats = [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.floating)]
    checks = (jnp.all(jnp.abs(a.astype(jnp.float32)) < DIVERGED) for a in floats)
    return functools.reduce(jnp.logical_and, checks, jnp.asarray(True))


def _or_zeros(keep: jax.Array, tree: Any) -> Any:
    return where(keep, tree, jax.tree.map(jnp.zeros_like, tree))


class Episodes:
    """`reset(key, index)` and `step(state, key, index, action)` of one instance, to be vmapped."""

    def __init__(self, task: Task) -> None:
        self.task, self.traced = task, Traced(task)
        # These are traced once, however many programs they appear in.
        self.start, self.advance = jax.jit(self._start), jax.jit(self._advance)
        key, index = key_shape(), jax.ShapeDtypeStruct((), jnp.uint32)
        self.reset = Program(self._reset, (key, index), f"The reset of {task.name}")
        args = (self.reset.out_shape[0], key, index, self.traced.action)
        self.step = Program(self._step, args, task.name, batched=self._step_batch, loops=True)
        self.settled, self.lock = False, threading.Lock()

    @classmethod
    def of(cls, task: Task) -> Episodes:
        """The task's one instance, so that it is traced once whatever the batch sizes."""
        episodes = task.cache.get("episodes") or cls(task)
        if not episodes.step.captured:  # tracers must not outlive their trace
            task.cache["episodes"] = episodes
        return episodes

    def _start(self, key: jax.Array) -> tuple[EnvState, Any]:
        state, obs = self.traced.reset(key)
        zero, sound = jnp.zeros((), jnp.float32), _finite(obs)
        metrics = dict.fromkeys(self.traced.outcome.metrics, zero)
        episode = Episode(zero, jnp.zeros((), jnp.int32), metrics)
        return EnvState(state, episode, sound), _or_zeros(sound, obs)

    def _once(self, key: jax.Array, env: EnvState, action: jax.Array) -> tuple[EnvState, Outcome]:
        state, outcome = self.traced.step(key, env.state, action)
        sums = jax.tree.map(
            lambda total, value: total + _or_zeros(_finite(value), value),
            env.episode,
            Episode(outcome.reward, jnp.ones((), jnp.int32), outcome.metrics),  # type: ignore[arg-type]
        )
        sound = env.sound & _finite((outcome.obs, outcome.reward))
        truncated = outcome.truncated | ~sound
        if self.task.episode_length is not None:
            truncated |= sums.length >= min(self.task.episode_length, 2**31 - 1)
        return EnvState(state, sums, sound), outcome._replace(truncated=truncated, metrics=None)

    def _repeat(self, key: jax.Array, env: EnvState, action: jax.Array) -> tuple[EnvState, Outcome]:
        def again(k: jax.Array, before: tuple[EnvState, Outcome]) -> tuple[EnvState, Outcome]:
            env, so_far = before
            env, outcome = self._once(jax.random.fold_in(key, k), env, action)
            after = env, outcome._replace(reward=so_far.reward + outcome.reward)
            return where(so_far.terminated | so_far.truncated, before, after)

        nothing = jax.tree.map(jnp.zeros_like, self.traced.outcome._replace(metrics=None))
        return jax.lax.fori_loop(0, self.task.action_repeat, again, (env, nothing))

    def _advance(
        self, key: jax.Array, env: EnvState, action: jax.Array
    ) -> tuple[EnvState, Transition]:
        env, outcome = (self._repeat if self.task.action_repeat > 1 else self._once)(
            key, env, action
        )
        obs, reward, terminated = _or_zeros(env.sound, outcome[:3])
        truncated = outcome.truncated & ~terminated
        flags = terminated, truncated, env.sound
        return env, Transition(obs, obs, reward, *flags, env.episode, ~env.sound)

    def _reset(self, key: jax.Array, index: jax.Array) -> tuple[EnvState, Any]:
        return self.start(jax.random.fold_in(key, index))

    def _step(
        self, env: EnvState, key: jax.Array, index: jax.Array, action: jax.Array
    ) -> tuple[EnvState, Transition]:
        step_key, reset_key = _keys(key, index)
        env, transition = self.advance(step_key, env, action)
        # A kernel skips this branch unless one of the environments in its vector needs it.
        going_on = env, transition.obs
        env, obs = jax.lax.cond(transition.done, self.start, lambda _: going_on, reset_key)
        return env, transition._replace(obs=obs)

    def _step_batch(
        self, envs: EnvState, key: jax.Array, index: jax.Array, action: jax.Array
    ) -> tuple[EnvState, Transition]:
        """`_step` of a flat batch for XLA, where `vmap` would make every environment pay a reset."""
        step_keys, reset_keys = jax.vmap(_keys)(key, index)
        envs, transition = jax.vmap(self.advance)(step_keys, envs, action)
        size = len(index)
        rank = jnp.cumsum(transition.done)  # of each finished environment among them, from 1
        some = jnp.arange(1, -(-size // _RESETS_PER_BATCH) + 1)

        def reset_some(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            finished, batch = carry
            rows = jnp.searchsorted(rank, finished + some, method="compare_all")
            fresh = jax.vmap(self.start)(reset_keys[jnp.minimum(rows, size - 1)])
            batch = jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), batch, fresh)
            return finished + len(some), batch

        start = jnp.zeros_like(rank[0]), (envs, transition.obs)
        _, (envs, obs) = jax.lax.while_loop(lambda carry: carry[0] < rank[-1], reset_some, start)
        return envs, transition._replace(obs=obs)


def _keys(key: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    step_key, reset_key = jax.random.split(jax.random.fold_in(key, index))
    return step_key, reset_key
