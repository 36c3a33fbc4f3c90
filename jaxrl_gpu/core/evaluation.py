"""Whole episodes of a deterministic policy."""

import dataclasses
import warnings
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.agents import Spec
from jaxrl_gpu.core.policy import Playing, Policy, play_step, start_playing
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.episodes import Episode, Episodes
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.vectorize import Vectorize
from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.kernels.jaxprs.keys import typed_key
from jaxrl_gpu.spaces import without_huge_bounds
from jaxrl_gpu.support.trees import Key, by_name

AnyTask = TypeVar("AnyTask", bound=Task | HostTask)

ENDLESS = 100_000
"""Without a time limit, an episode is cut off after this many steps and counts as it stands."""


class Evaluation(NamedTuple):
    """One entry per episode. One that is not `valid` diverged, and has what it had earned by then."""

    returns: jax.Array
    lengths: jax.Array
    metrics: dict[str, jax.Array]
    valid: jax.Array

    @classmethod
    def of(cls, episode: Episode, valid: jax.Array) -> Self:
        return cls(episode.reward, episode.length, episode.metrics, valid)


class _Progress(NamedTuple):
    steps: jax.Array
    playing: Playing
    played: jax.Array
    """How many episodes each environment has finished."""
    results: Evaluation


def with_actions_of(spec: Spec, task: AnyTask) -> AnyTask:
    """Run format 1 took bounds of 1e9 or more at their word, and its weights still do."""
    trained = spec.action_space
    if trained != task.action_space and without_huge_bounds(trained) == task.action_space.parts:
        return dataclasses.replace(task, action_space=trained)
    return task


def as_trained(spec: Spec, task: Task | HostTask) -> Task | HostTask:
    """`task` as weights that were trained for `spec` know it, which an older release may have done."""
    if spec.older_inputs and isinstance(task, HostTask):
        task = task.with_older_inputs(spec.one_hot)
    elif spec.older_inputs and not task.older_inputs:
        task = dataclasses.replace(task, older_inputs=True)
    return with_actions_of(spec, task)


def check_playable(spec: Spec, task: Task | HostTask) -> None:
    """Refuses a task whose observations or actions are not those that a policy was trained for."""
    obs = task.obs_shape if isinstance(task, HostTask) else Episodes.of(task).traced.obs
    if (there := _described(obs)) != (trained := _described(spec.obs)):
        raise UsageError(
            f"The observations of {task.name} are {there}, and the policy's are {trained}. It can "
            "only play in an environment with the same."
        )
    spec.check_actions(task.action_space, task.actuators, task.name)


def _described(obs: object) -> str:
    return ", ".join(f"{name} {a.dtype}{list(a.shape)}".strip() for name, a in by_name(obs).items())


def warn_of_cut(name: str, steps: int) -> None:
    warnings.warn(
        f"Episodes of {name} had not ended after {steps:,} steps, so they count as they stand. "
        "Set a time limit with episode_length.",
        stacklevel=2,
    )


def note_cuts(evaluation: Evaluation, task: Task) -> None:
    if task.episode_length is None and np.max(evaluation.lengths) >= ENDLESS:
        warn_of_cut(task.name, ENDLESS)


def evaluate(policy: Policy, envs: Vectorize, key: Key, episodes_per_env: int = 1) -> Evaluation:
    """Plays a fixed number of whole episodes in every environment, so short ones get no more say."""
    envs.check_current()
    fit = with_actions_of(policy.spec, envs.env)
    policy.spec.check_actions(fit.action_space, fit.actuators, fit.name)
    quota = check_int("episodes_per_env", episodes_per_env, most=2**20)
    return _play_compiled(policy, envs, key, quota)


def play_episodes(policy: Policy, envs: Vectorize, key: Key, quota: int) -> Evaluation:
    size = envs.num_envs
    key, reset_key = jax.random.split(typed_key(key))
    playing = start_playing(policy, envs, reset_key)
    limit = min(quota * (envs.env.episode_length or ENDLESS), 2**31 - 1)

    def unfinished(now: _Progress) -> jax.Array:
        return (now.played < quota).any() & (now.steps < limit)

    def step(now: _Progress) -> _Progress:
        step_key = jax.random.fold_in(key, now.steps)
        playing, transition = play_step(policy, envs, step_key, now.playing)
        latest = Evaluation.of(transition.episode, transition.valid)
        running = now.played == jnp.arange(quota)[:, None]
        results = jax.tree.map(lambda new, old: jnp.where(running, new, old), latest, now.results)
        return _Progress(now.steps + 1, playing, now.played + transition.done, results)

    empty = Evaluation.of(playing.envs.episode, jnp.zeros(size, bool))
    results = jax.tree.map(lambda a: jnp.zeros((quota, size), a.dtype), empty)
    start = _Progress(jnp.int32(0), playing, jnp.zeros(size, jnp.int32), results)
    return jax.tree.map(jnp.ravel, jax.lax.while_loop(unfinished, step, start).results)


_play_compiled = jax.jit(play_episodes, static_argnames=("envs", "quota"))
