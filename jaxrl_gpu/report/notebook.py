"""What a run shows in a notebook: its progress, a live curve, and a video that plays in place."""

import os
from html import escape
from typing import TYPE_CHECKING

from jaxrl_gpu.core import population
from jaxrl_gpu.core.population import Member, MetricsRow
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.report import curves
from jaxrl_gpu.report.page import chart, legend_key, video_tag
from jaxrl_gpu.report.video import SUFFIXES, Film
from jaxrl_gpu.support.files import output_file, replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def learning_curves(members: list[Member], rows: list[MetricsRow]) -> str:
    """The returns so far, as HTML."""
    lines = curves.lines_of(members, rows)
    drawn = [chart(lines, metric) for metric in curves.RETURNS]
    boxes = "".join(f'<div style="width:440px">{html}</div>' for html in drawn if html)
    keys = [legend_key(k) + escape(line.label) for k, line in enumerate(lines)]
    legend = f"<div>{' &ensp; '.join(keys)}</div>" * (len(lines) > 1)
    style = "display:flex;flex-wrap:wrap;font-size:12px"
    return f'<div style="{style}">{boxes}</div>{legend}'


def plot(
    members: list[Member],
    history: list[MetricsRow],
    metric: str | None,
    *,
    across: str,
    ax: "Axes | None",
    label: str,
) -> "Figure":
    """See `Result.plot`."""
    from jaxrl_gpu.report import figures

    logged = population.metrics_in(history)
    metric = metric or next((name for name in curves.RETURNS if name in logged), None)
    if metric is None:
        raise UsageError("There is no return to plot, since no episode has ended yet.")
    metric, across = choose("metric", metric, logged), choose("axis", across, curves.ACROSS)
    lines = [
        line._replace(label=", ".join(filter(None, (label, line.label))))
        for line in curves.lines_of(members, history)
    ]
    drawn = curves.curves_of(lines, metric, across, curves.interval)
    return figures.plot(drawn, metric, across, ax)


class Video:
    """A video of a policy. As the last value of a notebook's cell, it plays inline."""

    def __init__(self, film: Film) -> None:
        self._film = film

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .mp4 (with the `video` extra), .gif or .webp file."""
        with replacing(output_file(path, SUFFIXES)) as partial:
            self._film.write(partial)

    def _repr_html_(self) -> str:
        return video_tag(self._film.animation("WEBP"))

    def __repr__(self) -> str:
        return "Video(it plays in a notebook; elsewhere, call save)"
