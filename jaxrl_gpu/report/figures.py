"""Matplotlib figures. Users' names are drawn as they are, and never read as mathematics."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from jaxrl_gpu.report.charts import COLOURS, number
from jaxrl_gpu.report.curves import ACROSS, RETURNS, Curve
from jaxrl_gpu.support.files import replacing
from jaxrl_gpu.support.imports import in_notebook
from jaxrl_gpu.support.statistics import Estimate

_DASHES = "-", "--", ":", "-."
_COLUMNS, _PANEL_INCHES = 3, (3.4, 2.6)
_LEGEND_ROW_INCHES = 0.22


def _verbatim() -> AbstractContextManager[None]:
    return mpl.rc_context({"text.parse_math": False, "text.usetex": False})


def plot(curves: Sequence[Curve], metric: str, across: str, axes: Axes | None) -> Figure:
    """On the user's `axes`, beside what they already show, or else in a new figure of pyplot's."""
    from matplotlib import pyplot

    if axes is None:
        figure, axes = pyplot.subplots(figsize=(6, 3.8), layout="constrained")
        if in_notebook():  # which would show it twice: as an open figure, and as the result
            pyplot.close(figure)
    with _verbatim():
        first = len(axes.lines)
        _draw(axes, [c._replace(index=first + c.index) for c in curves], metric, across)
        named = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
        if named:
            axes.legend(named, [str(line.get_label()) for line in named], frameon=False)
    return cast(Figure, axes.get_figure(root=True))


def panels(tasks: Mapping[str, Sequence[Curve]], metric: str, across: str) -> Figure:
    """One panel for each task, over a legend that they share."""
    columns, rows = min(len(tasks), _COLUMNS), math.ceil(len(tasks) / _COLUMNS)
    width, height = _PANEL_INCHES
    names = {curve.label for curves in tasks.values() for curve in curves}
    legend_height = _LEGEND_ROW_INCHES * math.ceil(len(names) / columns)
    figure = Figure((columns * width, rows * height + legend_height), layout="constrained")
    lines: dict[str, Line2D] = {}
    with _verbatim():
        for place, (task, curves) in enumerate(tasks.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            axes.set_title(task, fontsize="medium")
            lines |= _draw(axes, curves, metric, across)
        figure.legend(
            [*lines.values()], [*lines], loc="outside lower center", ncols=columns, frameon=False
        )
    return figure


def intervals(estimates: Mapping[str, Estimate], colours: Mapping[str, int], about: str) -> Figure:
    """A row for each method: a bar over its interval, and a mark at its interquartile mean."""
    figure = Figure((4.5, 0.9 + 0.35 * len(estimates)))
    with _verbatim():
        axes = figure.add_subplot()
        axes.use_sticky_edges = False  # or the axis would hide a mark at its end
        for row, (method, found) in enumerate(estimates.items()):
            colour = COLOURS[colours[method] % len(COLOURS)]
            axes.barh(row, found.high - found.low, 0.6, left=found.low, color=colour, alpha=0.6)
            axes.vlines(found.iqm, row - 0.3, row + 0.3, color="black")
        axes.set_yticks(range(len(estimates)), list(estimates), parse_math=False)
        axes.set_xlabel(about)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def save(figure: Figure, path: Path) -> None:
    """Text stays text that can be searched and edited, and a PDF has no Type 3 font."""
    with mpl.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}), replacing(path) as partial:
        figure.savefig(partial, bbox_inches="tight")


def _draw(axes: Axes, curves: Sequence[Curve], metric: str, across: str) -> dict[str, Line2D]:
    lines = {}
    for curve in curves:
        turn, colour = divmod(curve.index, len(COLOURS))
        low, middle, high = curve.y
        look = "o" if len(curve.x) == 1 else _DASHES[turn % len(_DASHES)]
        (lines[curve.label],) = axes.plot(
            curve.x, middle, look, c=COLOURS[colour], label=curve.label
        )
        if (low != high).any():
            axes.fill_between(curve.x, low, high, color=COLOURS[colour], alpha=0.2, linewidth=0)
    axes.set_xlabel(ACROSS[across].capitalize())
    axes.set_ylabel(RETURNS.get(metric, metric), parse_math=False)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return lines
