"""`evaluate`, for JAX environments and for simulators on the host."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_gpu.core.evaluation import (
    MAX_STEPS,
    Evaluation,
    run_episodes,
    task_for_policy,
    with_actions_of,
)
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.engines import programs
from jaxrl_gpu.engines.environments import Envs, OnDevice, vectorize
from jaxrl_gpu.envs import Transition, Vectorize, make
from jaxrl_gpu.envs.host.base import HostVectorize
from jaxrl_gpu.errors import check_int
from jaxrl_gpu.kernels.jaxprs.keys import typed_key
from jaxrl_gpu.support.trees import Action, Key, Obs

_PATIENCE = 10_000
"""Without a time limit, a Python loop stops once no episode has ended for this many steps."""


def evaluate(policy: Policy, envs: object, key: Key, episodes_per_env: int = 1) -> Evaluation:
    """Runs whole episodes of the deterministic policy, and returns one entry for each.

    Every environment runs the same number of episodes, so short ones are not over-represented.

    Args:
        envs: A `Vectorize`, with which this is a pure function that can be jitted and vmapped. Or
            anything that `make` takes, such as the name of a simulator on the host.
    """
    quota = check_int("episodes_per_env", episodes_per_env, most=2**20)
    if not isinstance(envs, Envs):
        task = task_for_policy(policy.spec, make(envs))
        with contextlib.closing(vectorize(task, task.num_envs or 1)) as batch:
            return evaluate_batch(policy, batch, key, quota)
    if isinstance(envs, Vectorize):
        envs.check_current()
        task = with_actions_of(policy.spec, envs.env)
        policy.spec.check_actions(task.action_space, task.actuators, task.name)
    return evaluate_batch(policy, envs, key, quota)


def evaluate_batch(policy: Policy, envs: Envs, key: Key, quota: int) -> Evaluation:
    """`evaluate` in a batch that is known to fit the policy."""
    if isinstance(envs, HostVectorize):
        return _run_on_host(policy, envs, key, quota)
    evaluation = _compiled(envs, quota)(policy, key=key)
    if not isinstance(evaluation.lengths, jax.core.Tracer):
        warn_if_cut_off(evaluation, envs)
    return evaluation


@functools.lru_cache(8)
def _compiled(envs: Vectorize, quota: int) -> Callable[..., Evaluation]:
    """Closes over `envs`, since JAX's caches would keep a static argument alive forever."""
    return jax.jit(functools.partial(run_episodes, envs=envs, quota=quota))


def warn_if_cut_off(evaluation: Evaluation, envs: Envs) -> None:
    if envs.env.episode_length is None and np.max(evaluation.lengths) >= MAX_STEPS:
        _warn_of_cut(envs.env.name, MAX_STEPS)


def _warn_of_cut(name: str, steps: int) -> None:
    warnings.warn(
        f"Episodes of {name} had not ended after {steps:,} steps, so they were cut off there. "
        "Set a time limit with episode_length.",
        stacklevel=2,
    )


def _run_on_host(policy: Policy, envs: HostVectorize, key: Key, quota: int) -> Evaluation:
    finished = []
    for step in episode_steps(policy, envs, key, quota):
        if step.ended.any():
            results = Evaluation.of(step.transition.episode, valid=~step.transition.diverged)
            finished.append(jax.tree.map(lambda a, rows=step.ended: np.asarray(a)[rows], results))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *finished)


class EpisodeStep(NamedTuple):
    """One step of a batch."""

    obs: Obs
    action: Action
    transition: Transition
    episodes_before: np.ndarray
    """How many episodes each environment had finished before it."""
    ended: np.ndarray
    """Where an episode within the quota ended in it."""


def episode_steps(
    policy: Policy, envs: HostVectorize | OnDevice, key: Key, quota: int
) -> Iterator[EpisodeStep]:
    """Steps from Python until each environment has finished `quota` episodes."""
    key_data = np.asarray(jax.random.key_data(typed_key(key)))
    random = np.random.default_rng(key_data)
    act = programs.acting(policy, explore=False)
    state: Any
    state, obs = envs.reset(key_data)
    carry = policy.agent.initial_carry(envs.num_envs)
    episodes, done, waited = np.zeros(envs.num_envs, int), np.zeros(envs.num_envs, bool), 0
    while (running := episodes < quota).any():
        acted = act(key_data, carry, obs, done)
        step_key = random.integers(2**32, size=2, dtype=np.uint32)
        state, transition = envs.step(step_key, state, acted.env_action)
        ended = np.asarray(transition.completed | transition.diverged) & running
        waited = 0 if ended.any() else waited + 1
        if waited == _PATIENCE and envs.env.episode_length is None:
            _warn_of_cut(envs.env.name, _PATIENCE)
            yield EpisodeStep(obs, acted.env_action, transition, episodes, ended=running)
            return
        yield EpisodeStep(obs, acted.env_action, transition, episodes, ended)
        carry, obs, done = acted.carry, transition.obs, np.asarray(transition.done)
        episodes = episodes + ended  # a new array, since the caller may keep the last
