"""The engine for JAX environments: stepping and learning are one compiled program."""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.core.evaluation import Evaluation
from jaxrl_gpu.core.loop import LoopState, Totals
from jaxrl_gpu.engines import devices, environments, programs
from jaxrl_gpu.engines.base import Announce, Engine
from jaxrl_gpu.engines.evaluation import warn_if_cut_off
from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.support import control
from jaxrl_gpu.support.trees import shapes_of


class CompiledEngine(Engine):
    in_one_program = True
    longest_chunk = 2**30

    def __post_init__(self) -> None:
        super().__post_init__()
        mesh = None
        if len(self.devices) > 1:
            mesh = jax.sharding.Mesh(np.array(self.devices), (devices.AXIS,))
            self._sharding = jax.NamedSharding(mesh, jax.P())
        self._layout = programs.Layout(
            envs=Vectorize(self.task, self.config.num_envs // len(self.devices)),
            num_updates=self.spec.num_updates,
            population=len(self.members) > 1,
            mesh=mesh,
            stagger=bool(self.config.stagger),
            curriculum=self.config.curriculum,
        )
        self._eval_envs = environments.for_episodes(self.eval_task, self.config.eval_episodes)
        self._compiles_evaluation = (
            isinstance(self._eval_envs, Vectorize)
            and bool(self.config.eval_every)
            and devices.is_leader()
        )
        self._evaluation: Future[jax.stages.Compiled] | None = None
        self._has_advanced = False
        self._queues_updates = control.waits_for_the_host(self.devices[0])
        self._placed_agent = jax.device_put(self._agent, self._sharding)  # or each call copies it

    def start(self, step: int, announce: Announce = lambda text: None) -> LoopState:
        """Compiles the programs around the environment's kernel while a thread verifies that."""
        envs = self._layout.envs
        if jax.process_count() > 1:  # all must run the same program
            (any_unfused,) = devices.largest([not envs.is_fused()])
            if any_unfused and envs.is_fused():
                envs.choice.refuse("another process could not use its kernel")
        choices = [envs.choice]
        if self._compiles_evaluation and isinstance(self._eval_envs, Vectorize):
            choices.append(self._eval_envs.choice)
        with contextlib.ExitStack() as stack:
            checks = [
                stack.enter_context(choice.checking(self.devices[0]))
                for choice in dict.fromkeys(choices)
            ]
            announce("Compiling the training step")
            self._compile()
            if not all(check.done() for check in checks):
                announce("Checking the environment's kernel against XLA")
            training_kernel_failed, *_ = [check.result() for check in checks]
        if training_kernel_failed:
            announce("Compiling the training step without the kernel")
            programs.programs_for.cache_clear()
            self._compile()
        self.stepping = envs.describe_stepping()
        if len(self.devices) > 1:
            self.stepping += f", over {len(self.devices)} devices"
        return self._init(self._agent, self._seed, self._values)

    def _compile(self) -> None:
        """XLA compiles each program in the background while the next one is traced."""
        self._programs = programs.programs_for(self._layout, jax.tree.structure(self._agent))
        init, state = self._start_compiling(
            self._programs.init, self._agent, self._seed, self._values
        )
        self._totals_shape = self._programs.totals_shape(self._agent, state)
        updates = None if self._queues_updates else np.int32(0)
        chunk, _ = self._start_compiling(
            self._programs.chunk, self._agent, state, self._totals_shape, updates
        )
        # This one reads the process's own copy of the weights, so their shapes have no sharding.
        finite, _ = self._start_compiling(self._programs.finite, shapes_of(state.agent))
        self._chunk, self._init, self._finite = chunk.result(), init.result(), finite.result()

    def _start_compiling(
        self, function: jax.stages.Wrapped, *args: object
    ) -> tuple[Future[jax.stages.Compiled], Any]:
        """The program that a thread is compiling, and the shapes of its results."""
        lowered = function.lower(*args)

        def compile_and_check() -> jax.stages.Compiled:
            compiled = lowered.compile(self._compiler_options)
            self.budget.check_program(compiled)
            return compiled

        pool = ThreadPoolExecutor(1)
        future = pool.submit(compile_and_check)
        pool.shutdown(wait=False)
        return future, lowered.out_info

    def advance(
        self, state: LoopState, totals: Totals, updates: int
    ) -> tuple[LoopState, Totals, np.ndarray]:
        for count in [None] * updates if self._queues_updates else [np.int32(updates)]:
            state, totals = self._chunk(self._placed_agent, state, totals, count)
        finite = self._finite(devices.local(state.agent))
        if self._has_advanced and self._compiles_evaluation:
            self._compile_evaluation(state)  # while the device trains
        self._has_advanced = True
        return state, totals, np.asarray(finite)

    def _compile_evaluation(self, state: LoopState) -> Future[jax.stages.Compiled]:
        if self._evaluation is None:
            self._evaluation, _ = self._start_compiling(
                self._programs.evaluation(self._eval_envs),
                shapes_of(state.policy(self._agent)),
                shapes_of(self._seed),
                shapes_of(state.updates),
            )
        return self._evaluation

    def evaluate(self, state: LoopState) -> list[Evaluation]:
        """In JAX environments, all members are evaluated at once."""
        if not self._compiles_evaluation:
            return super().evaluate(state)
        program = self._compile_evaluation(state).result()
        policies, updates = devices.local(state.policy(self._agent)), devices.local(state.updates)
        evaluations = program(policies, self._seed, updates)
        warn_if_cut_off(evaluations, self._eval_envs)
        return self.split(evaluations)
