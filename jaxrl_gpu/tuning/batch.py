"""Trials train in batches, as one population, a quarter of their budget at a time."""

import abc
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_gpu.config import Config
from jaxrl_gpu.core.loop import LoopState
from jaxrl_gpu.core.population import Member, seeds_from
from jaxrl_gpu.engines.base import Engine
from jaxrl_gpu.engines.compiled import CompiledEngine
from jaxrl_gpu.storage import loading
from jaxrl_gpu.support import statistics
from jaxrl_gpu.training import metrics
from jaxrl_gpu.training.progress import Monitor
from jaxrl_gpu.training.request import Request
from jaxrl_gpu.training.resolve import Launch, launch
from jaxrl_gpu.tuning.space import Hyperparameters, applied

LEGS = 4
"""A trial's budget is divided into this many parts, and it is evaluated after each."""


class Batch(abc.ABC):
    """Trains trials that share every setting but floats. Each has the seeds that `config` has."""

    @abc.abstractmethod
    def start(self, trials: Sequence[Hyperparameters]) -> None:
        """Begins trials with those floats. It may be called again, for as many others."""

    @abc.abstractmethod
    def run_leg(self) -> list[float]:
        """Each trial's score after it: the interquartile mean over seeds, or -∞ if any has failed."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Population(Batch):
    """All seeds of all trials are the members of one program."""

    def __init__(self, config: Config, trials: Sequence[Hyperparameters]) -> None:
        self._config, self._seeds = config, seeds_from(config.seed, config.num_seeds)
        members = len(trials) * config.num_seeds
        engine = launched(applied(config, trials[0]).replace(num_seeds=members)).engine
        assert isinstance(engine, CompiledEngine)
        self._engine, self._weights = engine, _first_weights(engine)
        self._state: LoopState | None = None
        with engine.budget.explaining():
            engine.start(0)

    def start(self, trials: Sequence[Hyperparameters]) -> None:
        engine, members, self._state = self._engine, [], None
        for floats in trials:
            # The engine has the environment's own spelling of its values' names, in the same order.
            sweep = applied(self._config, floats).sweep
            settings: Any = {k: v for k, v in floats.items() if k not in sweep}
            settings |= {k: v for k, (v,) in zip(engine.config.sweep, sweep.values(), strict=True)}
            members += [Member(seed, settings) for seed in self._seeds]
        fresh = engine.recast(members)
        self._state = fresh if self._weights is None else engine.transfer(fresh, self._weights)

    def run_leg(self) -> list[float]:
        assert self._state is not None
        self._state, returns = _leg(self._engine, self._state)
        return [_score(own) for own in np.reshape(returns, (-1, len(self._seeds)))]

    def close(self) -> None:
        self._state = None
        self._engine.close()


class InTurn(Batch):
    """For environments outside the agent's program: one trial, and one seed after another."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._engines: list[Engine] = []
        self._states: list[LoopState] = []

    def start(self, trials: Sequence[Hyperparameters]) -> None:
        self.close()
        config = applied(self._config, trials[0])
        for seed in seeds_from(config.seed, config.num_seeds):
            engine = launched(config.replace(seed=seed, num_seeds=1)).engine
            self._engines.append(engine)
            state, weights = engine.start(0), _first_weights(engine)
            self._states.append(state if weights is None else engine.transfer(state, weights))

    def run_leg(self) -> list[float]:
        returns = []
        for k, engine in enumerate(self._engines):
            self._states[k], own = _leg(engine, self._states[k])
            returns += own
        return [_score(returns)]

    def close(self) -> None:
        for engine in self._engines:
            engine.close()
        self._engines, self._states = [], []


def launched(config: Config) -> Launch:
    """It writes nothing, and evaluates only when it is asked."""
    config = config.replace(run_dir=None, wandb=None, eval_every=config.total_steps)
    return launch(Request(config), Monitor())


def _first_weights(engine: Engine) -> object | None:
    return (
        None if engine.config.init_from is None else loading.weights_for(engine.config, engine.spec)
    )


def _leg(engine: Engine, state: LoopState) -> tuple[LoopState, list[float]]:
    """Also each member's evaluation return."""
    left, totals = engine.spec.num_updates // LEGS, engine.no_totals()
    pace = 1
    with engine.budget.explaining():
        while left:  # in chunks, between which Ctrl-C is heard
            updates, started = min(left, pace), time.perf_counter()
            state, totals, finite = engine.advance(state, totals, updates)
            left -= updates
            pace = engine.next_pace(pace, updates, time.perf_counter() - started)
        rows = map(metrics.evaluation_row, engine.split(engine.evaluate(state)))
    returns = [row.get("eval/return", -math.inf) for row in rows]
    return state, np.where(finite, returns, -math.inf).tolist()


def _score(returns: Sequence[float]) -> float:
    return float(statistics.iqm(returns)) if np.isfinite(returns).all() else -math.inf
