"""What a session drives, and its form for environments that are JAX functions."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl_gpu import devices, loop
from jaxrl_gpu.agents import Spec
from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.evaluation import Evaluation
from jaxrl_gpu.loop import LoopState, Totals
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.run import memory, population, programs
from jaxrl_gpu.run.config import Config
from jaxrl_gpu.trees import take


class Engine(abc.ABC):
    """Trains and evaluates a run's members. Building it checks the sizes and compiles nothing.

    In a population of several, every array of the state has a first axis of members.

    Attributes:
        longest_chunk: The most updates that one `advance` may be asked for.
        restorable: Whether the episodes can go on from a checkpoint.
    """

    longest_chunk, restorable = 2**30, True
    _totals: Totals
    _place: Any = None

    def __init__(self, config: Config, spec: Spec) -> None:
        self.config, self.spec = config, spec
        self.members = population.members_of(config.seed, config.num_seeds, config.sweep)
        for member in self.members[:: config.num_seeds]:
            loop.check_agent(config.agent.replace(**member.settings), spec)
        saves_replay = config.save_replay and config.run_dir is not None
        self.budget = memory.Budget(config.agent, spec, len(self.members), saves_replay)
        self.budget.check()
        self._agent, self._seed = population.stack(config.agent, self.members)
        self._options = {"xla_gpu_deterministic_ops": True} if config.deterministic else None

    @property
    @abc.abstractmethod
    def path(self) -> str:
        """How the environments step. Asking compiles their kernels."""

    @abc.abstractmethod
    def start(self, step: int) -> LoopState:
        """Compiles, and returns a first state. `step` is where the run is about to go on from."""

    @abc.abstractmethod
    def advance(
        self, state: LoopState, totals: Totals, updates: int
    ) -> tuple[LoopState, Totals, np.ndarray]:
        """Runs `updates` updates, using `state` up. Also says whose weights are finite."""

    @abc.abstractmethod
    def evaluate(self, state: LoopState) -> Evaluation: ...

    def close(self) -> None:  # noqa: B027
        """Ends what runs beside the programs."""

    def no_totals(self) -> Totals:
        zeros = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), self._totals)
        return jax.device_put(zeros, self._place)

    def split(self, tree: Any) -> list[Any]:
        """Each member's part of replicated arrays, in NumPy."""
        tree, size = jax.device_get(devices.local(tree)), len(self.members)
        return (
            [jax.tree.map(lambda a, k=k: a[k], tree) for k in range(size)] if size > 1 else [tree]
        )

    def policy(self, state: LoopState, member: int = 0) -> Policy:
        """A copy, which outlives the donation of `state`."""
        weights = devices.local(state.agent)
        weights = (
            _member(weights, member)
            if len(self.members) > 1
            else jax.device_put(weights, may_alias=False)
        )
        return Policy(
            self.config.agent.replace(**self.members[member].settings), weights, self.spec
        )

    def transfer(self, state: LoopState, weights: Any) -> LoopState:
        """Starts every member from another run's `weights`."""
        transfer: Any = self.config.agent.transfer
        transfer = jax.vmap(transfer, (0, None)) if len(self.members) > 1 else transfer
        agent = jax.jit(transfer, out_shardings=self._place)(state.agent, jax.device_get(weights))
        return state._replace(agent=agent)


_member = jax.jit(take)


class FusedEngine(Engine):
    """Steps the environments and learns in one program."""

    def __init__(self, config: Config, task: Task, num_updates: int, used: Sequence[Any]) -> None:
        mesh = jax.sharding.Mesh(np.array(used), (devices.AXIS,)) if len(used) > 1 else None
        envs = Vectorize(task, config.num_envs // len(used))
        layout = programs.Layout(envs, num_updates, mesh=mesh, stagger=config.stagger)
        super().__init__(config, layout.spec)
        self._layout = layout._replace(population=len(self.members) > 1)
        self._place = mesh and jax.NamedSharding(mesh, jax.P())
        self._programs: dict[str, Future[Any]] = {}

    @property
    def path(self) -> str:
        count = self.spec.num_devices
        return self._layout.envs.path + (f", over {count} devices" if count > 1 else "")

    def start(self, step: int) -> LoopState:
        """XLA compiles one program while the next is traced."""
        pool, layout = ThreadPoolExecutor(3), self._layout

        def build(name: str, function: Any, *args: Any) -> Any:
            lowered = function.lower(*args)
            self._programs[name] = pool.submit(lowered.compile, self._options)
            return lowered.out_info

        state = build("init", programs.init, layout, self._agent, self._seed)
        self._totals = programs.totals_shape(layout, self._agent, state)
        build("chunk", programs.chunk, layout, self._agent, state, self._totals, np.int32(0))
        if self.config.eval_every and devices.is_leader():
            alone = layout._replace(
                envs=Vectorize(layout.envs.env, self.config.eval_episodes), mesh=None
            )
            args = state.policy(self._agent), self._seed, state.updates
            args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
            build("evaluation", programs.evaluation, alone, *args)
        pool.shutdown(wait=False)
        self._programs["chunk"].result()
        return self._programs["init"].result()(self._agent, self._seed)

    def advance(
        self, state: LoopState, totals: Totals, updates: int
    ) -> tuple[LoopState, Totals, np.ndarray]:
        chunk = self._programs["chunk"].result()
        state, totals, finite = chunk(self._agent, state, totals, np.int32(updates))
        return state, totals, np.atleast_1d(devices.local(finite))

    def evaluate(self, state: LoopState) -> Evaluation:
        args = devices.local((state.policy(self._agent), self._seed, state.updates))
        return self._programs["evaluation"].result()(*args)
