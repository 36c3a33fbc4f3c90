"""What an engine is: the part of a run that trains and evaluates."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.agents.checker import check_agent
from jaxrl_gpu.config import Config
from jaxrl_gpu.core import population
from jaxrl_gpu.core.evaluation import Evaluation, check_playable
from jaxrl_gpu.core.loop import LoopState, Totals
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.engines import devices
from jaxrl_gpu.engines.budget import Budget
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.errors import UsageError
from jaxrl_gpu.support import diagnostics
from jaxrl_gpu.support.trees import T, take, unstack

Advanced = tuple[LoopState, Totals, np.ndarray]
Stage = Callable[[str], None]

_CHUNK_SECONDS = 0.5
"""The host takes over this often, to show progress and to notice a signal."""


class Engine(abc.ABC):
    """Trains and evaluates a run's members. Building it checks the sizes and compiles nothing.

    In a population of several, every array of the state has a first axis of members.

    Attributes:
        eval_task: What it evaluates on, which may be what it trains on.
        longest_chunk: The most updates that one `advance` may be asked for.
        restorable: Whether the episodes can go on from a checkpoint.
        in_one_program: Whether the environments step inside the agent's program.
    """

    longest_chunk, restorable, in_one_program = 2**30, True, True
    _totals: Totals
    _place: jax.sharding.Sharding | None = None

    def __init__(self, config: Config, spec: Spec, eval_task: Task | HostTask) -> None:
        check_playable(spec, eval_task)
        self.config, self.spec, self.eval_task = config, spec, eval_task
        # As a new function, or a program of an earlier run would keep what it closed over then.
        self._curriculum = config.curriculum and functools.partial(config.curriculum)
        self.members = population.members_of(config.seed, config.num_seeds, config.sweep)
        saves_replay = config.save_replay and config.run_dir is not None
        with _naming_spaces(config.agent, spec):
            for member in self.members[:: config.num_seeds]:
                config.agent.replace(**member.agent_settings).check(spec)
            with self._diagnosing(), diagnostics.explained("The agent's network"):
                self.budget = Budget(config.agent, spec, len(self.members), saves_replay)
        self.budget.check()
        self._agent, self._seed, self._values = population.stack(config.agent, self.members)
        self._options: dict[str, str | bool] = {}
        if config.deterministic:
            self._options["xla_gpu_deterministic_ops"] = True
        if jax.process_count() > 1:
            # Processes that share out XLA's autotuning wait for one that found the program in a cache.
            self._options["xla_gpu_shard_autotuning"] = False

    @property
    @abc.abstractmethod
    def stepping(self) -> str:
        """How the environments step, once `start` has decided that."""

    def start(self, step: int, stage: Stage = lambda text: None) -> LoopState:
        """Compiles, checks the kernels, and returns a first state.

        Args:
            step: Where the run is about to go on from.
            stage: Is told of each thing that takes a while.
        """
        with _naming_spaces(self.config.agent, self.spec), self._diagnosing():
            return self._start(step, stage)

    @abc.abstractmethod
    def _start(self, step: int, stage: Stage) -> LoopState: ...

    @contextlib.contextmanager
    def _diagnosing(self) -> Iterator[None]:
        """If tracing fails, a user's own agent is rehearsed for a plainer message.

        Doing that first would trace every sound agent twice.
        """
        try:
            yield
        except Exception:
            if diagnostics.is_users(type(self.config.agent).__module__):
                check_agent(self.config.agent, self.spec, self.in_one_program)
            raise

    @abc.abstractmethod
    def advance(self, state: LoopState, totals: Totals, updates: int) -> Advanced:
        """Runs `updates` updates, using `state` up. Also says whose weights are finite."""

    @abc.abstractmethod
    def evaluate(self, state: LoopState) -> Evaluation: ...

    def close(self) -> None:  # noqa: B027
        """Ends what runs beside the programs."""

    def next_pace(self, pace: int, updates: int, seconds: float) -> int:
        """How many updates the next chunk may have, after one of `updates` at that `pace`."""
        fitting = int(updates * _CHUNK_SECONDS / seconds)
        return max(1, min(8 * pace, fitting, self.longest_chunk))

    def no_totals(self) -> Totals:
        zeros = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), self._totals)
        return jax.device_put(zeros, self._place)

    def split(self, tree: T) -> list[T]:
        """Each member's part of replicated arrays, in NumPy."""
        tree, size = jax.device_get(devices.local(tree)), len(self.members)
        return [tree] if size == 1 else unstack(tree, size)

    def policy(self, state: LoopState, member: int = 0) -> Policy:
        """A copy, which outlives the donation of `state`."""
        weights = devices.local(state.agent)
        if len(self.members) > 1:
            weights = _member(weights, member)
        else:
            weights = jax.device_put(weights, may_alias=False)
        agent = self.config.agent.replace(**self.members[member].agent_settings)
        return Policy(agent, weights, self.spec)

    def transfer(self, state: LoopState, weights: object) -> LoopState:
        """Starts every member from another run's `weights`, or from their actor."""
        agent = self.config.agent
        transfer: Callable[..., object] = agent.transfer
        if self.config.init_actor_only:
            transfer = agent.transfer_actor  # type: ignore[attr-defined]
        transfer = jax.vmap(transfer, (0, None)) if len(self.members) > 1 else transfer
        transfer = jax.jit(transfer, out_shardings=self._place, compiler_options=self._options)
        return state._replace(agent=transfer(state.agent, jax.device_get(weights)))


_member = jax.jit(take)


@contextlib.contextmanager
def _naming_spaces(agent: Agent, spec: Spec) -> Iterator[None]:
    """An agent that was written for one kind of space asks another for what that lacks."""
    try:
        yield
    except (AttributeError, UsageError) as raised:
        error = raised.__cause__ if isinstance(raised, UsageError) else raised
        if not isinstance(error, AttributeError) or error.obj is not spec.action_space:
            raise
        raise UsageError(
            f"{type(agent).__name__} cannot act in {error.obj}, which has no '{error.name}'. Use "
            "PPO, which takes every space."
        ) from error
