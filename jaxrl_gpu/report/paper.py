"""A report's files for a paper: figures as PDF and SVG, and tables as CSV and LaTeX."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from jaxrl_gpu.core import population
from jaxrl_gpu.report import figures, tables
from jaxrl_gpu.report.comparison import Comparison, Entry, Score, caveats
from jaxrl_gpu.report.curves import ACROSS, RETURNS, Curve, curves_of, interval
from jaxrl_gpu.report.tables import Cell, Noted
from jaxrl_gpu.support.statistics import Estimate

_LONGEST_NAME = 100
_ACROSS_TASKS = "across-tasks"


def write(folder: Path, compared: Comparison) -> None:
    styles = {name: k for k, name in enumerate(dict.fromkeys(e.method for e in compared.entries))}
    _write_returns(folder, compared)
    _write_seeds(folder, compared.scores)
    _write_curves(folder, compared.entries, styles)
    _write_across_tasks(folder, compared, styles)


def _write_returns(folder: Path, compared: Comparison) -> None:
    rows = []
    for score in compared.scores:
        entry, failed = score.entry, sum(seed.failed for seed in score.entry.seeds)
        about = entry.task, entry.method, score.metric, score.step, len(entry.seeds), failed
        rows.append([*about, *_cells(score.estimate, len(entry.seeds))])
    head = "task method metric step seeds failed iqm low high".split()
    tables.write_csv(folder / "returns.csv", head, rows)

    found = {
        (score.entry.task, score.entry.method): Noted(
            score.estimate, caveats(score, compared.scores)
        )
        for score in compared.scores
    }
    methods = list(dict.fromkeys(method for _, method in found))
    grid: list[list[str | Noted]] = [
        [method, *(found.get((task, method), "") for task in compared.scales)] for method in methods
    ]
    tables.write_latex(folder / "returns.tex", ["Method", *compared.scales], grid)


def _cells(estimate: Estimate, seeds: int) -> list[Cell]:
    """One seed gives no interval."""
    iqm, low, high = map(float, estimate)
    return [iqm, low, high] if seeds > 1 else [iqm, None, None]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _write_seeds(folder: Path, scores: Sequence[Score]) -> None:
    rows: list[list[Cell]] = [
        [score.entry.task, score.entry.method, seed.seed, value, seed.failed, seed.run, seed.commit]
        for score in scores
        for seed, value in zip(score.entry.seeds, map(_finite, score.returns), strict=True)
    ]
    tables.write_csv(
        folder / "seeds.csv", "task method seed return failed run commit".split(), rows
    )


def _write_across_tasks(folder: Path, compared: Comparison, styles: Mapping[str, int]) -> None:
    for stale in ("csv", "tex", "pdf", "svg"):  # an earlier report's would pass for this one's
        (folder / f"{_ACROSS_TASKS}.{stale}").unlink(missing_ok=True)
    (folder / "scales.csv").unlink(missing_ok=True)
    if not (found := compared.across_tasks):
        return
    scales: list[list[Cell]] = [[task, *scale] for task, scale in compared.scales.items()]
    tables.write_csv(folder / "scales.csv", ["task", "low", "high"], scales)
    rows = []
    for method, estimate in found.items():
        fewest = min(len(s.returns) for s in compared.scores if s.entry.method == method)
        rows.append([method, len(scales), *_cells(estimate, fewest)])
    tables.write_csv(folder / f"{_ACROSS_TASKS}.csv", "method tasks iqm low high".split(), rows)
    title = "Normalised return (IQM)"
    tables.write_latex(
        folder / f"{_ACROSS_TASKS}.tex",
        ["Method", title],
        [(k, Noted(v)) for k, v in found.items()],
    )
    _save(figures.intervals(found, styles, title), folder, _ACROSS_TASKS)


def _write_curves(folder: Path, entries: Sequence[Entry], styles: Mapping[str, int]) -> None:
    """A figure for each metric, and the numbers of them all."""
    rows: list[list[Cell]] = []
    for name, metric, across in _charts(entries):
        panels: dict[str, list[Curve]] = {}
        for entry in entries:
            for curve in curves_of([entry.line], metric, across, interval):
                panels.setdefault(entry.task, []).append(curve._replace(style=styles[entry.method]))
                for x, (low, iqm, high) in zip(curve.x.tolist(), curve.y.T, strict=True):
                    values = _cells(Estimate(iqm, low, high), len(entry.seeds))
                    rows.append([entry.task, entry.method, metric, across, x, *values])
        _save(figures.panels(panels, metric, across), folder, name)
    tables.write_csv(
        folder / "curves.csv", "task method metric across x iqm low high".split(), rows
    )


def _charts(entries: Sequence[Entry]) -> Iterator[tuple[str, str, str]]:
    """A file's name, its metric and its axis. A metric's own name may hold anything."""
    taken = {_ACROSS_TASKS}
    for metric in population.metrics_in(r for e in entries for s in e.seeds for r in s.rows):
        for across in ACROSS if metric in RETURNS else ["step"]:
            words = re.findall(r"[a-z0-9_]+", metric.lower()) + ["by-seconds"] * (across != "step")
            name = "-".join(words)[:_LONGEST_NAME] or "metric"
            name += f"-{len(taken)}" * (name in taken)
            taken.add(name)
            yield name, metric, across


def _save(figure: Figure, folder: Path, name: str) -> None:
    for suffix in ("pdf", "svg"):
        figures.save(figure, folder / f"{name}.{suffix}")
