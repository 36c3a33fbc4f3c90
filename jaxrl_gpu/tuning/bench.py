"""Where trials train. A bench has seats, and a trial that leaves one makes room for the next.

So the trials in one population are at different steps, and its program is compiled only once.
"""

import abc
import math
import time
from collections.abc import Sequence

import numpy as np

from jaxrl_gpu import scores
from jaxrl_gpu.config import Config
from jaxrl_gpu.engines.base import Engine
from jaxrl_gpu.engines.fused import FusedEngine
from jaxrl_gpu.loop import LoopState
from jaxrl_gpu.population import Member, seeds_from
from jaxrl_gpu.storage import saved
from jaxrl_gpu.training import metrics
from jaxrl_gpu.training.launch import launch
from jaxrl_gpu.training.monitor import Monitor
from jaxrl_gpu.tuning.space import Settings, applied

LEGS = 4
"""A trial's budget is divided into this many parts, and it is evaluated after each."""


class Bench(abc.ABC):
    """Trains trials that share every setting but floats. Each has the seeds that `config` has."""

    seats: int

    @abc.abstractmethod
    def seat(self, trials: dict[int, Settings]) -> None:
        """Starts a trial with those floats in each of those seats."""

    @abc.abstractmethod
    def run_leg(self) -> list[float]:
        """Each seat's score after it: the interquartile mean over seeds, or -∞ if any has failed."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Population(Bench):
    """All seeds of all seats are the members of one program."""

    def __init__(self, config: Config, floats: Settings, seats: int) -> None:
        self.seats, self._seeds = seats, seeds_from(config.seed, config.num_seeds)
        engine = engine_of(applied(config, floats).replace(num_seeds=seats * config.num_seeds))
        assert isinstance(engine, FusedEngine)
        self._engine, self._config = engine, config
        self._weights = _first_weights(engine)
        self._state: LoopState | None = None

    def seat(self, trials: dict[int, Settings]) -> None:
        engine, members = self._engine, [*self._engine.members]
        # The engine has the environment's own spelling of its values' names, in the same order.
        for seat, floats in trials.items():
            sweep = applied(self._config, floats).sweep
            settings = {k: v for k, v in floats.items() if k not in sweep}
            settings |= {k: v for k, (v,) in zip(engine.config.sweep, sweep.values(), strict=True)}
            for k, seed in enumerate(self._seeds):
                members[seat * len(self._seeds) + k] = Member(seed, settings)  # type: ignore[arg-type]
        if self._state is None:
            engine.start(0)
        fresh = engine.recast(members)
        if self._weights is not None:
            fresh = engine.transfer(fresh, self._weights)
        renewed = np.repeat([seat in trials for seat in range(self.seats)], len(self._seeds))
        self._state = fresh if self._state is None else engine.merge(renewed, fresh, self._state)

    def run_leg(self) -> list[float]:
        assert self._state is not None
        self._state, returns = _leg(self._engine, self._state)
        return [_score(own) for own in np.reshape(returns, (self.seats, -1))]

    def close(self) -> None:
        self._state = None
        self._engine.close()


class InTurn(Bench):
    """For environments outside the agent's program: one trial, and one seed after another."""

    seats = 1

    def __init__(self, config: Config) -> None:
        self._config = config
        self._engines: list[Engine] = []
        self._states: list[LoopState] = []

    def seat(self, trials: dict[int, Settings]) -> None:
        self.close()
        config = applied(self._config, trials[0])
        for seed in seeds_from(config.seed, config.num_seeds):
            engine = engine_of(config.replace(seed=seed, num_seeds=1))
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


def engine_of(config: Config) -> Engine:
    """It writes nothing, and evaluates only when it is asked."""
    config = config.replace(run_dir=None, wandb=None, eval_every=config.total_steps)
    return launch(config, False, Monitor(), None).engine


def in_whole_legs(config: Config) -> Config:
    """With the budget rounded up, so that every leg has the same number of updates."""
    unit = LEGS * config.num_envs * config.agent.rollout_length
    return config.replace(total_steps=math.ceil(config.total_steps / unit) * unit)


def _first_weights(engine: Engine) -> object | None:
    return (
        None if engine.config.init_from is None else saved.weights_for(engine.config, engine.spec)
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
    return float(scores.iqm(returns)) if np.isfinite(returns).all() else -math.inf
