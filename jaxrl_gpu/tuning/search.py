"""The search: trials train in batches, as one population, a quarter of their budget at a time."""

import contextlib
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.config import Config, checked
from jaxrl_gpu.core import population
from jaxrl_gpu.core.loop import check_settings
from jaxrl_gpu.errors import NotFinite, OutOfMemory, TooLarge, UsageError, check_int
from jaxrl_gpu.training.progress import Monitor
from jaxrl_gpu.training.resolve import Run, resolve
from jaxrl_gpu.training.session import MemberFailed, Session
from jaxrl_gpu.training.train import open_session
from jaxrl_gpu.tuning.space import Dimension, Hyperparameters, Interval, applied
from jaxrl_gpu.tuning.study import QUARTERS, Study, Trial

_TOGETHER_ON_A_CPU, _TOGETHER_ELSEWHERE = 1, 16
"""A trial's seeds already fill a few cores, and one that trains alone saves time when it is pruned."""
_FEWEST_DRAWS = 6
"""Sizes and choices are drawn at least so often in a study, and twice for each choice."""
_MOST_UNEQUAL = 0.05
"""The share by which rounding to whole updates may move a trial's steps from the common budget."""


class Search:
    """Trials that change `config`, up to `together` in a batch. Building one only checks the settings."""

    def __init__(self, config: Config, space: Sequence[Dimension], together: int | None) -> None:
        for name, values in checked(config).sweep.items():
            # An earlier study's winner holds an environment's value as a sweep of one point.
            if len(values) > 1 or not name.lower().startswith(population.OF_ENV):
                raise UsageError(f"tune cannot run a sweep. Use --search.{name}, or one value.")
        floats = {each.name: each.extremes[0] for each in space if each.traced}
        run = resolve_trial(applied(checked(config), floats).replace(num_seeds=1))
        for each in space:
            for value in each.extremes:
                agent = checked(applied(run.config, {each.name: value})).agent
                check_settings(agent)
                if each.traced:  # whether a size fits may depend on the others that are drawn
                    agent.check(run.spec)
        self.config, self.space = checked(config).replace(num_envs=run.config.num_envs), space
        self.record, self._in_one_program = run.record, run.engine_type.in_one_program
        default = _TOGETHER_ON_A_CPU if jax.default_backend() == "cpu" else _TOGETHER_ELSEWHERE
        self._together = default if together is None else check_int("together", together)
        self._budget = self._common_budget()
        self._resolved: tuple[object, Run] | None = None

    def config_of(self, hyperparameters: Hyperparameters) -> Config:
        """A trial's config, with the nearest budget to the common one that divides into quarters."""
        config = applied(self.config, hyperparameters)
        unit = _unit(config)
        return config.replace(total_steps=max(round(self._budget / unit), 1) * unit)

    def _common_budget(self) -> int:
        """A trial with larger updates must not win by the steps that rounding up would give it."""
        sizes, units = self._sizes, self._units()
        budget = math.ceil(self.config.total_steps / max(units)) * max(units)
        errors = [abs(round(budget / unit) * unit - budget) for unit in units]
        if any(isinstance(each.values, Interval) for each in sizes):
            errors.append(max(units) // 2)
        if max(errors) > _MOST_UNEQUAL * budget:
            raise UsageError(
                f"total_steps is too small to give every {' and '.join(d.name for d in sizes)} the "
                f"same budget. Raise it to {round(max(units) / 2 / _MOST_UNEQUAL):,}, or search "
                "among powers of two."
            )
        return budget

    def check_older_budgets(self) -> None:
        """A study of format 2 rounded each trial's budget up by the size of its own update."""
        least = min(math.ceil(self.config.total_steps / unit) * unit for unit in self._units())
        if least < (1 - _MOST_UNEQUAL) * self._budget:
            raise UsageError(
                f"This study gave its trials from {least:,} to {self._budget:,} steps, by their "
                "sizes, so they cannot be ranked. Start a new study, which gives all one budget."
            )

    @property
    def _sizes(self) -> list[Dimension]:
        """The dimensions that decide the steps of an update."""
        return [each for each in self.space if each.name in ("num_envs", "rollout_length")]

    def _units(self) -> list[int]:
        """The `_unit` of the untuned config, and of each combination of the sizes' extremes."""
        extremes = ([(each.name, value) for value in each.extremes] for each in self._sizes)
        corners = [(), *itertools.product(*extremes)]
        return [_unit(applied(self.config, dict(corner))) for corner in corners]

    def split_seeds(self, config: Config) -> list[Config]:
        """One population, or for environments outside the agent's program, one run for each seed."""
        if self._in_one_program:
            return [config]
        return [
            config.replace(seed=seed, num_seeds=1, run_dir=f"{config.run_dir}-seed-{seed}")
            for seed in population.seeds_from(config.seed, config.num_seeds)
        ]

    def run(self, study: Study, trials: int, show: Callable[[], None], monitor: Monitor) -> None:
        """Trains until that many trials have ended or none is left, and calls `show` as they end."""
        size = min(self._together, self._largest_batch(trials))
        while batch := study.ask(min(size, trials - len(study.ended()))):
            try:
                self._train(study, batch, show)
            except (UsageError, OutOfMemory) as error:
                if isinstance(error, TooLarge | OutOfMemory) and len(batch) > 1:
                    size = len(batch) // 2
                    monitor.stage(f"{len(batch)} trials do not fit in memory. Trying {size}")
                else:  # sizes that are incompatible
                    study.fail(batch[0], str(error))
                    show()
                study.requeue()

    def _largest_batch(self, trials: int) -> int:
        """The most trials that may share one draw of the sizes and choices."""
        if not self._in_one_program or not any(each.traced for each in self.space):
            return 1
        untraced = [len(each.extremes) for each in self.space if not each.traced]
        return max(trials // max(_FEWEST_DRAWS, 2 * max(untraced)), 1) if untraced else trials

    def _train(self, study: Study, trials: list[Trial], show: Callable[[], None]) -> None:
        """Trains a batch until each of its trials has finished or was pruned."""
        running = dict(enumerate(trials))
        with contextlib.closing(train_by_quarters(self._runs(trials))) as quarters:
            for quarter, returns in enumerate(quarters, 1):
                by_trial = np.reshape(returns, (len(trials), -1))
                scores = study.scores(by_trial)
                # The best first: the pruner judges each against those that it has seen so far.
                for k in sorted(running, key=lambda k: -scores[k]):
                    if not study.report(running[k], quarter, scores[k], by_trial[k]):
                        del running[k]
                show()
                if not running:
                    return

    def _runs(self, trials: list[Trial]) -> list[Run]:
        """A batch's runs. The last one's programs serve again if only floats have changed."""
        traced = [each.name for each in self.space if each.traced]
        floats = [{name: trial.hyperparameters[name] for name in traced} for trial in trials]
        shared = {k: v for k, v in trials[0].hyperparameters.items() if k not in traced}
        seeds = population.seeds_from(self.config.seed, self.config.num_seeds)
        if self._resolved is None or self._resolved[0] != (shared, len(trials)):
            size = len(trials) * len(seeds) if self._in_one_program else 1
            config = self.config_of(trials[0].hyperparameters).replace(num_seeds=size)
            self._resolved = (shared, len(trials)), resolve_trial(config)
        _, run = self._resolved
        groups = [seeds] if self._in_one_program else [[seed] for seed in seeds]
        return [with_members(run, floats, group) for group in groups]


def _unit(config: Config) -> int:
    """The steps of one update in every quarter."""
    return QUARTERS * config.steps_per_update


def resolve_trial(config: Config) -> Run:
    """A run that writes nothing, and that logs and evaluates after each quarter."""
    quarter = math.ceil(config.total_steps / QUARTERS)
    return resolve(config.replace(run_dir=None, wandb=None, log_every=quarter, eval_every=quarter))


def with_members(run: Run, trials: Sequence[Hyperparameters], seeds: Sequence[int]) -> Run:
    """`run` with each of the seeds of each trial as a member. It needs no new compilation."""
    members, names = [], [name.removeprefix(population.OF_ENV) for name in run.config.sweep]
    for floats in trials:
        values: Any = {name: value for (name, (value,)) in run.config.sweep.items()}
        values |= {population.swept_name(k, run.config.agent, names): v for k, v in floats.items()}
        members += [population.Member(seed, values) for seed in seeds]
    return dataclasses.replace(run, members=members)


def train_by_quarters(runs: Sequence[Run]) -> Generator[list[float], None, None]:
    """After each quarter, the evaluation returns of all runs' members. A failed one has -∞."""
    with contextlib.ExitStack() as stack:
        opening = (open_session(run, Monitor(), started=time.monotonic()) for run in runs)
        sessions = list(map(stack.enter_context, opening))
        for quarter in range(1, QUARTERS + 1):
            yield [value for session in sessions for value in _train_to(session, quarter)]


def _train_to(session: Session, quarter: int) -> list[float]:
    size, returns = len(session.run.members), {}
    if len(session.failed) < size:
        try:
            with warnings.catch_warnings(action="ignore", category=MemberFailed):
                session.train(until=session.total_steps * quarter // QUARTERS)
            returns = population.last_returns(session.log.history)
        except NotFinite:
            session.failed = set(range(size))
    return [returns.get(k, -math.inf) for k in range(size)]
