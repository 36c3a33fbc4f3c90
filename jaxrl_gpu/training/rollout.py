"""`rollout`: whole episodes of a policy, as NumPy arrays."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.engines import stepwise
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.envs.registry import make
from jaxrl_gpu.errors import UsageError, check_int
from jaxrl_gpu.storage import loading
from jaxrl_gpu.support.trees import Action, Obs

_MOST_ENVS = 256


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trajectories(Mapping[str, Any]):
    """One row for each step, episode after episode, with no padding. It is also a mapping by name.

    Attributes:
        obs: What the policy saw. An array, or a nest of them.
        action: What it did, in the environment's own units.
        reward: What that earned.
        next_obs: What it led to, also where the episode ended.
        terminated: The task ended in this step.
        truncated: The episode ended for another reason.
        episode: Which episode the row belongs to, from 0.
        step: Its place in that episode, from 0.
        metrics: The environment's own, as the differences of their float32 sums over the episode.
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
    episodes: dataclasses.InitVar[int]

    def __post_init__(self, episodes: int) -> None:
        object.__setattr__(self, "_episodes", episodes)

    @property
    def returns(self) -> np.ndarray:
        """One for each episode, also for one that diverged at once and so has no row."""
        return np.bincount(self.episode, self.reward, minlength=vars(self)["_episodes"])

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in dataclasses.fields(self))

    def __len__(self) -> int:
        return len(dataclasses.fields(self))

    def __repr__(self) -> str:
        size = f"{len(self.returns):,} episodes, {len(self.step):,} steps"
        return f"Trajectories({size}: {', '.join(self)})"


class _Steps(NamedTuple):
    """`[time, env, ...]`. `round` is how many episodes the environment had finished before."""

    obs: Obs
    action: Action
    transition: Any
    round: np.ndarray


def rollout(policy: Policy, env: object, *, episodes: int = 1, seed: int = 0) -> Trajectories:
    """Plays whole episodes with a deterministic policy, and returns every step.

    If the physics diverges, that step is left out and its episode ends there, with a warning.

    Args:
        policy: From `train` or `load_policy`.
        env: Anything that `make` takes or returns, on the host too.
        episodes: How many to play.
        seed: Decides their starts.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"rollout takes a policy, such as result.policy, not {policy!r}.")
    episodes, key = check_int("episodes", episodes), jax.random.key(check_int("seed", seed, 0))
    task = loading.playable(policy.spec, make(env))
    envs: stepwise.Envs
    if isinstance(task, HostTask):
        envs = stepwise.simulators(task, episodes)
    else:
        envs = stepwise.Elsewhere(task, min(episodes, _MOST_ENVS), jax.local_devices()[0])
    with contextlib.closing(envs):
        rows = [
            jax.tree.map(np.array, _Steps(now.obs, now.action, now.transition, now.played))
            for now in stepwise.steps(policy, envs, key, episodes)
        ]
    return _by_episode(jax.tree.map(lambda *each: np.stack(each), *rows), episodes)


def _by_episode(steps: _Steps, episodes: int) -> Trajectories:
    """Episodes are numbered by round and environment, so that short ones get no more say."""
    num_envs = steps.round.shape[1]
    numbers = steps.round * num_envs + np.arange(num_envs)
    wanted = numbers < episodes
    if lost := (steps.transition.diverged & wanted).sum():
        warnings.warn(f"The physics diverged in {lost} episodes, which end early.", stacklevel=3)
    times, envs = np.nonzero(steps.transition.valid & wanted)
    order = np.argsort(numbers[times, envs], kind="stable")
    places = times[order], envs[order]
    obs, action, transition, _ = jax.tree.map(lambda a: a[places], steps)

    episode = numbers[places]
    step = np.arange(len(episode)) - np.searchsorted(episode, episode)
    is_last = np.roll(step == 0, -1)
    metrics = {
        name: np.where(step == 0, sums, np.diff(sums, prepend=sums[:1]))
        for name, sums in transition.episode.metrics.items()
    }
    outcome = transition.reward, transition.next_obs, transition.terminated
    truncated = is_last & ~transition.terminated
    return Trajectories(obs, action, *outcome, truncated, episode, step, metrics, episodes)
