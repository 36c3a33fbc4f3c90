"""The protocol of a host simulator, and `HostVectorize`, which gives one `Vectorize`'s interface."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.episodes import DIVERGED, Episode, Transition
from jaxrl_gpu.errors import TrainingError, UsageError, check_int
from jaxrl_gpu.spaces import Choices, Space
from jaxrl_gpu.support.trees import Action, Obs, Shapes, T

Column = np.ndarray | jax.Array
"""One entry for each environment."""


class SimulatorError(TrainingError):
    """A simulator raised, or its process died."""


class ApiError(SimulatorError, UsageError):
    """A simulator violates its own library's interface."""


class HostStep(NamedTuple):
    """The result of a batch's step, in NumPy or JAX arrays that the simulator will not change later."""

    obs: Obs
    """The observation to act on next."""
    next_obs: Obs
    """The observation that the action led to."""
    reward: Column
    terminated: Column
    truncated: Column
    length: Column
    """How many of the simulator's own steps that took: 0 for a step that only reset it."""
    known: Column | bool = True
    """False where `next_obs` is needed and the simulator did not give it."""
    cut_short: Column | bool = False
    """True where staggering has ended an episode early."""


class Simulator(abc.ABC):
    """A batch of environments that reset themselves."""

    @abc.abstractmethod
    def reset(self, seeds: list[int]) -> Obs:
        """The first observations, given a seed for each environment."""

    @abc.abstractmethod
    def step(self, action: Action) -> HostStep: ...

    def close(self) -> None:  # noqa: B027
        """Frees what the simulator holds."""


@dataclass(frozen=True, eq=False)
class HostTask:
    """What `make` returns for a simulator on the host."""

    name: str
    open: Callable[["HostTask", int], Simulator] = field(repr=False)
    """`open(task, num_envs)` builds a batch."""
    obs_shape: Shapes
    action_space: Space
    episode_length: int | None = None
    action_repeat: int = 1
    fuse: bool = field(default=True, repr=False)
    built: Any = field(default=None, repr=False)
    """A batch that the user built, of which there is only that one."""
    actor_keys: tuple[str, ...] | None = field(default=None, repr=False)
    """The entries of the observation for an actor, where the agents' default is wrong."""
    one_hot: tuple[Choices | None, ...] = field(default=(), repr=False)
    """As in `Spec`, and so is `actuators`."""
    traits: Mapping[str, object] = field(default_factory=dict, repr=False)
    """The result of `traits_of` when it was built."""
    most_envs: int = field(default=2**16, repr=False)
    """The largest batch that can be opened."""
    inner_limit: int | None = field(default=None, repr=False)
    """A time limit that the simulator applies itself, where that is known."""
    can_repeat: bool = field(default=True, repr=False)
    """Whether the adapter applies `action_repeat`."""
    can_stagger: bool = field(default=False, repr=False)
    """Whether the adapter can end an episode early."""
    stagger: bool = field(default=False, repr=False)
    """Whether a new batch staggers its first episodes."""
    bare: Callable[[Any], Any] | None = field(default=None, repr=False)
    """Removes the action mask that the adapter has added to an observation."""
    older_inputs: bool = field(default=False, repr=False)
    """As in `Spec`. Observations then have no such mask, and floats for integers."""
    actuators: tuple[str, ...] = field(default=(), repr=False)
    source: object = field(default=None, repr=False)
    options: Mapping[str, object] = field(default_factory=dict, repr=False)

    on_host, default_num_envs, period = True, 8, None

    @property
    def num_envs(self) -> int | None:
        """The size of the batch that the user built, if there is one."""
        return None if self.built is None else getattr(self.built, "unwrapped", self.built).num_envs

    @property
    def time_limit(self) -> int | None:
        """The shorter of `episode_length` and the simulator's own limit."""
        return min(filter(None, (self.episode_length, self.inner_limit)), default=None)

    def with_older_inputs(self, one_hot: tuple[Choices | None, ...]) -> Self:
        if self.older_inputs:
            return self
        shapes = jax.eval_shape(self.as_older, self.obs_shape)
        return replace(self, obs_shape=shapes, one_hot=one_hot, older_inputs=True)

    def as_older(self, obs: Obs) -> Obs:
        obs = obs if self.bare is None else self.bare(obs)
        return jax.tree.map(lambda a: a.astype(np.float32) if a.dtype == np.int32 else a, obs)


AnyTask = Task | HostTask


class HostVectorize:
    """The interface of `Vectorize` over a simulator. Its state is the episodes' sums.

    Keys are given as raw key data, in NumPy. The simulator is built by the first `reset`.
    """

    restorable = False

    def __init__(self, task: HostTask, num_envs: int) -> None:
        if task.built is None:
            check_int(f"num_envs for {task.name}", num_envs, most=task.most_envs)
        elif task.num_envs != num_envs:
            raise UsageError(f"num_envs is {num_envs}, but {task.name} has {task.num_envs}.")
        elif task.episode_length or task.action_repeat > 1:
            raise UsageError(f"{task.name} is already built: set its time limit and repeat in it.")
        if task.action_repeat > 1 and not task.can_repeat:
            raise UsageError(f"{task.name} repeats actions itself. Use its option frame_skip.")
        self.env, self.num_envs = task, num_envs
        self.values: dict[str, Any] = {}
        self.obs_shape, self.action_space = task.obs_shape, task.action_space
        self._simulator: Simulator | None = None

    def describe_stepping(self) -> str:
        return "simulator on the host"

    def reset(
        self, key: np.ndarray, step: int | None = None, stagger: bool = False
    ) -> tuple[Episode, Obs]:
        """Returns `(state, obs)`. A resumed run passes its `step`, so as to get new episodes."""
        entropy = key.tolist() + ([] if step is None else [*divmod(step, 2**32)])
        # Simulators count up from one seed, so seeds 0 and 1 would share all streams except one.
        seeds = np.random.SeedSequence(entropy).generate_state(self.num_envs) >> 1
        with self._simulator_errors():
            task = replace(self.env, stagger=stagger)
            self._simulator = self._simulator or task.open(task, self.num_envs)
            obs = self._simulator.reset(seeds.tolist())
        obs = self.env.as_older(obs) if self.env.older_inputs else obs
        zeros: Any = np.zeros(self.num_envs, np.int32)
        return Episode(zeros.astype(np.float32), zeros, {}), finite_rows(jnp, obs)[1]

    def step(self, key: object, episode: Episode, action: Action) -> tuple[Episode, Transition]:
        assert self._simulator is not None
        with self._simulator_errors():
            step = self._simulator.step(action)
        if self.env.older_inputs:
            obs, next_obs = map(self.env.as_older, (step.obs, step.next_obs))
            step = step._replace(obs=obs, next_obs=next_obs)
        if isinstance(step.reward, np.ndarray):
            return _account(np, episode, step)
        return _account_on_device(episode, step)

    def close(self) -> None:
        simulator, self._simulator = self._simulator, None
        if simulator is not None:
            with contextlib.suppress(Exception):
                simulator.close()

    @contextlib.contextmanager
    def _simulator_errors(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            raise ApiError(f"{self.env.name}: {error}") from error
        except Exception as error:
            lost = isinstance(error, EOFError | ConnectionError)
            if lost and getattr(self._simulator, "has_workers", False):
                raise SimulatorError(f"A worker process of {self.env.name} died.") from error
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            raise SimulatorError(f"The simulator {self.env.name} raised {cause}.") from error


def finite_rows(xp: ModuleType, tree: T) -> tuple[jax.Array, T]:
    """Which rows are finite, and `tree` with zeros in place of the values that are not."""
    leaves, structure = jax.tree.flatten(tree)
    rows = xp.ones(len(leaves[0]), bool)
    for k, leaf in enumerate(leaves):
        if leaf.dtype.kind == "f":
            finite = abs(leaf) < DIVERGED
            if xp is not np or not finite.all():
                rows = rows & finite.reshape(len(leaf), -1).all(1)
                leaves[k] = xp.where(finite, leaf, 0)
    return rows, jax.tree.unflatten(structure, leaves)


def _account(xp: Any, episode: Episode, step: Any) -> tuple[Episode, Transition]:
    """Adds a `HostStep` to the episodes' sums, in NumPy or in JAX."""
    finite, (next_obs, reward) = finite_rows(xp, (step.next_obs, step.reward))
    valid = finite & step.known & (step.length > 0)
    terminated = step.terminated & valid
    total = xp.where(step.cut_short, np.float32("nan"), episode.reward + reward * finite)
    transition = Transition(
        obs=next_obs if step.obs is step.next_obs else finite_rows(xp, step.obs)[1],
        next_obs=next_obs,
        reward=reward,
        terminated=terminated,
        truncated=(step.truncated | ~valid) & ~terminated,
        valid=valid,
        episode=Episode(total, episode.length + step.length, {}),
        diverged=~finite,
    )
    running = ~transition.done
    return Episode(xp.where(running, total, 0), transition.episode.length * running, {}), transition


_account_on_device = jax.jit(functools.partial(_account, jnp))
