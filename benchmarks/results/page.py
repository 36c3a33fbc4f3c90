"""docs/results.md and its figures, from the records."""

from __future__ import annotations

from statistics import median

import numpy as np

from benchmarks.results import records
from benchmarks.results.goals import GROUPS, Goal
from benchmarks.runs import ROOT
from jaxrl_gpu.report.curves import COLORS, Curve
from jaxrl_gpu.report.figures import svg
from jaxrl_gpu.report.tables import format_number
from jaxrl_gpu.support.files import write_whole

DOCS = ROOT / "docs"
_HEAD = """# Results

`python -m benchmarks results` writes this page. It trains each config that has no record of its present
settings with the present version, and can be stopped and continued. With configs' names after it, it trains
only those. A row of an earlier version has not been run with the present one.

A return is the last evaluation's: the mean over deterministic episodes. No config was tuned on a
seed that is listed. A target holds for every seed, unless it
says median, and its minutes are for two cores. Ours are the median of the whole command from a cold start.
On one core they are its processor time.

Our steps are cheap, and most configs take more of them than the published run did. The last column says
so. In a figure, each line is a seed, and the dashed one is the published return.
"""
_NOTES = {
    "Gymnasium's MuJoCo tasks": (
        "They train in [our JAX copies](environments.md#gymnasiums-mujoco-tasks), and are evaluated "
        "in Gymnasium itself. In training, `humanoid_v5` is paid more for speed. We found no "
        "published table for v5.\n\n"
        "`ant_v5` finds one of two gaits. Some seeds turn by 45° and row with two legs, for "
        "about 6,300. The others hop on all four, for 4,000 to 4,300."
    ),
    "Playground's DM Control tasks": (
        "All are evaluated on the stock task. In training, `finger_spin` has a smoother reward, and "
        "`humanoid_walk_flash_sac` ends an episode at a fall."
    ),
    "Robots": ("[Robots](robots.md#how-well-they-walk) has more runs, and says how they walk."),
    "Brax's tasks": "They differ from Gymnasium's tasks of the same names, and by back end.",
    "Small tasks": "The rocket's figure is its share of landings.",
}
_TABLE = """| Config | Version | Return by seed | Target | Steps | Minutes | Published |
|---|---|---|---|--:|--:|---|"""


def write() -> None:
    parts = [_HEAD]
    figures: dict[str, str] = {}
    for title, goals in GROUPS.items():
        done = {name: kept for name in goals if (kept := list(records.read(name).values()))}
        parts += [f"## {title}\n", *([f"{_NOTES[title]}\n"] if title in _NOTES else [])]
        if done:
            parts += [_TABLE, *(_row(name, goals[name], kept) for name, kept in done.items()), ""]
            parts += [*(f"![{name}](results/{name}.svg)" for name in done), ""]
        if missing := [f"`{name}`" for name in goals if name not in done]:
            parts.append(f"No record: {', '.join(missing)}.\n")
        figures |= {f"{name}.svg": _figure(name, goals[name], kept) for name, kept in done.items()}
    (folder := DOCS / "results").mkdir(exist_ok=True)
    for stale in (path for path in folder.glob("[!.]*.svg") if path.name not in figures):
        stale.unlink()
    for name, figure in figures.items():
        write_whole(folder / name, figure)
    write_whole(DOCS / "results.md", "\n".join(parts))


def _row(name: str, goal: Goal, kept: list[records.Record]) -> str:
    scores, steps = [record.score for record in kept], kept[0].steps[-1]
    minutes = median(record.seconds for record in kept) / 60
    one_core = all(record.machine.startswith("1 × ") for record in kept)
    slower = "met, but **slower**" + " on one core" * one_core
    verdict = "met" if minutes <= (goal.minutes or minutes) else slower
    verdict = verdict if goal.over_seeds(scores) >= goal.score else "**missed**"
    target = _score(goal.score) + " as the median" * (goal.over_seeds is median)
    target += f" in {goal.minutes:g} min" if goal.minutes else ""
    machines = "; ".join(dict.fromkeys(record.machine for record in kept))
    seeds = ", ".join(str(record.seed) for record in kept)
    cells = (
        f"[`{name}`](../configs/{name}.py)",
        ", ".join(dict.fromkeys(record.version for record in kept)),
        f"{', '.join(map(_score, scores))} (seed{'s' * (len(kept) > 1)} {seeds})",
        f"{target}: {verdict}",
        format_number(float(f"{steps:.2g}")),
        f"{minutes:.1f} ({machines})",
        _published(goal, steps),
    )
    return f"| {' | '.join(cells)} |"


def _score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _published(goal: Goal, steps: int) -> str:
    if goal.published is None:
        return ""
    score, budget, source = goal.published
    if budget is None:
        return f"{_score(score)}: {source}. Its budget is unconfirmed."
    more = f" We took {steps / budget:.2g} × as many." * (steps > 1.05 * budget)
    return f"{_score(score)} at {format_number(budget)} steps: {source}.{more}"


def _figure(name: str, goal: Goal, kept: list[records.Record]) -> str:
    curves = [
        Curve(f"Seed {record.seed}", k, np.array(record.steps), np.array([record.scores] * 3))
        for k, record in enumerate(kept)
    ]
    if goal.published is not None:
        ends, dashed_grey = np.array([0, kept[0].steps[-1]]), len(COLORS) + 6
        curves.append(Curve("Published", dashed_grey, ends, np.full((3, 2), goal.published.score)))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="330" viewBox="0 0 440 272" font-size="13" '
        f'font-family="sans-serif"><rect width="440" height="272" fill="white"/><text x="56" y="18" '
        f'font-weight="bold">{name}</text>'
        f'<g transform="translate(0 22)">{svg(curves, "step")}</g></svg>\n'
    )
