"""The engine for environments that are JAX functions."""

import concurrent.futures
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.config import Config
from jaxrl_gpu.core import population
from jaxrl_gpu.core.evaluation import Evaluation, note_cuts
from jaxrl_gpu.core.loop import LoopState, Totals
from jaxrl_gpu.core.population import Member
from jaxrl_gpu.engines import devices, programs, stepwise
from jaxrl_gpu.engines.base import Advanced, Engine, Stage
from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.host.base import HostTask, HostVectorize
from jaxrl_gpu.support import control
from jaxrl_gpu.support.trees import T, shapes_of


class CompiledEngine(Engine):
    """Steps the environments and learns in one program."""

    def __init__(
        self, config: Config, task: Task, eval_task: Task | HostTask, updates: int
    ) -> None:
        used = devices.for_training(config.num_devices, config.num_envs)
        mesh = jax.sharding.Mesh(np.array(used), (devices.AXIS,)) if len(used) > 1 else None
        envs = Vectorize(task, config.num_envs // len(used))
        layout = programs.Layout(envs, updates, mesh=mesh, stagger=bool(config.stagger))
        super().__init__(config, layout.spec, eval_task)
        self._layout = layout._replace(
            population=len(self.members) > 1, curriculum=self._curriculum
        )
        self._eval_envs: HostVectorize | Vectorize
        if isinstance(eval_task, HostTask):
            self._eval_envs = stepwise.simulators(eval_task, config.eval_episodes)
        else:
            self._eval_envs = Vectorize(eval_task, config.eval_episodes)
        self._place = None if mesh is None else jax.NamedSharding(mesh, jax.P())
        self._programs: dict[str, Future[jax.stages.Compiled]] = {}
        self._device = used[0]
        self._one_by_one = control.waits_for_the_host(used[0])
        self._placed_agent = jax.device_put(self._agent, self._place)  # or each call would copy it

    @property
    def stepping(self) -> str:
        envs, count = self._layout.envs, self.spec.num_devices
        return envs.stepping + (f", over {count} devices" if count > 1 else "")

    def _start(self, step: int, stage: Stage) -> LoopState:
        """The programs are compiled around a kernel while that is still being checked."""
        envs = self._layout.envs
        if jax.process_count() > 1 and devices.largest([not envs.fused]) == [1] and envs.fused:
            envs.choice.refuse("another process could not use its kernel")  # all must run the same
        choices = [envs.choice]
        evaluates = self.config.eval_every and devices.is_leader()
        if evaluates and isinstance(self._eval_envs, Vectorize):
            choices.append(self._eval_envs.choice)
        with contextlib.ExitStack() as stack:
            checks = [stack.enter_context(c.checking(self._device)) for c in dict.fromkeys(choices)]
            stage("Compiling the training step")
            self._compile()
            if not all(check.done() for check in checks):
                stage("Checking the environment's kernel against XLA")
            failed, *_ = [check.result() for check in checks]
        if failed:
            stage("Compiling the training step without the kernel")
            programs.programs_for.cache_clear()
            self._compile()
        self._programs["chunk"].result()
        self._warmed = False
        return self._programs["init"].result()(self._agent, self._seed, self._values)

    def _compile(self) -> None:
        """XLA compiles one program while the next is traced.

        It would be quicker without optimisation, but would then train half as fast.
        """
        self._jitted = jitted = programs.programs_for(self._layout, jax.tree.structure(self._agent))
        self._programs.clear()
        state = self._build("init", jitted.init, self._agent, self._seed, self._values)
        self._totals = jitted.totals_shape(self._agent, state)
        count = None if self._one_by_one else np.int32(0)
        self._build("chunk", jitted.chunk, self._agent, state, self._totals, count)
        # It reads this process's copy of the weights, so their shapes have no placement.
        self._build("finite", jitted.finite, shapes_of(state.agent))
        concurrent.futures.wait(self._programs.values())

    def recast(self, members: list[Member]) -> LoopState:
        """After `start`: as many other members take over the programs. Returns their first state."""
        self.members = members
        self._agent, self._seed, self._values = population.stack(self.config.agent, members)
        self._placed_agent = jax.device_put(self._agent, self._place)
        return self._programs["init"].result()(self._agent, self._seed, self._values)

    def advance(self, state: LoopState, totals: Totals, updates: int) -> Advanced:
        chunk = self._programs["chunk"].result()
        for count in [None] * updates if self._one_by_one else [np.int32(updates)]:
            state, totals = chunk(self._placed_agent, state, totals, count)
        finite = self._programs["finite"].result()(devices.local(state.agent))
        compiled = self.config.eval_every and isinstance(self._eval_envs, Vectorize)
        if self._warmed and compiled and devices.is_leader():
            self._evaluation(state)  # traced and compiled while the device trains
        self._warmed = True
        return state, totals, np.asarray(finite)

    def _build(self, name: str, function: jax.stages.Wrapped, *args: object) -> Any:
        """Starts to compile a program, and returns the shapes of its results."""
        lowered = function.lower(*args)

        def compile_() -> jax.stages.Compiled:
            compiled = lowered.compile(self._options)
            self.budget.check_program(compiled)
            return compiled

        self._programs[name] = _in_background(compile_)
        return lowered.out_info

    def _evaluation(self, state: LoopState) -> Future[jax.stages.Compiled]:
        if "evaluation" not in self._programs:
            args = shapes_of((state.policy(self._agent), self._seed, state.updates))
            self._build("evaluation", self._jitted.evaluation(self._eval_envs), *args)
        return self._programs["evaluation"]

    def evaluate(self, state: LoopState) -> Evaluation:
        if isinstance(self.eval_task, HostTask):
            return self._evaluate_on_host(state)
        args = devices.local((state.policy(self._agent), self._seed, state.updates))
        played = self._evaluation(state).result()(*args)
        note_cuts(played, self.eval_task)
        return played

    def _evaluate_on_host(self, state: LoopState) -> Evaluation:
        """One member after another."""
        assert isinstance(self._eval_envs, HostVectorize)
        played, episodes = [], self.config.eval_episodes
        for k, updates in enumerate(self.split(state.updates)):
            key = programs.evaluation_key(np.uint32(self.members[k].seed), updates)
            policy = jax.device_put(jax.device_get(self.policy(state, k)))
            played.append(stepwise.evaluate(policy, self._eval_envs, key, episodes))
        return jax.tree.map(lambda *rows: np.stack(rows), *played) if played[1:] else played[0]

    def close(self) -> None:
        if isinstance(self._eval_envs, HostVectorize):
            self._eval_envs.close()


def _in_background(work: Callable[[], T]) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future
