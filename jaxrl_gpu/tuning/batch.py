"""Trials train in batches, as one population, a quarter of their budget at a time."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Generator, Sequence
from typing import Any

from jaxrl_gpu.config import Config
from jaxrl_gpu.core import population
from jaxrl_gpu.errors import NotFinite
from jaxrl_gpu.training.progress import Monitor
from jaxrl_gpu.training.resolve import Run, resolve
from jaxrl_gpu.training.session import MemberFailed, Session
from jaxrl_gpu.training.train import open_session
from jaxrl_gpu.tuning.space import Hyperparameters

QUARTERS = 4
"""A trial's budget is divided into this many parts, and it is evaluated after each."""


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
