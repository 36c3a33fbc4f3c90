"""What a run shows: a progress bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import datetime
import math
import time
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from jaxrl_gpu.training.monitor import Monitor

if TYPE_CHECKING:
    from jaxrl_gpu.config import Config
    from jaxrl_gpu.population import Rank, Row

_LINE_SECONDS = 5.0
"""Off a terminal, rows without an evaluation are shown at most this often."""


def short(number: float) -> str:
    for scale, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * scale:
            return f"{number / scale:.3g}{suffix}"
    return f"{number:.0f}"


def score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


class Display(Monitor):
    def __init__(self, started: float) -> None:
        self._started, self._shown_at = started, started
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        columns = SpinnerColumn(), BarColumn(16), TextColumn("{task.description}", markup=False)
        self._live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("", total=None)
        self._latest: Row = {}
        self._step = self._total = 0
        self._first = started, 0
        self.run_dir: str | None = None
        """Set once training has begun."""

    def showing(self) -> contextlib.AbstractContextManager[object]:
        return self._bar if self._live else contextlib.nullcontext()

    def _line(self, text: str) -> None:
        self._shown_at = time.monotonic()
        self._console.print(f"[{self._shown_at - self._started:6.1f} s] {text}")

    def _update(self, text: str, done: int | None = None) -> None:
        self._bar.update(self._task, description=text, completed=done, total=self._total or None)

    def stage(self, text: str) -> None:
        self._update(text)
        if not self._live:
            self._line(text)

    def begin(self, config: Config, stepping: str, step: int, total: int) -> None:
        env = config.env
        name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        size = config.num_seeds * math.prod(map(len, config.sweep.values()))
        agents = f"{size} × " * (size > 1) + type(config.agent).__name__
        self._line(f"{agents} on {config.num_envs:,} × {name}: {stepping}")
        self._line(f"Training from step {step:,} to {total:,} in {config.run_dir}")
        self._step, self._total, self._first = step, total, (time.monotonic(), step)
        self.run_dir = str(config.run_dir)

    def advance(self, step: int) -> None:
        self._step = step
        self._update(self._status(), done=step)

    def log(self, rows: list[Row]) -> None:
        """A population is shown by its members' mean."""
        row = rows[0] | {"train/diverged": sum(r.get("train/diverged", 0) for r in rows)}
        for name in ("train/return", "eval/return"):
            if values := [r[name] for r in rows if name in r]:
                row[name] = sum(values) / len(values)
        self._latest = {k: v for k, v in self._latest.items() if k != "eval/return"} | row
        if diverged := row["train/diverged"]:
            self._line(f"The physics diverged {diverged:,} times; those episodes restarted")
        due = not self._live and time.monotonic() - self._shown_at > _LINE_SECONDS
        if "eval/return" in row:
            self._line(f"{self._status()}  eval {score(row['eval/return'])}")
        elif due or row["step"] == self._total:
            self._line(self._status())

    def _status(self) -> str:
        parts = [f"{short(self._step)}/{short(self._total)} steps"]
        if "train/return" in self._latest:
            parts.append(f"return {score(self._latest['train/return'])}")
        pace = (time.monotonic() - self._first[0]) / max(self._step - self._first[1], 1)
        parts.append(f"{short(self._latest.get('steps_per_second', 1 / pace))} steps/s")
        parts.append(f"{datetime.timedelta(seconds=round(pace * (self._total - self._step)))} left")
        return "  ".join(parts)


def ranking_lines(ranking: list[Rank]) -> list[str]:
    from jaxrl_gpu.population import label

    lines = [f"{'IQM':>9}  {'95% interval':<22}Members"]
    for rank in ranking:
        spread = f"{score(rank.low)} to {score(rank.high)}"
        first, last = rank.members[0], rank.members[-1]
        members = f"{first}-{last}" if last > first else str(first)
        failed = f" (failed: {', '.join(map(str, rank.failed))})" if rank.failed else ""
        about = f"{members:<9}{label(rank.settings)}{failed}".rstrip()
        lines.append(f"{score(rank.iqm):>9}  {spread:<22}{about}")
    return lines
