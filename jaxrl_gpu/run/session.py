"""The host's part of a run: it logs, evaluates and saves between chunks of the compiled step."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxrl_gpu.errors import TrainingError
from jaxrl_gpu.loop import LoopState, Totals
from jaxrl_gpu.policy import Policy
from jaxrl_gpu.run import metrics, snapshot
from jaxrl_gpu.run.checkpoints import Checkpoints
from jaxrl_gpu.run.config import Config
from jaxrl_gpu.run.directory import Row
from jaxrl_gpu.run.engine import Engine
from jaxrl_gpu.run.monitor import Monitor

Callback = Callable[[Row, Policy], bool | None]

_CHUNK_SECONDS = 0.5
"""The host takes over this often, to show progress and to notice a signal."""
_SAVE_SECONDS, _SAVE_SHARE = 60.0, 0.02
"""By default a run saves every minute, or so rarely that saving takes this share of the time."""


@dataclass
class Session:
    """Trains from `state` to the end of the budget, or until told to stop.

    Attributes:
        origin: The reading of `time.monotonic` at which the run's `seconds` were 0.
        sinks: Each is given every row.
    """

    config: Config
    engine: Engine
    state: LoopState
    totals: Totals
    checkpoints: Checkpoints | None
    origin: float
    sinks: list[Callable[[Row], None]]
    monitor: Monitor
    callback: Callback | None

    def __post_init__(self) -> None:
        self._per_update = self.config.num_envs * self.config.agent.rollout_length
        self.step = self._saved_step = int(self.state.updates) * self._per_update
        self.total = self.engine.spec.num_updates * self._per_update
        self._saved_at, self._score = time.monotonic(), None
        best = self.checkpoints and self.checkpoints.best()
        self._best = best.progress["score"] if best else -math.inf
        self._pace, self._timed_steps, self._timed_seconds = 1, 0, 0.0

    def run(self) -> None:
        try:
            with _deferred_signals(self.checkpoints is not None) as signals:
                stop = False
                while self.step < self.total and not stop and not signals:
                    stop = self._chunk()
                self._save(wait=True)
        finally:
            if self.checkpoints is not None:
                self.checkpoints.wait()

    def _next(self, every: int | None) -> float:
        """The step at which the next multiple of `every` has been reached."""
        if not every:
            return math.inf
        multiple = (self.step // every + 1) * every
        return min(-(-multiple // self._per_update) * self._per_update, self.total)

    def _chunk(self) -> bool:
        """Trains up to the next thing that is due, and does it. True if the run is to stop."""
        config = self.config
        log, evaluate, save = map(
            self._next, (config.log_every, config.eval_every, config.checkpoint_every)
        )
        self._advance(
            min(self._pace, int(min(log, evaluate, save) - self.step) // self._per_update)
        )
        row = self._row(self.step == evaluate) if self.step in (log, evaluate) else None
        if self.step == save or self._is_best() or self._is_time_to_save():
            self._save()
        if self.checkpoints is not None:
            self.checkpoints.check()
        if row is None or self.callback is None:
            return False
        try:
            return bool(self.callback(dict(row), self.engine.policy(self.state)))
        except Exception:
            self._save()
            raise

    def _advance(self, updates: int) -> None:
        started = time.perf_counter()
        self.state, self.totals, finite = self.engine.advance(self.state, self.totals, updates)
        seconds, steps = time.perf_counter() - started, updates * self._per_update
        if not finite:
            kept = (
                " The last good checkpoint is kept."
                if self._saved_step and self.checkpoints
                else ""
            )
            raise TrainingError(
                f"The weights became NaN or infinite between steps {self.step:,} and "
                f"{self.step + steps:,}.{kept} Try a lower learning rate or a smaller reward scale."
            )
        self.step, self._score = self.step + steps, None
        self._timed_steps += steps
        self._timed_seconds += seconds
        self._pace = max(1, min(8 * self._pace, int(updates * _CHUNK_SECONDS / seconds)))
        self.monitor.advance(self.step)

    def _row(self, evaluate: bool) -> Row:
        values = metrics.training_row(self.totals)
        if evaluate:
            values |= metrics.evaluation_row(self.engine.evaluate(self.state))
        row = {
            "step": self.step,
            "seconds": time.monotonic() - self.origin,
            "steps_per_second": self._timed_steps / self._timed_seconds,
            **values,
        }
        self.totals, self._timed_steps, self._timed_seconds = self.engine.no_totals(), 0, 0.0
        self._score = row.get("eval/return")
        for sink in self.sinks:
            sink(row)
        return row

    def _is_best(self) -> bool:
        return (
            self.config.checkpoint_every != 0
            and self._score is not None
            and self._score > self._best
        )

    def _is_time_to_save(self) -> bool:
        if self.checkpoints is None or self.config.checkpoint_every is not None:
            return False
        interval = max(_SAVE_SECONDS, self.checkpoints.seconds / _SAVE_SHARE)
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
            }
            items = snapshot.items(self.state, self.totals, self.config.save_replay)
            self.checkpoints.save(self.step, items, progress)
        if wait:
            self.monitor.stage("Saving")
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
