"""A report's files for a paper: figures as PDF and SVG, and tables as CSV and LaTeX."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxrl_gpu.core import population
from jaxrl_gpu.report import figures, tables
from jaxrl_gpu.report.comparison import Comparison, FinalReturn, SeedGroup, caveats
from jaxrl_gpu.report.curves import ACROSS, RETURNS, Curve, curves_of, interval
from jaxrl_gpu.report.tables import CsvValue, NotedEstimate
from jaxrl_gpu.support.statistics import Estimate

_MAX_NAME_LENGTH = 100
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
        group, seeds = score.group, len(score.group.seeds)
        failed, cells = sum(s.failed for s in group.seeds), _cells(score.estimate, seeds)
        rows.append([group.task, group.method, score.metric, score.step, seeds, failed, *cells])
    head = "task method metric step seeds failed iqm low high".split()
    tables.write_csv(folder / "returns.csv", head, rows)

    found = {}
    for score in compared.scores:
        note = caveats(score, compared.scores)
        found[score.group.task, score.group.method] = NotedEstimate(score.estimate, note)
    methods = list(dict.fromkeys(method for _, method in found))
    grid: list[list[str | NotedEstimate]] = [
        [method, *(found.get((task, method), "") for task in compared.scales)] for method in methods
    ]
    tables.write_latex(folder / "returns.tex", ["Method", *compared.scales], grid)


def _cells(estimate: Estimate, seeds: int) -> list[CsvValue]:
    """The IQM and its interval, which is empty for a single seed."""
    iqm, low, high = map(float, estimate)
    return [iqm, low, high] if seeds > 1 else [iqm, None, None]


def _write_seeds(folder: Path, scores: Sequence[FinalReturn]) -> None:
    rows: list[list[CsvValue]] = []
    for score in scores:
        task, method = score.group.task, score.group.method
        for seed, value in zip(score.group.seeds, score.returns, strict=True):
            cell = value if math.isfinite(value) else None
            rows.append([task, method, seed.seed, cell, seed.failed, seed.run, seed.commit])
    head = "task method seed return failed run commit".split()
    tables.write_csv(folder / "seeds.csv", head, rows)


def _write_across_tasks(folder: Path, compared: Comparison, styles: Mapping[str, int]) -> None:
    for stale in ("csv", "tex", "pdf", "svg"):  # left by an earlier report
        (folder / f"{_ACROSS_TASKS}.{stale}").unlink(missing_ok=True)
    (folder / "scales.csv").unlink(missing_ok=True)
    if not (found := compared.across_tasks):
        return
    scales: list[list[CsvValue]] = [[task, *scale] for task, scale in compared.scales.items()]
    tables.write_csv(folder / "scales.csv", ["task", "low", "high"], scales)
    rows = []
    for method, estimate in found.items():
        fewest = min(len(s.returns) for s in compared.scores if s.group.method == method)
        rows.append([method, len(scales), *_cells(estimate, fewest)])
    tables.write_csv(folder / f"{_ACROSS_TASKS}.csv", "method tasks iqm low high".split(), rows)
    title = "Normalised return (IQM)"
    lines = [(method, NotedEstimate(estimate)) for method, estimate in found.items()]
    tables.write_latex(folder / f"{_ACROSS_TASKS}.tex", ["Method", title], lines)
    figures.save(figures.intervals(found, styles, title), folder, _ACROSS_TASKS)


def _write_curves(folder: Path, groups: Sequence[SeedGroup], styles: Mapping[str, int]) -> None:
    """A figure for each metric, and a CSV file with the numbers of all curves."""
    rows: list[list[CsvValue]] = []
    for name, metric, across in _charts(groups):
        panels: dict[str, list[Curve]] = {}
        for group in groups:
            for curve in curves_of([group.line], metric, across, interval):
                panels.setdefault(group.task, []).append(curve._replace(style=styles[group.method]))
                for x, (low, iqm, high) in zip(curve.x.tolist(), curve.y.T, strict=True):
                    values = _cells(Estimate(iqm, low, high), len(group.seeds))
                    rows.append([group.task, group.method, metric, across, x, *values])
        figures.save(figures.panels(panels, metric, across), folder, name)
    head = "task method metric across x iqm low high".split()
    tables.write_csv(folder / "curves.csv", head, rows)


def _charts(groups: Sequence[SeedGroup]) -> Iterator[tuple[str, str, str]]:
    """A file's name, its metric and its axis. A metric's own name may hold anything."""
    taken = {_ACROSS_TASKS}
    for metric in population.metrics_in(r for e in groups for s in e.seeds for r in s.rows):
        for across in ACROSS if metric in RETURNS else ["step"]:
            words = re.findall(r"[a-z0-9_]+", metric.lower()) + ["by-seconds"] * (across != "step")
            name = "-".join(words)[:_MAX_NAME_LENGTH] or "metric"
            name += f"-{len(taken)}" * (name in taken)
            taken.add(name)
            yield name, metric, across
