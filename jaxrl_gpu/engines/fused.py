"""The engine for environments that are JAX functions."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl_gpu import control, devices, population
from jaxrl_gpu.config import Config
from jaxrl_gpu.engines import programs, stepwise
from jaxrl_gpu.engines.base import Advanced, Engine, WrongKernel
from jaxrl_gpu.envs import Vectorize
from jaxrl_gpu.envs.base import Task
from jaxrl_gpu.envs.episodes import Episodes
from jaxrl_gpu.envs.host.base import HostTask
from jaxrl_gpu.evaluation import Evaluation, note_cuts
from jaxrl_gpu.loop import LoopState, Totals
from jaxrl_gpu.population import Member
from jaxrl_gpu.trees import T, shapes_of, where


class FusedEngine(Engine):
    """Steps the environments and learns in one program."""

    def __init__(
        self, config: Config, task: Task, eval_task: Task | HostTask, updates: int
    ) -> None:
        used = devices.for_training(config.num_devices, config.num_envs)
        mesh = jax.sharding.Mesh(np.array(used), (devices.AXIS,)) if len(used) > 1 else None
        envs = Vectorize(task, config.num_envs // len(used))
        layout = programs.Layout(envs, updates, mesh=mesh, stagger=config.stagger)
        super().__init__(config, layout.spec, eval_task)
        self._layout = layout._replace(
            population=len(self.members) > 1, curriculum=self._curriculum
        )
        self._simulators = None
        if isinstance(eval_task, HostTask):
            self._simulators = stepwise.simulators(eval_task, config.eval_episodes)
        self._place = None if mesh is None else jax.NamedSharding(mesh, jax.P())
        self._programs: dict[str, Future[jax.stages.Compiled]] = {}
        self._device, self._choice = used[0], Episodes.of(task).choice
        self._trials: list[Callable[[], str | None]] = []
        self._refused: Future[bool] | None = None
        self._one_by_one = control.waits_for_the_host(used[0])
        self._placed_agent = jax.device_put(self._agent, self._place)  # or each call would copy it

    @property
    def stepping(self) -> str:
        envs, count = self._layout.envs, self.spec.num_devices
        fused = envs.fused
        if devices.largest([not fused]) == [1] and fused:  # all must run the same program
            self._choice.refuse("another process could not use its kernel")
        return envs.stepping + (f", over {count} devices" if count > 1 else "")

    @contextlib.contextmanager
    def trusting(self) -> Iterator[None]:
        if jax.process_count() > 1:  # all must know that they run the same program
            yield
            return
        choices = {self._choice}
        if self.config.eval_every and isinstance(self.eval_task, Task):
            choices.add(Episodes.of(self.eval_task).choice)
        with contextlib.ExitStack() as stack:
            trials = [stack.enter_context(choice.on_trust(self._device)) for choice in choices]
            self._trials = [trial for trial in trials if trial is not None]
            try:
                yield
            finally:
                self._trials, self._refused = [], None

    def confirm(self) -> None:
        if self._refused is not None and self._refused.result():
            programs.programs_for.cache_clear()
            raise WrongKernel

    def _start(self, step: int) -> LoopState:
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
        self._programs["chunk"].result()
        self._warmed = False
        return self._programs["init"].result()(self._agent, self._seed, self._values)

    def recast(self, members: list[Member]) -> LoopState:
        """After `start`: as many other members take over the programs. Returns their first state."""
        self.members = members
        self._agent, self._seed, self._values = population.stack(self.config.agent, members)
        self._placed_agent = jax.device_put(self._agent, self._place)
        return self._programs["init"].result()(self._agent, self._seed, self._values)

    def merge(self, renewed: np.ndarray, fresh: LoopState, state: LoopState) -> LoopState:
        """`state`, in which the members that are `renewed` start again from `fresh`."""
        return fresh if renewed.all() else _merged(renewed, fresh, state)

    def advance(self, state: LoopState, totals: Totals, updates: int) -> Advanced:
        if self._refused is not None and self._refused.done():
            self.confirm()
        chunk = self._programs["chunk"].result()
        for count in [None] * updates if self._one_by_one else [np.int32(updates)]:
            state, totals = chunk(self._placed_agent, state, totals, count)
        finite = self._programs["finite"].result()(devices.local(state.agent))
        if (trials := self._trials) and self._refused is None:
            self._refused = _in_background(lambda: any(trial() for trial in trials))
        compiled = self.config.eval_every and self._simulators is None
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
            envs = Vectorize(self.eval_task, self.config.eval_episodes)
            self._build("evaluation", self._jitted.evaluation(envs), *args)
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
        assert self._simulators is not None
        played, episodes = [], self.config.eval_episodes
        for k, updates in enumerate(self.split(state.updates)):
            key = programs.evaluation_key(np.uint32(self.members[k].seed), updates)
            policy = jax.device_put(jax.device_get(self.policy(state, k)))
            played.append(stepwise.evaluate(policy, self._simulators, key, episodes))
        return jax.tree.map(lambda *rows: np.stack(rows), *played) if played[1:] else played[0]

    def close(self) -> None:
        if self._simulators is not None:
            self._simulators.close()


_merged = jax.jit(where, donate_argnums=2)


def _in_background(work: Callable[[], T]) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future
