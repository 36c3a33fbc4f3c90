"""From rows of metrics to curves: a line through the seeds' interquartile means, and a band."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_gpu.core import population
from jaxrl_gpu.core.population import FAILED, Member, MetricsRow
from jaxrl_gpu.support import statistics

RETURNS = {"eval/return": "Evaluation return", "train/return": "Training return"}
ACROSS = {"step": "steps", "seconds": "seconds"}

COLORS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #7f7f7f #8c6d31".split()
"""Mostly Okabe and Ito's palette, which color-blind readers can tell apart."""

_DASHES = "solid", "dashed", "dotted"
_MAX_POINTS = 200


class Line(NamedTuple):
    """The seeds that were trained with the same settings, each as its rows."""

    label: str
    seeds: list[list[MetricsRow]]


class Curve(NamedTuple):
    """A line and its band. `y` is `[3, x]`: the lower edge, the line, and the upper edge."""

    label: str
    style: int
    x: np.ndarray
    y: np.ndarray


Band = Callable[[np.ndarray], Sequence[np.ndarray]]
"""From values `[x, seed]` to a curve's `y`."""


def line_style(style: int) -> tuple[str, str]:
    """The color and the dashes of a numbered style, by names that Matplotlib and CSS share."""
    cycle, color = divmod(style, len(COLORS))
    return COLORS[color], _DASHES[cycle % len(_DASHES)]


def middle_half(values: np.ndarray) -> Sequence[np.ndarray]:
    """The interquartile range: how much seeds differ. Cheap enough for live curves."""
    low, high = np.percentile(values, [25, 75], axis=-1)
    return low, statistics.iqm(values), high


def interval(values: np.ndarray) -> Sequence[np.ndarray]:
    """The 95% confidence interval of the line."""
    found = statistics.estimate([values])
    return found.low, found.iqm, found.high


def lines_of(members: Sequence[Member], rows: Sequence[MetricsRow]) -> list[Line]:
    """One line for each point of a run's sweep."""
    histories = population.histories(rows, len(members))
    return [
        Line(population.label(settings), [histories[k] for k in numbers])
        for settings, numbers in population.points(members)
    ]


def curves_of(lines: Sequence[Line], metric: str, across: str, band: Band) -> list[Curve]:
    """A curve for each line that has the metric."""
    found = []
    for index, line in enumerate(lines):
        x, values = _aligned(line.seeds, metric, across)
        if len(x):
            found.append(Curve(line.label, index, x, _banded(values, band)))
    return found


def _aligned(
    seeds: list[list[MetricsRow]], metric: str, across: str
) -> tuple[np.ndarray, np.ndarray]:
    """`x`, and values `[x, seed]`. Between a seed's rows they are interpolated, and outside NaN.

    From the step at which a seed fails, it scores the worst return that any of these has had.
    """
    known = [[(row[across], row[metric]) for row in rows if metric in row] for rows in seeds]
    x = np.unique([at for points in known for at, _ in points]).astype(float)
    if len(x) > _MAX_POINTS:
        x = x[np.linspace(0, len(x) - 1, _MAX_POINTS).round().astype(int)]
    values = np.full((len(x), len(seeds)), np.nan)
    for k, points in enumerate(known):
        if points:
            own_x, own_y = np.transpose(points)
            values[:, k] = np.interp(x, own_x, own_y, left=np.nan, right=np.nan)
    if metric in RETURNS:
        failed_at = [next((r[across] for r in rows if r.get(FAILED)), np.inf) for rows in seeds]
        values[x[:, None] >= failed_at] = statistics.score_seeds(np.nan, compared_with=values)
    return x, values


def _banded(values: np.ndarray, band: Band) -> np.ndarray:
    """A curve's `y`. Points at which the same seeds have values are computed in one call."""
    alike = collections.defaultdict(list)
    for k, present in enumerate(~np.isnan(values)):
        alike[tuple(present)].append(k)
    y = np.empty((3, len(values)))
    for present, places in alike.items():
        y[:, places] = band(values[places][:, list(present)])
    return y
