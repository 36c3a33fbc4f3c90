"""Whole episodes of a deterministic policy."""

import functools
import warnings
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.agents import Spec
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.episodes import Episode, Episodes
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.vectorize import Vectorize
from jaxrl_gpu.errors import UsageError, whole
from jaxrl_gpu.kernels.keys import typed_key
from jaxrl_gpu.policy import Playing, Policy, play_step, start_playing
from jaxrl_gpu.trees import Key

ENDLESS = 100_000
"""Without a time limit, an episode is cut off after this many steps and counts as it stands."""


class Evaluation(NamedTuple):
    """One entry per episode. Leave out those that are not `valid`: their physics diverged."""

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


def check_playable(spec: Spec, task: Task | HostTask) -> None:
    """Refuses a task whose observations or actions are not those that a policy was trained for."""

    def described(obs: object) -> str:
        leaves = jax.tree.leaves_with_path(obs)
        names = (jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in leaves)
        shapes = (f"{leaf.dtype}{list(leaf.shape)}" for _, leaf in leaves)
        return ", ".join(f"{n} {shape}".strip() for n, shape in zip(names, shapes, strict=True))

    obs = task.obs_shape if isinstance(task, HostTask) else Episodes.of(task).traced.obs
    for what, there, trained in (
        ("observations", described(obs), described(spec.obs)),
        ("actions", task.action_space, spec.action_space),
    ):
        if there != trained:
            raise UsageError(
                f"The {what} of {task.name} are {there}, and the policy's are {trained}. It can "
                "only play in an environment with the same."
            )


def warn_of_cut(name: str, steps: int) -> None:
    warnings.warn(
        f"Episodes of {name} had not ended after {steps:,} steps, so they count as they stand. "
        "Set a time limit with episode_length.",
        stacklevel=2,
    )


def note_cuts(evaluation: Evaluation, task: Task) -> None:
    if task.episode_length is None and np.max(evaluation.lengths) >= ENDLESS:
        warn_of_cut(task.name, ENDLESS)


@functools.partial(jax.jit, static_argnames=("envs", "episodes_per_env"))
def evaluate(policy: Policy, envs: Vectorize, key: Key, episodes_per_env: int = 1) -> Evaluation:
    """Plays a fixed number of whole episodes in every environment, so short ones get no more say."""
    return play_episodes(policy, envs, key, whole("episodes_per_env", episodes_per_env, most=2**20))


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
