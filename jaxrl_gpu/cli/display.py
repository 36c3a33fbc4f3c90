"""What a run shows: a progress bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import datetime
import math
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from jaxrl_gpu.run.monitor import Monitor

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
        live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._bar = (
            Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
            if live
            else None
        )
        self._task = self._bar.add_task("", total=None) if self._bar else None
        self._latest: dict[str, Any] = {}
        self._step = self._total = 0
        self._first = started, 0
        self.run_dir: str | None = None
        """Set once training has begun."""

    def __enter__(self) -> Display:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        if self._bar:
            self._console.print(text)
        else:
            print(text, flush=True)

    def _line(self, text: str) -> None:
        self._shown_at = time.monotonic()
        self.say(f"[{self._shown_at - self._started:6.1f} s] {text}")

    def _update(self, text: str, **progress: Any) -> None:
        if self._bar and self._task is not None:
            self._bar.update(self._task, description=text, **progress)

    def stage(self, text: str) -> None:
        self._update(text)
        if not self._bar:
            self._line(text)

    def begin(self, config: Any, path: str, step: int, total: int) -> None:
        name = (
            config.env
            if isinstance(config.env, str)
            else getattr(config.env, "__name__", type(config.env).__name__)
        )
        size = config.num_seeds * math.prod(map(len, config.sweep.values()))
        agents = f"{size} × " * (size > 1) + type(config.agent).__name__
        self._line(f"{agents} on {config.num_envs:,} × {name}: {path}")
        self._line(f"Training from step {step:,} to {total:,} in {config.run_dir}")
        self._step, self._total, self._first = step, total, (time.monotonic(), step)
        self.run_dir = config.run_dir

    def advance(self, step: int) -> None:
        self._step = step
        self._update(self._status(), completed=step, total=self._total)

    def log(self, rows: list[dict[str, Any]]) -> None:
        """A population is shown by its members' mean."""
        row = rows[0] | {"train/diverged": sum(r.get("train/diverged", 0) for r in rows)}
        for name in ("train/return", "eval/return"):
            if values := [r[name] for r in rows if name in r]:
                row[name] = sum(values) / len(values)
        self._latest = {k: v for k, v in self._latest.items() if k != "eval/return"} | row
        if row.get("train/diverged"):
            self._line(
                f"The physics diverged {row['train/diverged']:,} times; those episodes restarted"
            )
        due = not self._bar and time.monotonic() - self._shown_at > _LINE_SECONDS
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


def ranking_lines(ranking: list[Any]) -> list[str]:
    from jaxrl_gpu.run.population import label

    lines = [f"{'IQM':>9}  {'95% interval':<22}Members"]
    for rank in ranking:
        spread = f"{score(rank.low)} to {score(rank.high)}"
        members = (
            f"{rank.members[0]}-{rank.members[-1]}"
            if len(rank.members) > 1
            else str(rank.members[0])
        )
        diverged = f" (diverged: {', '.join(map(str, rank.diverged))})" if rank.diverged else ""
        lines.append(
            f"{score(rank.iqm):>9}  {spread:<22}{members:<9}{label(rank.settings)}{diverged}".rstrip()
        )
    return lines
