"""The one loop that joins an agent to a batch of environments, as pure functions."""

from __future__ import annotations

import dataclasses
import typing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_gpu.agents.base import Agent, Metrics, Rollout, Spec
from jaxrl_gpu.envs.episodes import Transition
from jaxrl_gpu.envs.vectorize import Vectorize
from jaxrl_gpu.errors import UsageError, choose, whole
from jaxrl_gpu.kernels.keys import typed_key
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.trees import reduce_together, where


class LoopState(NamedTuple):
    """Everything that training changes."""

    spec: Spec
    agent: Any
    memory: Any
    envs: Any
    obs: Any
    carry: Any
    key: jax.Array
    """Never changes: each update folds its own number into it."""
    updates: jax.Array

    def policy(self, agent: Agent) -> Policy:
        return Policy(agent, self.agent, self.spec)


class Totals(NamedTuple):
    """Sums over one or more updates, which add up across updates.

    Attributes:
        episodes: How many episodes ended.
        episode: The sums of their "return", their "length" and the environment's metrics.
        diverged: How many steps were dropped because the physics diverged.
        learner: The sums of the agent's metrics.
    """

    updates: jax.Array
    episodes: jax.Array
    episode: dict[str, jax.Array]
    diverged: jax.Array
    learner: Metrics


class Step(NamedTuple):
    """What the agent saw and did, and what came of it, without the observation to act on next."""

    obs: Any
    action: jax.Array
    extras: Any
    transition: Transition


def check_agent(agent: Agent, spec: Spec) -> None:
    """Raises `UsageError` if the agent cannot train on `spec`."""
    check_settings(agent)
    agent.check(spec)


def check_settings(agent: Agent) -> None:
    """The checks that need no environment."""
    if not isinstance(agent, Agent):
        hint = f"Write {agent.__name__}()." if isinstance(agent, type) else "Use PPO(), for one."
        raise UsageError(f"The agent must be an instance of jaxrl_gpu.agents.Agent. {hint}")
    whole("rollout_length", getattr(agent, "rollout_length", None))
    for field, hint in field_types(type(agent)).items():
        value = getattr(agent, field)
        if typing.get_origin(hint) is typing.Literal and value not in typing.get_args(hint):
            meant = choose(field, value, typing.get_args(hint))
            raise UsageError(f"{field} is spelled '{meant}', not '{value}'.")


def field_types(cls: type) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # an annotation that only a type checker can resolve
        hints = {}
    return {field.name: hints.get(field.name, field.type) for field in dataclasses.fields(cls)}


def init(
    agent: Agent, envs: Vectorize, key: jax.Array, num_updates: int, axis_name: str | None = None
) -> LoopState:
    """The state before training. `num_updates` is the planned length of the run, for schedules."""
    devices = 1 if axis_name is None else jax.lax.axis_size(axis_name)
    spec = Spec(envs.obs_shape, envs.action_space, envs.num_envs, num_updates, axis_name, devices)
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(agent)):
        check_agent(agent, spec)
    state, env_key = init_agent(agent, spec, key)
    env_state, obs = envs.reset(_on_this_device(env_key, spec))
    return _settled(state._replace(envs=env_state, obs=obs))


def init_agent(agent: Agent, spec: Spec, key: jax.Array) -> tuple[LoopState, jax.Array]:
    """The state without its environments, and the key to reset them with."""
    agent_key, env_key, key = jax.random.split(typed_key(key), 3)
    carry, updates = agent.initial_carry(spec.num_envs), jnp.zeros((), jnp.int32)
    state = LoopState(spec, *agent.init(agent_key, spec), None, None, carry, key, updates)
    return _settled(state), env_key


def train_step(agent: Agent, envs: Vectorize, state: LoopState) -> tuple[LoopState, Totals]:
    """One rollout and one update."""
    keys = update_keys(agent, _on_this_device(state.key, state.spec), state.updates)

    def step(before: tuple[Any, ...], keys: jax.Array) -> tuple[tuple[Any, ...], Any]:
        env_state, obs, carry = before
        carry, action, extras = agent.act(state.agent, keys[0], carry, obs, True)
        env_state, transition = envs.step(keys[1], env_state, for_environment(state.spec, action))
        carry = where(transition.done, agent.initial_carry(envs.num_envs), carry)
        row = Step(obs, action, extras, transition._replace(obs=None))
        return (env_state, transition.obs, carry), row

    before = state.envs, state.obs, state.carry
    (env_state, obs, carry), steps = jax.lax.scan(step, before, keys[1:].reshape(-1, 2))
    state, totals = learn(agent, state, keys[0], steps)
    return _settled(state._replace(envs=env_state, obs=obs, carry=carry)), totals


def update_keys(agent: Agent, key: jax.Array, updates: jax.Array) -> jax.Array:
    """One key to learn with, and then for each step one to act and one to step with."""
    return jax.random.split(jax.random.fold_in(key, updates), 2 * agent.rollout_length + 1)


def for_environment(spec: Spec, action: jax.Array) -> jax.Array:
    # A diverged member of a population would otherwise force a reset in every step.
    return spec.action_space.from_agent(jnp.where(jnp.isnan(action), 0, action))


def learn(agent: Agent, state: LoopState, key: jax.Array, steps: Step) -> tuple[LoopState, Totals]:
    """The update after the `[time, env]` steps that began at `state`."""
    obs, action, extras, t = steps
    flags = t.terminated, t.truncated, t.valid
    rollout = Rollout(obs, action, t.reward, t.next_obs, *flags, extras, state.carry)
    learned, memory, metrics = agent.learn(state.agent, state.memory, key, rollout)
    metrics = state.spec.mean({k: jnp.asarray(v, jnp.float32) for k, v in metrics.items()})
    totals = Totals(jnp.ones((), jnp.int32), *state.spec.sum(_episode_sums(t)), metrics)
    return _settled(state._replace(agent=learned, memory=memory, updates=state.updates + 1)), totals


def train_steps(
    agent: Agent, envs: Vectorize, state: LoopState, num_updates: int
) -> tuple[LoopState, Totals]:
    """A scan of `train_step`. The totals have one entry per update."""
    return jax.lax.scan(lambda state, _: train_step(agent, envs, state), state, length=num_updates)


def _episode_sums(transition: Transition) -> tuple[jax.Array, dict[str, jax.Array], jax.Array]:
    """The fields of `Totals` from `episodes` to `diverged`."""
    episode, ended = transition.episode, transition.completed
    values = {"return": episode.reward, "length": episode.length.astype(jnp.float32)}
    values |= {f"metrics/{name}": value for name, value in episode.metrics.items()}
    sums = reduce_together(lambda a: jnp.where(ended, a, 0).sum(), values)
    return ended.sum(dtype=jnp.uint32), sums, transition.diverged.sum(dtype=jnp.uint32)


def _on_this_device(key: jax.Array, spec: Spec) -> jax.Array:
    if spec.axis_name is None:
        return key
    return jax.random.fold_in(key, jax.lax.axis_index(spec.axis_name))


def _settled(state: LoopState) -> LoopState:
    """Drops weak types, which would change on the way and make `jit` trace again."""

    def settle(leaf: Any) -> Any:
        return jnp.asarray(leaf, jnp.result_type(leaf)) if jax.typeof(leaf).weak_type else leaf

    return jax.tree.map(settle, state)
