"""A run's progress and live learning curves, in a notebook's cell."""

import time
from html import escape
from typing import Self

from jaxrl_gpu.config import Config
from jaxrl_gpu.core.population import MetricsRow, members_of
from jaxrl_gpu.report import curves
from jaxrl_gpu.report.page import chart, legend_key
from jaxrl_gpu.training.progress import Monitor

_REDRAW_SECONDS = 0.5
_DRAWING_SHARE = 0.02  # the curves are redrawn so rarely that they take only this share of the time


class NotebookMonitor(Monitor):
    """One output of a cell, which is redrawn as the run trains."""

    keeps_result = True

    def __init__(self) -> None:
        from IPython.display import display

        super().__init__()
        self._output = display({"text/plain": "Starting"}, raw=True, display_id=True)
        self._next_text = self._next_curves = 0.0
        self._curves, self._rows = "", list[MetricsRow]()

    def stage(self, text: str) -> None:
        self._draw(text)

    def begin(self, config: Config, stepping: str, step: int, total: int) -> None:
        super().begin(config, stepping, step, total)
        self._members = members_of(config.seed, config.num_seeds, config.sweep)
        self._draw("Training")

    def advance(self, step: int) -> None:
        super().advance(step)
        if time.monotonic() >= self._next_text:
            self._draw(self.status())

    def log(self, rows: list[MetricsRow]) -> None:
        super().log(rows)
        self._rows += rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        how = "Failed" if error_type else "Finished" if self.step >= self.total else "Stopped"
        self._next_curves = 0.0
        self._draw(f"{how} at step {self.step:,} of {self.total:,}." if self.total else f"{how}.")

    def _learning_curves(self) -> str:
        lines = curves.lines_of(self._members, self._rows)
        drawn = [chart(lines, metric) for metric in curves.RETURNS]
        boxes = "".join(f'<div style="width:440px">{html}</div>' for html in drawn if html)
        keys = [legend_key(k) + escape(line.label) for k, line in enumerate(lines)]
        legend = f"<div>{' &ensp; '.join(keys)}</div>" * (len(lines) > 1)
        return f'<div style="display:flex;flex-wrap:wrap;font-size:12px">{boxes}</div>{legend}'

    def _draw(self, text: str) -> None:
        started = time.monotonic()
        if self._rows and started >= self._next_curves:
            self._curves = self._learning_curves()
            spent = time.monotonic() - started
            # The first drawing also imports Matplotlib, so it says little about the next.
            self._next_curves = started + (spent / _DRAWING_SHARE if self._next_curves else 1)
        bar = f'<progress value="{self.step}" max="{self.total or 1}"></progress>'
        html = f"<div>{escape(self.headline)}</div><div>{bar} {escape(text)}</div>{self._curves}"
        self._output.update({"text/html": html, "text/plain": text}, raw=True)
        self._next_text = started + _REDRAW_SECONDS
