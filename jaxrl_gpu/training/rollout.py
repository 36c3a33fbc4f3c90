"""`rollout`: whole episodes of a policy, as NumPy arrays."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.core.evaluation import task_for_policy
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.engines import environments
from jaxrl_gpu.engines.evaluation import EpisodeStep, episode_steps
from jaxrl_gpu.envs.registry import make
from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.support.trees import Action, Obs

_MAX_ENVS = 256


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trajectories(Mapping[str, Any]):
    """One row for each step, episode after episode, with no padding. It is also a mapping by name.

    Attributes:
        obs: The observation: an array, or a pytree of them.
        action: The action, in the environment's own units.
        reward: The reward for it.
        next_obs: The true next observation, also where the episode ended.
        terminated: The task ended in this step.
        truncated: The episode ended for another reason.
        episode: Which episode the row belongs to, from 0.
        step: Its place in that episode, from 0.
        metrics: The environment's own, as the differences of their float32 sums over the episode.
        returns: One for each episode, also for one that has no row. It is not in the mapping.
    """

    obs: Obs
    action: Action
    reward: np.ndarray
    next_obs: Obs
    terminated: np.ndarray
    truncated: np.ndarray
    episode: np.ndarray
    step: np.ndarray
    metrics: dict[str, np.ndarray]
    returns: np.ndarray

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in vars(self) if name != "returns")

    def __len__(self) -> int:
        return len(vars(self)) - 1

    def __repr__(self) -> str:
        size = f"{len(self.returns):,} episodes, {len(self.step):,} steps"
        return f"Trajectories({size}: {', '.join(self)})"


def rollout(policy: Policy, env: object, *, episodes: int = 1, seed: int = 0) -> Trajectories:
    """Runs whole episodes with a deterministic policy, and returns every step.

    If the physics diverges, that step is left out and its episode ends there, with a warning.

    Args:
        policy: From `train` or `load_policy`.
        env: Anything that `make` takes or returns, on the host too.
        episodes: How many to run.
        seed: The random seed of the episodes.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"rollout takes a policy, such as result.policy, not {policy!r}.")
    episodes, key = check_int("episodes", episodes), jax.random.key(check_int("seed", seed, 0))
    task = task_for_policy(policy.spec, make(env))
    batch = environments.for_episodes(task, min(episodes, _MAX_ENVS))
    envs = environments.for_python_loop(batch, jax.local_devices()[0])
    with contextlib.closing(envs):
        steps = episode_steps(policy, envs, key, quota=math.ceil(episodes / envs.num_envs))
        rows = [jax.tree.map(np.array, step) for step in steps]
    return _by_episode(jax.tree.map(lambda *each: np.stack(each), *rows), episodes)


def _by_episode(steps: EpisodeStep, episodes: int) -> Trajectories:
    """Numbers episodes by round and environment, so that short ones are not over-represented."""
    num_envs = steps.episodes_before.shape[1]
    numbers = steps.episodes_before * num_envs + np.arange(num_envs)
    wanted = numbers < episodes
    if lost := (steps.transition.diverged & wanted).sum():
        warnings.warn(f"The physics diverged in {lost} episodes, which end early.", stacklevel=3)
    times, envs = np.nonzero(steps.transition.valid & wanted)
    order = np.argsort(numbers[times, envs], kind="stable")
    places = times[order], envs[order]
    rows = jax.tree.map(lambda a: a[places], steps)
    transition = rows.transition

    episode = numbers[places]
    step = np.arange(len(episode)) - np.searchsorted(episode, episode)
    is_last = np.roll(step == 0, -1)
    metrics = {
        name: np.where(step == 0, sums, np.diff(sums, prepend=sums[:1]))
        for name, sums in transition.episode.metrics.items()
    }
    return Trajectories(
        obs=rows.obs,
        action=rows.action,
        reward=transition.reward,
        next_obs=transition.next_obs,
        terminated=transition.terminated,
        truncated=is_last & ~transition.terminated,
        episode=episode,
        step=step,
        metrics=metrics,
        returns=np.bincount(episode, transition.reward, minlength=episodes),
    )
