"""What a run shows in a notebook: its progress, a live curve, and a video that plays in place."""

import os
import sys
import time
from html import escape

from jaxrl_gpu import population
from jaxrl_gpu.config import Config
from jaxrl_gpu.files import output_file, replacing
from jaxrl_gpu.population import Row
from jaxrl_gpu.report import charts, curves
from jaxrl_gpu.report.page import moving_picture
from jaxrl_gpu.report.video import SUFFIXES, Film
from jaxrl_gpu.training.monitor import Tracker

_REDRAW_SECONDS = 0.5
_DRAWING_SHARE = 0.02
"""A large population's curves are redrawn so rarely that they take only this share of the time."""


def is_open() -> bool:
    """Whether this process is a notebook's kernel: Jupyter's, Colab's or an editor's."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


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
        self._rows: list[Row] = []
        self._draw("Training")

    def advance(self, step: int) -> None:
        super().advance(step)
        if time.monotonic() >= self._next_drawing:
            self._draw(self.status())

    def log(self, rows: list[Row]) -> None:
        super().log(rows)
        self._rows += rows

    def end(self, how: str) -> None:
        self._draw(f"{how} at step {self.step:,} of {self.total:,}." if self.total else f"{how}.")

    def _draw(self, text: str) -> None:
        started = time.monotonic()
        bar = f'<progress value="{self.step}" max="{self.total or 1}"></progress>'
        html = f"<div>{escape(self.headline)}</div><div>{bar} {escape(text)}</div>{self._charts()}"
        self._output.update({"text/html": html, "text/plain": text}, raw=True)
        spent = time.monotonic() - started
        self._next_drawing = started + max(_REDRAW_SECONDS, spent / _DRAWING_SHARE)

    def _charts(self) -> str:
        if not self.total:
            return ""
        lines = curves.lines_of(self._members, self._rows)
        drawn = [charts.chart(lines, metric) for metric in curves.RETURNS]
        boxes = "".join(f'<div style="width:440px">{chart}</div>' for chart in drawn if chart)
        keys = [charts.key(k) + escape(line.label) for k, line in enumerate(lines)]
        legend = f"<div>{' &ensp; '.join(keys)}</div>" * (len(lines) > 1)
        style = "display:flex;flex-wrap:wrap;font-size:12px;fill:currentColor"
        return f'<div style="{style}">{boxes}</div>{legend}'


class Video:
    """A policy in motion. As the last value of a notebook's cell, it plays there."""

    def __init__(self, film: Film) -> None:
        self._film = film

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .mp4 (with the `video` extra), .gif or .webp file."""
        with replacing(output_file(path, SUFFIXES)) as partial:
            self._film.write(partial)

    def _repr_html_(self) -> str:
        return moving_picture(self._film.animation("WEBP"))

    def __repr__(self) -> str:
        return "Video(it plays in a notebook; elsewhere, call save)"
