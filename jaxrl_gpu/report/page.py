"""The report's HTML. Every name and setting goes through `escape`."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from jaxrl_gpu.core import population
from jaxrl_gpu.report import curves
from jaxrl_gpu.report.comparison import Comparison, RunData
from jaxrl_gpu.report.curves import ACROSS, RETURNS, Line
from jaxrl_gpu.report.tables import format_number, rounded
from jaxrl_gpu.storage.format.encoding import short_name
from jaxrl_gpu.support.statistics import Estimate

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1180px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.6em }
.grid { display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(min(100%, 340px), 1fr)) }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(100%, 460px), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 } img { max-width: 100%; border-radius: 4px }
.table { overflow-x: auto } table { border-collapse: collapse }
td, th { padding: .25em 1.2em .25em 0; min-width: 5em; text-align: left; border-bottom: 1px solid #8884 }
.differs { background: #e69f0030 }
</style>"""
_BANDS = "<p>Lines are interquartile means over seeds, and bands the interquartile range.</p>"


class _SweepPoint(NamedTuple):
    """The seeds of one point of one run's sweep: one line in every chart."""

    line: Line
    run: RunData
    rank: population.Rank | None


def page(runs: Sequence[RunData], compared: Comparison | None = None) -> str:
    names = collections.Counter(run.name for run in runs)
    numbered = [r._replace(name=f"{r.name} ({k})") for k, r in enumerate(runs, 1)]
    runs = [own if names[r.name] > 1 else r for r, own in zip(runs, numbered, strict=True)]
    points = [point for run in runs for point in _sweep_points(run, named=len(runs) > 1)]
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    lines = [point.line for point in points]
    metrics = {*population.metrics_in(row for run in runs for row in run.rows)} - {*RETURNS}
    learner = sorted(name for name in metrics if not name.startswith(("train/", "eval/", "env/")))
    adjusted = sorted(name for name in metrics if name.startswith("env/"))
    episodes = sorted(metrics - {*learner, *adjusted})
    returns = [chart(lines, name, across) for name in RETURNS for across in ACROSS]
    banded = any(run.record.config["num_seeds"] > 1 for run in runs)
    parts = [
        f"{_HEAD}<title>{title}</title><h1>{title}</h1>",
        _summary(points),
        _pooled(compared) if compared and len(runs) > 1 else "",
        _BANDS * banded,
        _section("Learning", returns, "wide") or "<p>No episode has ended yet.</p>",
        _section("The policy in motion", map(_video, runs)),
        _section("Losses and speed", (chart(lines, name) for name in learner)),
        _section("Adjustable values", (chart(lines, name) for name in adjusted)),
        _section("Episodes", (chart(lines, name) for name in episodes)),
        "<h2>Settings</h2>",
        _settings(runs),
    ]
    # A name on disk need not be valid Unicode.
    return "\n".join([*parts, "</html>\n"]).encode(errors="replace").decode()


def _sweep_points(run: RunData, named: bool) -> Iterator[_SweepPoint]:
    members = run.record.members
    ranks, sweep = population.ranking(members, run.rows), population.points(members)
    for line, (settings, _) in zip(curves.lines_of(members, run.rows), sweep, strict=True):
        rank = next((rank for rank in ranks if rank.settings == settings), None)
        label = f"{run.name}: {line.label}" if named and line.label else line.label or run.name
        yield _SweepPoint(line._replace(label=label), run, rank)


def _section(title: str, figures: Iterable[str], kind: str = "") -> str:
    body = "\n".join(filter(None, figures))
    return body and f'<h2>{title}</h2><div class="grid {kind}">{body}</div>'


def chart(lines: Sequence[Line], metric: str, across: str = "step") -> str:
    """A `<figure>` of one metric. Empty if no line has the metric."""
    if not (drawn := curves.curves_of(lines, metric, across, curves.middle_half)):
        return ""
    from jaxrl_gpu.report import figures

    title = escape(RETURNS.get(metric, metric))
    style = "width:100%;height:auto;fill:currentColor"
    svg = figures.svg(drawn, across).replace("<svg", f'<svg style="{style}"', 1)
    image = f'<div role="img" aria-label="{title} by {ACROSS[across]}">{svg}</div>'
    return f'<figure style="margin:0"><figcaption>{title}</figcaption>{image}</figure>'


def legend_key(style: int) -> str:
    """A short line in the style of a curve."""
    color, dashes = curves.line_style(style)
    box = "display:inline-block;width:20px;margin-right:6px;vertical-align:middle"
    return f'<span style="{box};border-top:3px {dashes} {color}"></span>'


def _video(run: RunData) -> str:
    return run.video and f"<figure><figcaption>{escape(run.name)}</figcaption>{run.video}</figure>"


def _table(head: Sequence[str], rows: Iterable[str]) -> str:
    cells = "".join(f"<th>{escape(text)}</th>" for text in head)
    return f'<div class="table"><table><tr>{cells}</tr>{"".join(rows)}</table></div>'


def _cells(texts: Iterable[str]) -> str:
    return "".join(f"<td>{escape(text)}</td>" for text in texts)


def _summary(points: Sequence[_SweepPoint]) -> str:
    rows = []
    for index in np.argsort([-g.rank.iqm if g.rank else np.inf for g in points], kind="stable"):
        line, run, rank = points[index]
        label, own = line.label, line.seeds[0]
        config, last = run.record.config, own[-1] if own else {"step": 0, "seconds": 0}
        steps, seeds, result = format_number(last["step"]), str(config["num_seeds"]), "–"
        if last["step"] < config["total_steps"]:
            steps += f" of {format_number(config['total_steps'])}"
        if rank is not None:
            low, result, high = map(format_number, (rank.low, rank.iqm, rank.high))
            result += f" ({low} to {high})" if len(rank.members) > 1 else ""
            seeds += f", {len(rank.failed)} failed" if rank.failed else ""
        agent, env = short_name(config["agent"]), short_name(config["env"])
        facts = agent, env, seeds, steps, f"{last['seconds']:,.0f} s", result
        rows.append(f"<tr><td>{legend_key(int(index))}{escape(label)}</td>{_cells(facts)}</tr>")
    several = any(point.rank and len(point.rank.members) > 1 for point in points)
    head = "Run", "Agent", "Environment", "Seeds", "Steps", "Time"
    return _table([*head, "Last return" + ": IQM (95% interval)" * several], rows)


def _pooled(compared: Comparison) -> str:
    def formatted(estimate: Estimate) -> str:
        iqm, low, high = rounded(estimate)
        return iqm if estimate.low == estimate.high else f"{iqm} ({low} to {high})"

    rows = []
    for score in compared.scores:
        group, failed = score.group, sum(seed.failed for seed in score.group.seeds)
        seeds = str(len(group.seeds)) + f", {failed} failed" * bool(failed)
        step, metric = format_number(score.step), RETURNS[score.metric]
        rows.append([group.task, group.method, seeds, step, metric, formatted(score.estimate)])
    for method, estimate in compared.across_tasks.items():
        rows.append(["All tasks", method, "", "", "Normalised return", formatted(estimate)])
    head = "Task", "Method", "Seeds", "Steps", "Measure", "IQM (95% interval)"
    return "<h2>By method</h2>" + _table(head, (f"<tr>{_cells(row)}</tr>" for row in rows))


def _settings(runs: Sequence[RunData]) -> str:
    columns = [run.record.as_text() for run in runs]
    rows = []
    for name in dict.fromkeys(name for column in columns for name in column):
        values = [column.get(name, "") for column in columns]
        mark = ' class="differs"' * (len(set(values)) > 1)
        rows.append(f"<tr{mark}>{_cells([name, *values])}</tr>")
    return _table(["", *(run.name for run in runs)], rows)
