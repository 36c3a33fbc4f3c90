"""docs/results.md and its figures, from the records."""

from __future__ import annotations

from statistics import median

import numpy as np

from benchmarks.results import records
from benchmarks.results.goals import GROUPS, Goal, Published
from benchmarks.runs import ROOT
from jaxrl_gpu import load_config
from jaxrl_gpu.report.curves import COLORS, Curve
from jaxrl_gpu.report.figures import svg
from jaxrl_gpu.report.tables import format_number
from jaxrl_gpu.support.files import write_atomic

DOCS = ROOT / "docs"
_HEAD = """# Results

```sh
python -m benchmarks results             # trains what has no current record, and writes this page
python -m benchmarks results hopper_v5   # only that config
```

A return is the mean over the final evaluation's deterministic episodes. No config was tuned on a listed seed.
Steps count actions, and "× 4" is an action repeat. Minutes are the median for the whole command from a cold
start (CPU time on one core), on the cores, CPU and JAX shown. A row of an earlier version has not been rerun.

The last column is the best published return that we found, from any algorithm. Compare the budgets too:
our configs are tuned for wall-clock time, not sample efficiency. In a figure, each line is a seed, and the
dashed one is the published return.
"""
_NOTES = {
    "Gymnasium's MuJoCo tasks": (
        "These train in [our JAX ports](environments.md#gymnasiums-mujoco-tasks), and are evaluated "
        "in Gymnasium's v5. The published returns are on v4, since we found none for v5. "
        "`humanoid_v5` trains with a larger forward reward.\n\n"
        "`ant_v5` finds one of two gaits. Some seeds turn by 45° and row with two legs, for "
        "about 6,300. The others hop on all four, for 4,000 to 4,300."
    ),
    "Playground's DM Control tasks": (
        "All are evaluated on the unmodified task. `finger_spin` trains on a shaped reward, and "
        "`humanoid_walk_flash_sac` with termination at a fall. For WalkerWalk, we have only "
        "PPO's published return. `hopper_hop_flash_sac` has "
        "[one run](performance.md#comparing-agents)."
    ),
    "Robots": "[Robot learning](robots.md#locomotion-results) has G1, more Go1 runs, and the gaits.",
    "Brax's tasks": "These differ from Gymnasium's tasks of the same names, and by back end.",
    "Small tasks": "The rocket's score is its landing rate.",
    "Host simulators": (
        "Ours are on v5. At 100k steps, FlashSAC's authors have 9,815 on HalfCheetah-v4. The "
        "published CheetahRun returns above are for Playground's port, not for dm_control."
    ),
}
_TABLE = """| Config | Version | Return by seed | Steps | Minutes | Best published |
|---|---|---|--:|--:|---|"""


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
            parts.append(f"No recorded curve: {', '.join(missing)}.\n")
        figures |= {f"{name}.svg": _figure(name, goals[name], kept) for name, kept in done.items()}
    (folder := DOCS / "results").mkdir(exist_ok=True)
    for stale in (path for path in folder.glob("[!.]*.svg") if path.name not in figures):
        stale.unlink()
    for name, figure in figures.items():
        write_atomic(folder / name, figure)
    write_atomic(DOCS / "results.md", "\n".join(parts))


def _row(name: str, goal: Goal, kept: list[records.Record]) -> str:
    scores = ", ".join(_score(record.score) for record in kept)
    seeds = ", ".join(str(record.seed) for record in kept)
    steps = format_number(float(f"{kept[0].steps[-1]:.2g}"))
    repeat = load_config(ROOT / f"configs/{name}.py").action_repeat
    minutes = median(record.seconds for record in kept) / 60
    machines = "; ".join(dict.fromkeys(record.machine for record in kept))
    cells = (
        f"[`{name}`](../configs/{name}.py)",
        ", ".join(dict.fromkeys(record.version for record in kept)),
        f"{scores} (seed{'s' * (len(kept) > 1)} {seeds})",
        f"{steps} × {repeat}" if repeat else steps,
        f"{minutes:.1f} ({machines})",
        _published(goal.published),
    )
    return f"| {' | '.join(cells)} |"


def _score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _published(published: Published | None) -> str:
    if published is None:
        return "We have no comparable figure"
    if published.steps is None:
        return f"{_score(published.score)}, budget unconfirmed: {published.source}"
    return (
        f"{_score(published.score)} at {format_number(published.steps)} steps: {published.source}"
    )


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
