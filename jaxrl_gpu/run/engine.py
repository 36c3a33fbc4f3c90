"""The compiled programs of a run. This is the one place that applies `jit` and donation."""

from __future__ import annotations

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_gpu import loop
from jaxrl_gpu.agents import Agent, Spec
from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.evaluation import Evaluation, evaluate
from jaxrl_gpu.loop import LoopState, Totals
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.run import memory
from jaxrl_gpu.run.config import Config
from jaxrl_gpu.trees import all_finite

_EVALUATION_STREAM = 2**32 - 1
"""Folded into the seed. Training splits the same key, which yields the streams from 0 up."""


class Layout(NamedTuple):
    """All that fixes the programs besides the agent's sizes. Equal layouts share them."""

    envs: Vectorize
    num_updates: int


@functools.partial(jax.jit, static_argnums=0)
def _init(layout: Layout, agent: Agent, seed: jax.Array) -> LoopState:
    return loop.init(agent, layout.envs, jax.random.key(seed), layout.num_updates)


@functools.partial(jax.jit, static_argnums=0)
def _step(layout: Layout, agent: Agent, state: LoopState) -> tuple[LoopState, Totals]:
    return loop.train_step(agent, layout.envs, state)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _chunk(
    layout: Layout, agent: Agent, state: LoopState, totals: Totals, updates: jax.Array
) -> tuple[LoopState, Totals, jax.Array]:
    """The count is a value, so chunks of any length share one program and one order of sums."""

    def step(_: jax.Array, before: tuple[LoopState, Totals]) -> tuple[LoopState, Totals]:
        state, added = _step(layout, agent, before[0])
        return state, jax.tree.map(jnp.add, before[1], added)

    state, totals = jax.lax.fori_loop(0, updates, step, (state, totals))
    return state, totals, all_finite(state.agent)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(envs: Vectorize, policy: Policy, seed: jax.Array, updates: jax.Array) -> Evaluation:
    stream = jax.random.fold_in(jax.random.key(seed), np.uint32(_EVALUATION_STREAM))
    return evaluate(policy, envs, jax.random.fold_in(stream, updates))


class Engine:
    """Drives an agent on environments that are JAX functions.

    Building it checks the sizes and compiles nothing.
    """

    def __init__(self, config: Config, task: Task, num_updates: int) -> None:
        self._envs = Vectorize(task, config.num_envs)
        self._layout = Layout(self._envs, num_updates)
        self._eval_envs = Vectorize(task, config.eval_episodes) if config.eval_every else None
        self.spec = Spec(self._envs.obs_shape, task.action_space, config.num_envs, num_updates)
        loop.check_agent(config.agent, self.spec)
        memory.check(config.agent, self.spec)
        self._settings, self._seed = config.agent, np.uint32(config.seed)
        self._agent = jax.tree.map(np.float32, config.agent)
        self._programs: dict[str, Future[Any]] = {}

    @property
    def path(self) -> str:
        """How the environments step. Asking compiles their kernels."""
        return self._envs.path

    def start(self) -> LoopState:
        """Compiles, and returns the first state. XLA compiles one program while the next is traced."""
        pool = ThreadPoolExecutor(3)

        def build(name: str, function: Any, *args: Any) -> Any:
            lowered = function.lower(*args)
            self._programs[name] = pool.submit(lowered.compile)
            return lowered.out_info

        state = build("init", _init, self._layout, self._agent, self._seed)
        self._totals = _step.eval_shape(self._layout, self._agent, state)[1]
        build("chunk", _chunk, self._layout, self._agent, state, self._totals, np.int32(0))
        if self._eval_envs is not None:
            args = state.policy(self._agent), self._seed, state.updates
            build("evaluate", _evaluate, self._eval_envs, *args)
        pool.shutdown(wait=False)
        self._programs["chunk"].result()
        return self._programs["init"].result()(self._agent, self._seed)

    def no_totals(self) -> Totals:
        return jax.device_put(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), self._totals))

    def advance(
        self, state: LoopState, totals: Totals, updates: int
    ) -> tuple[LoopState, Totals, bool]:
        """Runs `updates` updates, using `state` up. Also says whether the weights are finite."""
        chunk = self._programs["chunk"].result()
        state, totals, finite = chunk(self._agent, state, totals, np.int32(updates))
        return state, totals, bool(finite)

    def evaluate(self, state: LoopState) -> Evaluation:
        program = self._programs["evaluate"].result()
        return jax.device_get(program(state.policy(self._agent), self._seed, state.updates))

    def policy(self, state: LoopState) -> Policy:
        """A copy, which outlives the donation of `state`."""
        return Policy(self._settings, jax.device_put(state.agent, may_alias=False), self.spec)
