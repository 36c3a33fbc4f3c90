"""A run's progress and live learning curves, in a notebook's cell."""

import time
from html import escape

from jaxrl_gpu.config import Config
from jaxrl_gpu.core import population
from jaxrl_gpu.core.population import MetricsRow
from jaxrl_gpu.report.notebook import learning_curves
from jaxrl_gpu.training.progress import Tracker

_REDRAW_SECONDS = 0.5
_DRAWING_SHARE = 0.02
"""A large population's curves are redrawn so rarely that they take only this share of the time."""


class Cell(Tracker):
    """One output of a cell, which is redrawn as the run goes on."""

    keeps_result = True

    def __init__(self) -> None:
        from IPython.display import display

        super().__init__()
        self._output = display({"text/plain": "Starting"}, raw=True, display_id=True)
        self._next_drawing = 0.0

    def stage(self, text: str) -> None:
        self._draw(text)

    def begin(self, config: Config, stepping: str, step: int, total: int) -> None:
        super().begin(config, stepping, step, total)
        self._members = population.members_of(config.seed, config.num_seeds, config.sweep)
        self._rows: list[MetricsRow] = []
        self._draw("Training")

    def advance(self, step: int) -> None:
        super().advance(step)
        if time.monotonic() >= self._next_drawing:
            self._draw(self.status())

    def log(self, rows: list[MetricsRow]) -> None:
        super().log(rows)
        self._rows += rows

    def end(self, how: str) -> None:
        self._draw(f"{how} at step {self.step:,} of {self.total:,}." if self.total else f"{how}.")

    def _draw(self, text: str) -> None:
        started = time.monotonic()
        bar = f'<progress value="{self.step}" max="{self.total or 1}"></progress>'
        html = f"<div>{escape(self.headline)}</div><div>{bar} {escape(text)}</div>"
        if self.total:
            html += learning_curves(self._members, self._rows)
        self._output.update({"text/html": html, "text/plain": text}, raw=True)
        spent = time.monotonic() - started
        self._next_drawing = started + max(_REDRAW_SECONDS, spent / _DRAWING_SHARE)
