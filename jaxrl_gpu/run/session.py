"""The host's part of a run: it logs, evaluates and saves between chunks of the compiled step."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrl_gpu import devices
from jaxrl_gpu.envs.host.base import SimulatorError
from jaxrl_gpu.errors import TrainingError
from jaxrl_gpu.loop import LoopState, Totals
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.run import metrics, population, snapshot
from jaxrl_gpu.run.checkpoints import Checkpoints
from jaxrl_gpu.run.directory import Row
from jaxrl_gpu.run.engine import Engine
from jaxrl_gpu.run.loggers import Log

Callback = Callable[[Row, Policy], bool | None]

_CHUNK_SECONDS = 0.5
"""The host takes over this often, to show progress and to notice a signal."""
SAVE_SECONDS, SAVE_SHARE = 60.0, 0.02
"""By default a run saves every minute, or so rarely that saving takes this share of the time."""


@dataclass
class Session:
    """Trains from `state` to the end of the budget, or until told to stop.

    Of several processes, the leader evaluates and logs, and all train and save.

    Attributes:
        step: The steps that each member has taken.
        origin: The reading of `time.monotonic` at which the run's `seconds` were 0.
    """

    engine: Engine
    state: LoopState
    totals: Totals
    step: int
    checkpoints: Checkpoints | None
    origin: float
    log: Log
    callback: Callback | None

    def __post_init__(self) -> None:
        self.config = self.engine.config
        self._per_update = self.config.num_envs * self.config.agent.rollout_length
        self.total = self.engine.spec.num_updates * self._per_update
        self.diverged = {row["member"] for row in self.log.history if row.get("diverged")}
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._score: float | None = None
        best = self.checkpoints and self.checkpoints.best()
        self._best = best.progress["score"] if best else -math.inf
        self._pace, self._timed_steps, self._timed_seconds = 1, 0, 0.0

    def run(self) -> None:
        try:
            with _deferred_signals(self.checkpoints is not None) as signals:
                while self.step < self.total and not self._chunk(signals):
                    pass
                self._save(wait=True)
        except SimulatorError as error:
            self._save(wait=True)
            kept = (
                f" The run is saved at step {self.step:,}."
                if self.checkpoints and self.step
                else ""
            )
            raise SimulatorError(f"{error}{kept}") from error.__cause__
        finally:
            if self.checkpoints is not None:
                self.checkpoints.wait()

    def best_member(self) -> int:
        marks = [{"member": k, "diverged": 1} for k in self.diverged]
        return population.best_member([*self.log.history, *marks], len(self.engine.members))

    def _next(self, every: int | None) -> float:
        """The step at which the next multiple of `every` has been reached."""
        if not every:
            return math.inf
        multiple = (self.step // every + 1) * every
        return min(-(-multiple // self._per_update) * self._per_update, self.total)

    def _chunk(self, signals: list[int]) -> bool:
        """Trains up to the next thing that is due, and does it. True if the run is to stop."""
        config = self.config
        log, evaluate, save = map(
            self._next, (config.log_every, config.eval_every, config.checkpoint_every)
        )
        self._advance(
            min(self._pace, int(min(log, evaluate, save) - self.step) // self._per_update)
        )
        rows = self._rows(self.step == evaluate) if self.step in (log, evaluate) else []
        due = self.step == save or self._is_best() or self._is_time_to_save()
        wishes = [self._call_back(rows), due, self._pace, *(signals[:1] or [0])]
        stop, saving, self._pace, number = devices.largest(wishes)
        if number and not signals:  # another process was signalled
            signals.append(number)
        if saving:
            self._save()
        if self.checkpoints is not None:
            self.checkpoints.check()
        return bool(stop or number)

    def _call_back(self, rows: list[Row]) -> bool:
        stop = False
        try:
            for member, row in enumerate(rows if self.callback else ()):
                assert self.callback is not None
                stop |= bool(self.callback(dict(row), self.engine.policy(self.state, member)))
        except Exception:
            if jax.process_count() == 1:  # the others would not join in
                self._save()
            raise
        return stop

    def _advance(self, updates: int) -> None:
        started = time.perf_counter()
        self.state, self.totals, finite = self.engine.advance(self.state, self.totals, updates)
        seconds, steps = time.perf_counter() - started, updates * self._per_update
        if not finite.all():
            self._mark(set(np.flatnonzero(~finite).tolist()), self.step + steps)
        self.step, self._score = self.step + steps, None
        self._timed_steps += steps * len(finite)
        self._timed_seconds += seconds
        fitting = int(updates * _CHUNK_SECONDS / seconds)
        self._pace = max(1, min(8 * self._pace, fitting, self.engine.longest_chunk))
        self.log.monitor.advance(self.step)

    def _mark(self, diverged: set[int], until: int) -> None:
        cause = f"became NaN or infinite between steps {self.step:,} and {until:,}."
        if len(diverged) == len(self.engine.members):
            kept = (
                " The last good checkpoint is kept."
                if self._saved_step and self.checkpoints
                else ""
            )
            raise TrainingError(
                f"The weights {cause}{kept} Try a lower learning rate or a smaller reward scale."
            )
        for member in sorted(diverged - self.diverged) if devices.is_leader() else ():
            warnings.warn(f"The weights of member {member} {cause} The others go on.", stacklevel=2)
        self.diverged |= diverged

    def _rows(self, evaluate: bool) -> list[Row]:
        """Logs a row for each member."""
        engine, totals = self.engine, self.totals
        if not devices.is_leader():
            self.totals = engine.no_totals()
            return []
        rows = list(map(metrics.training_row, engine.split(totals)))
        for row, played in zip(
            rows, engine.split(engine.evaluate(self.state)) if evaluate else (), strict=False
        ):
            row |= metrics.evaluation_row(played)
        timing = {
            "step": self.step,
            "seconds": time.monotonic() - self.origin,
            "steps_per_second": self._timed_steps / self._timed_seconds,
        }
        rows = [
            timing
            | ({"member": k} if len(rows) > 1 else {})
            | ({"diverged": 1} if k in self.diverged else row)
            for k, row in enumerate(rows)
        ]
        self.totals, self._timed_steps, self._timed_seconds = engine.no_totals(), 0, 0.0
        scores = [row["eval/return"] for row in rows if "eval/return" in row]
        self._score = sum(scores) / len(scores) if scores else None
        self.log.add(rows)
        return rows

    def _is_best(self) -> bool:
        return (
            self.config.checkpoint_every != 0
            and self._score is not None
            and self._score > self._best
        )

    def _is_time_to_save(self) -> bool:
        if (
            self.checkpoints is None
            or self.config.checkpoint_every is not None
            or not devices.is_leader()
        ):
            return False
        interval = max(SAVE_SECONDS, self.checkpoints.seconds / SAVE_SHARE)
        return time.monotonic() - self._saved_at > interval

    def _save(self, wait: bool = False) -> None:
        if self.checkpoints is None:
            return
        if self.step != self._saved_step:
            self._saved_step, self._saved_at = self.step, time.monotonic()
            if self._score is not None:
                self._best = max(self._best, self._score)
            progress = {
                "step": self.step,
                "seconds": self._saved_at - self.origin,
                "score": self._score,
                "best_member": self.best_member(),
                "diverged": sorted(self.diverged),
            }
            items = snapshot.items(
                self.state, self.totals, self.config.save_replay, self.engine.restorable
            )
            self.checkpoints.save(self.step, items, progress)
        if wait:
            self.log.monitor.stage("Saving")
            self.checkpoints.wait()


@contextlib.contextmanager
def _deferred_signals(wanted: bool) -> Iterator[list[int]]:
    """Holds back the first Ctrl-C or SIGTERM until the block ends. A second one acts at once."""
    received: list[int] = []
    before: dict[int, Any] = {}

    def release() -> None:
        while before:
            signal.signal(*before.popitem())

    def hold(number: int, frame: Any) -> None:
        received.append(number)
        release()

    if wanted and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                before[number] = signal.signal(number, hold)
    try:
        yield received
    finally:
        release()
    if received:
        signal.raise_signal(received[0])
