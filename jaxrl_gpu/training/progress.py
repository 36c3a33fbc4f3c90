"""The hooks through which a run shows its progress, and the text that every display shares."""

from __future__ import annotations

import datetime
import math
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxrl_gpu.config import Config
    from jaxrl_gpu.core.population import MetricsRow


class Monitor:
    """Follows a run's progress. Subclasses show it, and this base class is silent."""

    keeps_result = False
    """An interrupt ends the run as if it had finished, and is not raised."""

    def __init__(self) -> None:
        self.headline = ""
        self.step = self.total = 0
        self.latest: MetricsRow = {}  # for a population, its members' means
        self._first = time.monotonic(), 0

    def stage(self, text: str) -> None:
        """Something that takes a while has begun."""

    def line(self, text: str) -> None:
        """A line for the user to keep."""

    def begin(self, config: Config, stepping: str, step: int, total: int) -> None:
        env = config.env
        name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        size = config.num_seeds * math.prod(map(len, config.sweep.values()))
        agents = f"{size} × " * (size > 1) + type(config.agent).__name__
        self.headline = f"{agents} on {config.num_envs:,} × {name}: {stepping}"
        self.step, self.total, self._first = step, total, (time.monotonic(), step)

    def advance(self, step: int) -> None:
        self.step = step

    def log(self, rows: list[MetricsRow]) -> None:
        """Takes a new row of metrics for each member."""
        row = rows[0] | {"train/diverged": sum(r.get("train/diverged", 0) for r in rows)}
        for name in ("train/return", "eval/return"):
            if values := [r[name] for r in rows if name in r]:
                row[name] = sum(values) / len(values)
        self.latest = {k: v for k, v in self.latest.items() if k != "eval/return"} | row

    def status(self) -> str:
        parts = [f"{format_count(self.step)}/{format_count(self.total)} steps"]
        if "train/return" in self.latest:
            parts.append(f"return {format_return(self.latest['train/return'])}")
        began_at, first_step = self._first
        pace = (time.monotonic() - began_at) / max(self.step - first_step, 1)
        parts.append(f"{format_count(self.latest.get('steps_per_second', 1 / pace))} steps/s")
        parts.append(f"{datetime.timedelta(seconds=round(pace * (self.total - self.step)))} left")
        return "  ".join(parts)


def format_count(number: float) -> str:
    for scale, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * scale:
            return f"{number / scale:.3g}{suffix}"
    return f"{number:.0f}"


def format_return(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
