"""The host's part of a run: it logs, evaluates and saves between chunks of the compiled step."""

import contextlib
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrl_gpu.core import population
from jaxrl_gpu.core.loop import LoopState, Totals
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.core.population import FAILED, MetricsRow
from jaxrl_gpu.engines import devices
from jaxrl_gpu.engines.base import Engine
from jaxrl_gpu.envs.host.base import SimulatorError
from jaxrl_gpu.errors import NotFinite, TrainingError
from jaxrl_gpu.storage.checkpoints import snapshot
from jaxrl_gpu.storage.checkpoints.store import Checkpoints, Progress
from jaxrl_gpu.training import metrics
from jaxrl_gpu.training.loggers import Log

Callback = Callable[[MetricsRow, Policy], bool | None]

_PATIENCE = 100
"""A run stops once every environment has diverged in this many steps in a row."""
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
        self.failed = population.failed_members(self.log.history)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._score: float | None = None
        self._best = self.checkpoints.best_score() if self.checkpoints else None
        self._evaluated: tuple[int | None, list[MetricsRow]] = None, []
        self._logged_step, self._dropped = self.step, 0
        self._pace, self._timed_steps, self._timed_seconds = 1, 0, 0.0

    def run(self) -> None:
        try:
            absorbed = (signal.SIGINT,) if self.log.monitor.keeps_result else ()
            held = (signal.SIGINT, signal.SIGTERM) if self.checkpoints is not None else absorbed
            with _deferred_signals(held, absorbed) as signals:
                while self.step < self.total and not self._chunk(signals):
                    pass
                self._save(wait=True)
        except SimulatorError as error:
            self._save(wait=True)
            saved = self.checkpoints and self.step
            kept = f" The run is saved at step {self.step:,}." if saved else ""
            raise type(error)(f"{error}{kept}") from error.__cause__
        finally:
            if self.checkpoints is not None:
                self.checkpoints.wait()

    def policies(self) -> list[Policy | None]:
        members = range(len(self.engine.members))
        return [None if k in self.failed else self.engine.policy(self.state, k) for k in members]

    def standing(self) -> list[MetricsRow]:
        """The history, and then rows that judge a population by the weights that it has now."""
        size = len(self.engine.members)
        if size == 1:
            return self.log.history
        rows = self._evaluate() if self.config.eval_every and devices.is_leader() else [{}] * size
        marked = [{FAILED: 1} if k in self.failed else row for k, row in enumerate(rows)]
        return self.log.history + [
            {"step": self.step, "member": k} | r for k, r in enumerate(marked)
        ]

    def _evaluate(self) -> list[MetricsRow]:
        """For each member, and at most once for each step."""
        if self._evaluated[0] != self.step:
            played = self.engine.split(self.engine.evaluate(self.state))
            self._evaluated = self.step, list(map(metrics.evaluation_row, played))
        return self._evaluated[1]

    def _next(self, every: int | None) -> float:
        """The step at which the next multiple of `every` has been reached."""
        if not every:
            return math.inf
        multiple = (self.step // every + 1) * every
        return min(-(-multiple // self._per_update) * self._per_update, self.total)

    def _chunk(self, signals: list[int]) -> bool:
        """Trains up to the next thing that is due, and does it. True if the run is to stop."""
        config = self.config
        intervals = config.log_every, config.eval_every, config.checkpoint_every
        log, evaluate, save = map(self._next, intervals)
        until_due = int(min(log, evaluate, save) - self.step) // self._per_update
        self._advance(min(self._pace, until_due))
        rows = self._rows(self.step == evaluate) if self.step in (log, evaluate) else []
        is_record = config.checkpoint_every != 0 and self._is_best()
        due = self.step == save or is_record or self._is_time_to_save()
        wishes = [self._call_back(rows), due, self._pace, *(signals[:1] or [0])]
        stop, saving, self._pace, number = devices.largest(wishes)
        if number and not signals:  # another process was signalled
            signals.append(number)
        if saving:
            self._save()
        if self.checkpoints is not None:
            self.checkpoints.check()
        return bool(stop or number)

    def _call_back(self, rows: list[MetricsRow]) -> bool:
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
        self._pace = self.engine.next_pace(self._pace, updates, seconds)
        self.log.monitor.advance(self.step)

    def _mark(self, failed: set[int], until: int) -> None:
        cause = f"became NaN or infinite between steps {self.step:,} and {until:,}."
        if len(failed) == len(self.engine.members):
            saved = self.checkpoints and self._saved_step
            kept = " The last good checkpoint is kept." if saved else ""
            raise NotFinite(
                f"The weights {cause}{kept} Try a lower learning rate or a smaller reward scale."
            )
        for member in sorted(failed - self.failed) if devices.is_leader() else ():
            warnings.warn(f"The weights of member {member} {cause} The others go on.", stacklevel=2)
        self.failed |= failed

    def _rows(self, evaluate: bool) -> list[MetricsRow]:
        """Logs a row for each member."""
        engine = self.engine
        rows = list(map(metrics.training_row, engine.split(self.totals)))
        self._check_learning(min(row["train/diverged"] for row in rows))
        if not devices.is_leader():
            self.totals = engine.no_totals()
            return []
        for row, values in zip(rows, engine.split(self.state.values), strict=True):
            row |= metrics.values_row(values)
        if evaluate:
            rows = [row | played for row, played in zip(rows, self._evaluate(), strict=True)]
        timing = {
            "step": self.step,
            "seconds": time.monotonic() - self.origin,
            "steps_per_second": self._timed_steps / self._timed_seconds,
        }
        for k, row in enumerate(rows):
            member = {"member": k} if len(rows) > 1 else {}
            rows[k] = timing | member | ({FAILED: 1} if k in self.failed else row)
        self.totals, self._timed_steps, self._timed_seconds = engine.no_totals(), 0, 0.0
        scores = [row["eval/return"] for row in rows if "eval/return" in row]
        if scores:  # a member without one counts as the worst
            self._score = (sum(scores) + (len(rows) - len(scores)) * min(scores)) / len(rows)
        self.log.add(rows)
        return rows

    def _check_learning(self, dropped: int) -> None:
        """`dropped` is the fewest steps that any member has lost since the last row."""
        steps, self._logged_step = self.step - self._logged_step, self.step
        self._dropped = self._dropped + steps if dropped >= steps else 0
        if self._dropped >= min(self.total, _PATIENCE * self.config.num_envs):
            raise TrainingError(
                f"All of the last {self._dropped:,} steps were dropped, since their observations or "
                "rewards were NaN, infinite or beyond 1e12. So nothing can be learned. "
                "jaxrl_gpu.check_env finds the first such value."
            )

    def _is_best(self) -> bool:
        return self._score is not None and (self._best is None or self._score > self._best)

    def _is_time_to_save(self) -> bool:
        by_the_clock = self.config.checkpoint_every is None and devices.is_leader()
        if self.checkpoints is None or not by_the_clock:
            return False
        interval = max(SAVE_SECONDS, self.checkpoints.seconds / SAVE_SHARE)
        return time.monotonic() - self._saved_at > interval

    def _save(self, wait: bool = False) -> None:
        if self.checkpoints is None:
            return
        if self.step != self._saved_step:
            self._saved_step, self._saved_at = self.step, time.monotonic()
            if self._is_best():
                self._best = self._score
            progress = Progress(
                step=self.step,
                seconds=self._saved_at - self.origin,
                score=self._score,
                best_member=population.best_member(self.standing(), len(self.engine.members)),
                failed=sorted(self.failed),
            )
            kept = self.config.save_replay, self.engine.restorable
            self.checkpoints.save(snapshot.items(self.state, self.totals, *kept), progress)
        if wait:
            self.log.monitor.stage("Saving")
            self.checkpoints.wait()


@contextlib.contextmanager
def _deferred_signals(held: Collection[int], absorbed: Collection[int]) -> Iterator[list[int]]:
    """Holds back the first of those signals until the block ends. A second one acts at once.

    One that is `absorbed` has done its work by then, and goes no further.
    """
    received: list[int] = []
    before: dict[int, Any] = {}

    def release() -> None:
        while before:
            signal.signal(*before.popitem())

    def hold(number: int, frame: object) -> None:
        received.append(number)
        release()

    if threading.current_thread() is threading.main_thread():
        for number in held:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                before[number] = signal.signal(number, hold)
    try:
        yield received
    finally:
        release()
    if received and received[0] not in absorbed:
        signal.raise_signal(received[0])
