"""Whole episodes of a deterministic policy, and whether a policy fits an environment."""

import dataclasses
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxrl_gpu.agents import Spec
from jaxrl_gpu.core.policy import Policy, RolloutState, start_rollout, step_rollout
from jaxrl_gpu.envs.episodes import Episode, Episodes
from jaxrl_gpu.envs.host.base import AnyTask, HostTask
from jaxrl_gpu.envs.vectorize import Vectorize
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.kernels.jaxprs.keys import typed_key
from jaxrl_gpu.spaces import without_huge_bounds
from jaxrl_gpu.support.trees import Key, by_name

SomeTask = TypeVar("SomeTask", bound=AnyTask)

MAX_STEPS = 100_000  # without a time limit, an episode is cut off after this many steps


class Evaluation(NamedTuple):
    """One entry per episode. An episode that is not `valid` diverged, and has its return so far."""

    returns: jax.Array
    lengths: jax.Array
    metrics: dict[str, jax.Array]
    valid: jax.Array

    @classmethod
    def of(cls, episode: Episode, valid: jax.Array) -> Self:
        return cls(episode.reward, episode.length, episode.metrics, valid)


class _EvaluationState(NamedTuple):
    steps: jax.Array
    rollout: RolloutState
    episodes: jax.Array
    """How many episodes each environment has finished."""
    results: Evaluation


def run_episodes(policy: Policy, envs: Vectorize, key: Key, quota: int) -> Evaluation:
    """Steps until each environment has finished `quota` episodes."""
    key, reset_key = jax.random.split(typed_key(key))
    rollout = start_rollout(policy, envs, reset_key)
    limit = min(quota * (envs.env.episode_length or MAX_STEPS), 2**31 - 1)

    def unfinished(now: _EvaluationState) -> jax.Array:
        return (now.episodes < quota).any() & (now.steps < limit)

    def step(now: _EvaluationState) -> _EvaluationState:
        step_key = jax.random.fold_in(key, now.steps)
        rollout, transition = step_rollout(policy, envs, step_key, now.rollout)
        latest = Evaluation.of(transition.episode, transition.valid)
        running = now.episodes == jnp.arange(quota)[:, None]
        results = jax.tree.map(lambda new, old: jnp.where(running, new, old), latest, now.results)
        return _EvaluationState(now.steps + 1, rollout, now.episodes + transition.done, results)

    empty = Evaluation.of(rollout.envs.episode, jnp.zeros(envs.num_envs, bool))
    results = jax.tree.map(lambda a: jnp.zeros((quota, envs.num_envs), a.dtype), empty)
    start = _EvaluationState(jnp.int32(0), rollout, jnp.zeros(envs.num_envs, jnp.int32), results)
    return jax.tree.map(jnp.ravel, jax.lax.while_loop(unfinished, step, start).results)


def task_for_policy(spec: Spec, task: AnyTask) -> AnyTask:
    """`task`, for a policy that was trained for `spec`. Refuses other observations or actions."""
    task = as_trained(spec, task)
    obs = task.obs_shape if isinstance(task, HostTask) else Episodes.of(task).traced.obs
    if (there := _describe(obs)) != (trained := _describe(spec.obs)):
        raise UsageError(
            f"The observations of {task.name} are {there}, and the policy's are {trained}. Use an "
            "environment with the same observations."
        )
    spec.check_actions(task.action_space, task.actuators, task.name)
    return task


def _describe(obs: object) -> str:
    return ", ".join(f"{name} {a.dtype}{list(a.shape)}".strip() for name, a in by_name(obs).items())


def as_trained(spec: Spec, task: AnyTask) -> AnyTask:
    """`task` with the inputs and bounds that weights of an older run format were trained on."""
    if spec.older_inputs and isinstance(task, HostTask):
        task = task.with_older_inputs(spec.one_hot)
    elif spec.older_inputs and not task.older_inputs:
        task = dataclasses.replace(task, older_inputs=True)
    return with_actions_of(spec, task)


def with_actions_of(spec: Spec, task: SomeTask) -> SomeTask:
    """Run format 1 treated bounds of 1e9 or more as finite, and its weights still need that."""
    trained = spec.action_space
    if trained != task.action_space and without_huge_bounds(trained) == task.action_space.parts:
        return dataclasses.replace(task, action_space=trained)
    return task
