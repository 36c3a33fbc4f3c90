"""Every plot, drawn with Matplotlib. Importing it is slow, so this module is imported on first use.

Users' names are drawn as they are, and never parsed as mathtext.
"""

import io
import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, cast

import matplotlib as mpl
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxrl_gpu.report.curves import ACROSS, RETURNS, Curve, line_style
from jaxrl_gpu.report.tables import format_number
from jaxrl_gpu.support.files import replacing
from jaxrl_gpu.support.imports import in_notebook
from jaxrl_gpu.support.statistics import Estimate

_COLUMNS, _PANEL_INCHES = 3, (3.4, 2.6)
_LEGEND_ROW_INCHES = 0.22
_WEB_STYLE = {
    "axes.edgecolor": "gray",  # visible on a light and on a dark page
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "",  # the same curves give the same file
}
_VERBATIM: dict[Any, bool] = {"text.parse_math": False, "text.usetex": False}


def draw_curves(axes: Axes, curves: Sequence[Curve], across: str) -> list[Line2D]:
    """Draws each curve as a line in its band, and returns the lines."""
    lines = []
    for curve in curves:
        color, dashes = line_style(curve.style)
        low, middle, high = curve.y
        marker = "o" if len(curve.x) == 1 else ""
        lines += axes.plot(curve.x, middle, c=color, ls=dashes, marker=marker, label=curve.label)
        if (low != high).any():
            axes.fill_between(curve.x, low, high, color=color, alpha=0.2, linewidth=0)
    axes.set_xlabel(ACROSS[across].capitalize())
    axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return lines


def svg(curves: Sequence[Curve], across: str) -> str:
    """An `<svg>` element for a web page. It is transparent, and its text inherits the CSS `fill`."""
    with mpl.style.context(["default", _WEB_STYLE]):
        figure = Figure((4.6, 2.6))
        # Fixed margins and few ticks, since Matplotlib spends most of its time measuring text.
        axes = figure.add_axes((0.15, 0.16, 0.81, 0.81))
        axes.locator_params(nbins=5)
        axes.xaxis.set_label_coords(0.5, -0.11)
        axes.yaxis.set_label_coords(0, 0)
        axes.set_title("", y=1)
        for number, line in enumerate(draw_curves(axes, curves, across)):
            line.set_gid(f"curve{number}")
        for band in axes.collections:
            band.set_gid("band")
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(lambda value, _: format_number(value))
        low, high = axes.get_ylim()
        if high - low < 5e-3 * abs(high):  # the ticks' four digits would all be the same
            axes.set_ylim(low - abs(low) / 100, high + abs(high) / 100)
        file = io.StringIO()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)

    text = file.getvalue().replace('<g id="band">', '<g class="band">')
    for number, curve in enumerate(curves):
        tooltip = escape(f"{curve.label}: {format_number(curve.y[1, -1])}")
        text = text.replace(f'<g id="curve{number}">', f'<g class="curve"><title>{tooltip}</title>')
    return text[text.index("<svg") :]


def plot(curves: Sequence[Curve], metric: str, across: str, axes: Axes | None) -> Figure:
    """Adds the curves to the user's `axes`, or to a new figure that `pyplot.show` will show."""
    if axes is None:
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(figsize=(6, 3.8), layout="constrained")
        if in_notebook():  # which would show it twice: as an open figure, and as the result
            pyplot.close(figure)
    first = len(axes.lines)
    draw_curves(axes, [c._replace(style=first + c.style) for c in curves], across)
    axes.set_ylabel(RETURNS.get(metric, metric), parse_math=False, usetex=False)
    named = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    if named:
        with mpl.rc_context(_VERBATIM):
            axes.legend(named, [str(line.get_label()) for line in named], frameon=False)
    return cast(Figure, axes.get_figure(root=True))


@mpl.rc_context(_VERBATIM)
def panels(tasks: Mapping[str, Sequence[Curve]], metric: str, across: str) -> Figure:
    """One panel for each task, above a shared legend."""
    columns, rows = min(len(tasks), _COLUMNS), math.ceil(len(tasks) / _COLUMNS)
    width, height = _PANEL_INCHES
    names = {curve.label for curves in tasks.values() for curve in curves}
    legend_height = _LEGEND_ROW_INCHES * math.ceil(len(names) / columns)
    figure = Figure((columns * width, rows * height + legend_height), layout="constrained")
    lines: dict[str, Line2D] = {}
    for place, (task, curves) in enumerate(tasks.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set_title(task, fontsize="medium")
        axes.set_ylabel(RETURNS.get(metric, metric), parse_math=False)
        for curve, line in zip(curves, draw_curves(axes, curves, across), strict=True):
            lines[curve.label] = line
    handles, labels = list(lines.values()), list(lines)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


@mpl.rc_context(_VERBATIM)
def intervals(estimates: Mapping[str, Estimate], styles: Mapping[str, int], xlabel: str) -> Figure:
    """A row for each method: a bar over its interval, and a mark at its interquartile mean."""
    figure = Figure((4.5, 0.9 + 0.35 * len(estimates)))
    axes = figure.add_subplot()
    axes.use_sticky_edges = False  # or the axis would hide a mark at its end
    for row, (method, found) in enumerate(estimates.items()):
        color, _ = line_style(styles[method])
        axes.barh(row, found.high - found.low, 0.6, left=found.low, color=color, alpha=0.6)
        axes.vlines(found.iqm, row - 0.3, row + 0.3, color="black")
    axes.set_yticks(range(len(estimates)), list(estimates), parse_math=False)
    axes.set_xlabel(xlabel)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


@mpl.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"})
def save(figure: Figure, folder: Path, name: str) -> None:
    """Writes a PDF and an SVG whose text can be searched and edited, with no Type 3 font."""
    for suffix in ("pdf", "svg"):
        with replacing(folder / f"{name}.{suffix}") as partial:
            figure.savefig(partial, bbox_inches="tight")
