"""The host's part of a run: it logs, evaluates and saves between chunks of the training loop."""

import math
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from jaxrl_gpu.core import population
from jaxrl_gpu.core.loop import LoopState, Totals
from jaxrl_gpu.core.policy import Policy
from jaxrl_gpu.core.population import FAILED, MetricsRow
from jaxrl_gpu.engines import devices
from jaxrl_gpu.engines.base import Engine
from jaxrl_gpu.envs.host.base import SimulatorError
from jaxrl_gpu.errors import NotFinite
from jaxrl_gpu.storage.checkpoints import snapshot
from jaxrl_gpu.storage.checkpoints.store import Checkpoints, Progress
from jaxrl_gpu.support import signals, statistics
from jaxrl_gpu.training import metrics
from jaxrl_gpu.training.loggers import Log
from jaxrl_gpu.training.resolve import Run
from jaxrl_gpu.training.result import Result, trained_members

Callback = Callable[[MetricsRow, Policy], bool | None]

_CHUNK_SECONDS = 0.5  # the host takes over this often, to show progress and to notice a signal
_PATIENCE = 100  # a run stops once every environment has diverged in this many steps in a row
SAVE_SECONDS, SAVE_SHARE = 60.0, 0.02
"""By default a run saves every minute, or so rarely that saving takes this share of the time."""


class MemberFailed(UserWarning):
    """The weights of one member of a population are no longer finite."""


@dataclass(kw_only=True)
class Session:
    """A run in progress. Of several processes, all train and save, and the leader evaluates and logs."""

    run: Run
    engine: Engine
    state: LoopState
    totals: Totals
    step: int
    """The steps that each member has taken."""
    checkpoints: Checkpoints | None
    origin: float
    """The reading of `time.monotonic` at which the run's `seconds` were 0."""
    log: Log
    callback: Callback | None

    def __post_init__(self) -> None:
        self.config, self._size = self.run.config, len(self.run.members)
        self.total_steps = self.run.spec.num_updates * self.config.steps_per_update
        self.failed = population.failed_members(self.log.history)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._score: float | None = None
        best = self.checkpoints.best(quietly=True) if self.checkpoints else None
        self._best_score = best.progress.score if best else None
        self._evaluated_step: int | None = None
        self._logged_step, self._dropped_steps = self.step, 0
        self._chunk_size, self._timed_steps, self._timed_seconds = 1, 0, 0.0

    def train(self, until: int | None = None) -> None:
        """Trains to the end of the budget, to the logged step `until`, or until told to stop."""
        absorbed = (signal.SIGINT,) if self.log.monitor.keeps_result else ()
        held = (signal.SIGINT, signal.SIGTERM) if self.checkpoints else absorbed
        try:
            with signals.deferred(held, absorbed) as received:
                while self.step < (until or self.total_steps):
                    if self._train_chunk(received):
                        break
                self._save(wait=True)
        except SimulatorError as error:
            self._save(wait=True)
            is_saved = self.checkpoints and self.step
            kept = f" The run is saved at step {self.step:,}." if is_saved else ""
            raise type(error)(f"{error}{kept}") from error.__cause__
        finally:
            if self.checkpoints:
                self.checkpoints.wait()

    def result(self) -> Result:
        healthy = [k for k in range(self._size) if k not in self.failed]
        policies = {k: self.engine.policy(self.state, k) for k in healthy}
        standing = self._ranking_rows()
        return Result(
            policy=policies[population.best_member(standing, self._size)],
            history=self.log.history,
            steps=self.step,
            run_dir=self.run.directory.path if self.run.directory else None,
            stepping=self.engine.stepping,
            members=trained_members(self.run.members, policies, self.log.history),
            ranking=population.ranking(self.run.members, standing),
            _task=self.run.eval_task,
        )

    def _train_chunk(self, received: list[int]) -> bool:
        """Trains up to the next thing that is due, and does it. Returns whether to stop."""
        log_step = self._next_multiple(self.config.log_every)
        eval_step = self._next_multiple(self.config.eval_every)
        save_step = self._next_multiple(self.config.checkpoint_every)
        steps_left = int(min(log_step, eval_step, save_step)) - self.step
        self._advance(min(self._chunk_size, steps_left // self.config.steps_per_update))

        stop: int = False
        if self.step in (log_step, eval_step):
            stop = self._call_back(self._log_rows(evaluate=self.step == eval_step))
        is_new_best = self.config.checkpoint_every != 0 and self._is_best()
        save: int = self.step == save_step or is_new_best or self._is_time_to_save()

        # The processes of a cluster must all do the same next.
        stop, save, self._chunk_size, signal_number = devices.largest(
            [stop, save, self._chunk_size, received[0] if received else 0]
        )
        if signal_number and not received:
            received.append(signal_number)
        if save:
            self._save()
        if self.checkpoints:
            self.checkpoints.check()
        return bool(stop or signal_number)

    def _next_multiple(self, every: int | None) -> float:
        """The end of the update that reaches the next multiple of `every`."""
        if not every:
            return math.inf
        multiple, per_update = (self.step // every + 1) * every, self.config.steps_per_update
        return min(-(-multiple // per_update) * per_update, self.total_steps)

    def _advance(self, updates: int) -> None:
        started = time.perf_counter()
        self.state, self.totals, finite = self.engine.advance(self.state, self.totals, updates)
        seconds, steps = time.perf_counter() - started, updates * self.config.steps_per_update
        if not finite.all():
            self._mark_failed(set(np.flatnonzero(~finite).tolist()), until=self.step + steps)
        self.step, self._score = self.step + steps, None
        self._timed_steps += steps * self._size
        self._timed_seconds += seconds
        fitting = int(updates * _CHUNK_SECONDS / seconds)
        self._chunk_size = max(1, min(8 * self._chunk_size, fitting, self.engine.longest_chunk))
        self.log.monitor.advance(self.step)

    def _mark_failed(self, failed: set[int], until: int) -> None:
        cause = f"became NaN or infinite between steps {self.step:,} and {until:,}."
        if len(failed) == self._size:
            is_saved = self.checkpoints and self._saved_step
            kept = " The last good checkpoint is kept." if is_saved else ""
            raise NotFinite(f"The weights {cause}{kept} Lower learning_rate or reward_scale.")
        for member in sorted(failed - self.failed) if devices.is_leader() else ():
            message = f"The weights of member {member} {cause} The others continue."
            warnings.warn(message, MemberFailed, stacklevel=2)
        self.failed |= failed

    def _log_rows(self, evaluate: bool) -> list[MetricsRow]:
        """Logs a row for each member, and starts the next row's sums."""
        rows = [metrics.training_row(totals) for totals in self.engine.split(self.totals)]
        self._check_learning(dropped=min(row["train/diverged"] for row in rows))
        self.totals = self.engine.zero_totals()
        if not devices.is_leader():
            return []
        for row, values in zip(rows, self.engine.split(self.state.values), strict=True):
            row |= metrics.values_row(values)
        if evaluate:
            rows = [row | played for row, played in zip(rows, self._evaluate(), strict=True)]
        timing = {
            "step": self.step,
            "seconds": time.monotonic() - self.origin,
            "steps_per_second": self._timed_steps / self._timed_seconds,
        }
        self._timed_steps, self._timed_seconds = 0, 0.0
        rows = [timing | row for row in self._by_member(rows)]
        returns = statistics.score_seeds([row.get("eval/return", math.nan) for row in rows])
        self._score = float(returns.mean()) if np.isfinite(returns).all() else None
        self.log.add(rows)
        return rows

    def _by_member(self, rows: list[MetricsRow]) -> list[MetricsRow]:
        """Numbers a population's rows. A failed member's row only says that it failed."""
        if self._size == 1:
            return rows
        rows = [{FAILED: 1} if k in self.failed else row for k, row in enumerate(rows)]
        return [{"member": k} | row for k, row in enumerate(rows)]

    def _evaluate(self) -> list[MetricsRow]:
        """Evaluates each member, at most once for each step."""
        if self._evaluated_step != self.step:
            self._evaluation = list(map(metrics.evaluation_row, self.engine.evaluate(self.state)))
            self._evaluated_step = self.step
        return self._evaluation

    def _ranking_rows(self) -> list[MetricsRow]:
        """The history, and then rows that rank a population by its current weights."""
        if self._size == 1:
            return self.log.history
        evaluates = self.config.eval_every and devices.is_leader()
        rows = self._by_member(self._evaluate() if evaluates else [{}] * self._size)
        return self.log.history + [{"step": self.step} | row for row in rows]

    def _check_learning(self, dropped: int) -> None:
        """`dropped` is the fewest steps that any member has lost since the last row."""
        steps, self._logged_step = self.step - self._logged_step, self.step
        self._dropped_steps = self._dropped_steps + steps if dropped >= steps else 0
        if self._dropped_steps >= min(self.total_steps, _PATIENCE * self.config.num_envs):
            raise NotFinite(
                f"All of the last {self._dropped_steps:,} steps were dropped, since their "
                "observations or rewards were NaN, infinite or beyond 1e12, so nothing can be "
                "learned. jaxrl_gpu.check_env finds the first such value."
            )

    def _call_back(self, rows: list[MetricsRow]) -> bool:
        if self.callback is None:
            return False
        try:
            answers = [
                self.callback(dict(row), self.engine.policy(self.state, member))
                for member, row in enumerate(rows)
            ]
        except Exception:
            if jax.process_count() == 1:  # the other processes would not join in
                self._save()
            raise
        return any(answers)

    def _is_best(self) -> bool:
        if self._score is None:
            return False
        return self._best_score is None or self._score > self._best_score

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
                self._best_score = self._score
            progress = Progress(
                step=self.step,
                seconds=self._saved_at - self.origin,
                score=self._score,
                best_member=population.best_member(self._ranking_rows(), self._size),
                failed=sorted(self.failed),
            )
            replay, episodes = self.config.save_replay, self.engine.restorable
            items = snapshot.items(self.state, self.totals, replay=replay, episodes=episodes)
            self.checkpoints.save(items, progress)
        if wait:
            self.log.monitor.stage("Saving")
            self.checkpoints.wait()
