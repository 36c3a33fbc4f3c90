"""Sorts runs into methods and tasks, pools their seeds, and scores them."""

import collections
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_gpu.core import population
from jaxrl_gpu.core.population import FAILED, MetricsRow
from jaxrl_gpu.errors import UsageError, choose
from jaxrl_gpu.report.curves import Line
from jaxrl_gpu.storage.format.encoding import as_text, short_name
from jaxrl_gpu.storage.record.run_record import RunRecord
from jaxrl_gpu.support import statistics
from jaxrl_gpu.support.statistics import Estimate

_OF_METHOD = (
    "total_steps num_envs curriculum stagger init_from init_actor_only "
    "env env_options episode_length action_repeat"
).split()
"""With the agent's, these settings decide what is learned. Others only say how it is recorded."""

Scale = tuple[float, float]
"""The returns that count as 0 and as 1."""


class Run(NamedTuple):
    """What a report shows of a run. `method` is the user's name for it, if they gave one."""

    name: str
    settings: RunRecord
    rows: list[MetricsRow]
    method: str = ""
    video: bytes | None = None
    note: str = ""


class Seed(NamedTuple):
    run: str
    seed: int
    commit: str
    rows: list[MetricsRow]
    failed: bool


class Entry(NamedTuple):
    """One method on one task. Its seeds' rows end at the same step, unless one has failed."""

    task: str
    method: str
    seeds: list[Seed]

    @property
    def line(self) -> Line:
        return Line(self.method, [seed.rows for seed in self.seeds])


class Score(NamedTuple):
    """An entry's last `metric`, at `step`: for each seed (-∞ if it has none), and over them."""

    entry: Entry
    metric: str
    step: int
    returns: list[float]
    counted: np.ndarray
    """Those, with the lowest return that the task has seen in place of -∞."""
    estimate: Estimate


class Comparison(NamedTuple):
    entries: list[Entry]
    scores: list[Score]
    scales: dict[str, Scale]
    across_tasks: dict[str, Estimate]


def compare(runs: Sequence[Run], scales: Mapping[str, Scale]) -> Comparison:
    entries = _entries(runs)
    seen = _seen(entries)
    found = _scores(entries, seen)
    all_scales = _scales(found, seen, scales)
    return Comparison(entries, found, all_scales, _across_tasks(found, all_scales))


def caveats(score: Score, others: Iterable[Score]) -> str:
    """What a table must say beside a score, or it would look comparable with the `others`."""
    failed = score.returns.count(-math.inf)
    furthest = max(other.step for other in others if other.entry.task == score.entry.task)
    notes = {
        f"{failed} of {len(score.returns)} failed": failed,
        "in training": score.metric == "train/return",
        f"at {score.step:,} steps": 0 < score.step < 0.95 * furthest,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


class _Described(NamedTuple):
    """A name, and the settings that may be needed to tell it from others of that name."""

    name: str
    settings: tuple[tuple[str, str], ...]


def _entries(runs: Sequence[Run]) -> list[Entry]:
    """Runs and members that differ only in their seed are pooled."""
    pools: dict[tuple[_Described, _Described], list[Seed]] = collections.defaultdict(list)
    for run, task in zip(runs, _tasks(runs), strict=True):
        members = run.settings.members
        for member, rows in zip(members, population.histories(run.rows, len(members)), strict=True):
            if run.settings.failed:
                last = rows[-1] if rows else {"step": 0, "seconds": 0}
                rows = [
                    *rows,
                    {"step": last["step"] + 1, "seconds": last["seconds"] + 1e-3, FAILED: 1},
                ]
            if rows:
                failed = any(row.get(FAILED) for row in rows)
                seed = Seed(run.name, member.seed, run.settings.commits, rows, failed)
                pools[task, _method(run, member)].append(seed)

    task_names = _told_apart([[task for task, _ in pools]])
    on_each_task = [[method for task, method in pools if task == each] for each in task_names]
    method_names = _told_apart(on_each_task)
    return [
        Entry(task_names[task], method_names[method], _comparable(seeds))
        for (task, method), seeds in pools.items()
    ]


def _tasks(runs: Sequence[Run]) -> list[_Described]:
    """Where each is evaluated.

    A run records the time limit and the traits only of what it trains on. So those tell two tasks
    apart only where runs disagree on them.
    """
    found = []
    values: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for run in runs:
        config = run.settings.config
        env, given, resolved = config["eval_env"], config["eval_env_options"], {}
        if env is None:
            env, given = config["env"], config["env_options"] | given
            resolved = run.settings.record["environment"].get("traits", {})
            resolved = resolved | {"episode_length": config["episode_length"]}
        name, facts = short_name(env), dict(as_text(resolved | given))
        found.append((name, facts, dict(as_text(given)).keys() - {"episode_length"}))
        for key, value in facts.items():
            values[name, key].add(value)
    return [
        _Described(
            name,
            tuple(sorted((k, v) for k, v in facts.items() if k in own or len(values[name, k]) > 1)),
        )
        for name, facts, own in found
    ]


def _method(run: Run, member: population.Member) -> _Described:
    config, swept = run.settings.config, member.settings
    if run.method:
        return _Described(", ".join(filter(None, (run.method, population.label(swept)))), ())
    # What a run trains on is part of its method, where that differs from what it is evaluated on.
    own = {name: config[name] for name in _OF_METHOD}
    agent = {name: value for name, value in config["agent"].items() if name != "$class"}
    return _Described(short_name(config["agent"]), tuple(as_text(agent | own | swept)))


def _told_apart(groups: Sequence[Sequence[_Described]]) -> dict[_Described, str]:
    """Adds to each name the settings in which namesakes within any one group differ.

    So one agent, tuned for each task, stays one method across the tasks.
    """
    telling: dict[str, set[str]] = collections.defaultdict(set)
    for group in groups:
        first: dict[str, _Described] = {}
        for each in group:
            differing = set(each.settings) ^ set(first.setdefault(each.name, each).settings)
            telling[each.name] |= {name for name, _ in differing}
    return {
        each: ", ".join(
            [each.name, *(f"{k}={v}" for k, v in each.settings if k in telling[each.name])]
        )
        for group in groups
        for each in group
    }


def _comparable(seeds: list[Seed]) -> list[Seed]:
    """Each seed once, since a repeat is no more evidence, and up to the step that all have reached."""
    kept: dict[int, Seed] = {}
    for seed in sorted(seeds, key=lambda seed: (seed.seed, -seed.rows[-1]["step"])):
        if (first := kept.setdefault(seed.seed, seed)) is not seed:
            message = (
                f"{seed.run} repeats seed {seed.seed} of {first.run}, so the tables leave it out."
            )
            warnings.warn(message, stacklevel=2)
    sound = sorted((s for s in kept.values() if not s.failed), key=lambda s: s.rows[-1]["step"])
    if not sound:
        return [*kept.values()]
    if (end := sound[0].rows[-1]["step"]) < sound[-1].rows[-1]["step"]:
        message = f"{sound[0].run} is only at step {end:,}, so the other seeds of its method are cut there."
        warnings.warn(message, stacklevel=2)
    return [s._replace(rows=[r for r in s.rows if r["step"] <= end]) for s in kept.values()]


def _scores(entries: Sequence[Entry], seen_on: Mapping[str, list[float]]) -> list[Score]:
    found = []
    for entry in entries:
        metric, seen = _metric(entry), seen_on[entry.task]
        sound = [seed for seed in entry.seeds if not seed.failed]
        last = {seed.seed: _last_row(seed, metric) for seed in sound}
        if not seen or not all(last.values()):
            message = (
                f"{entry.method} has no return on {entry.task} yet, so the tables leave it out."
            )
            warnings.warn(message, stacklevel=2)
            continue
        returns = [last.get(seed.seed, {}).get(metric, -math.inf) for seed in entry.seeds]
        step, counted = (
            max((row["step"] for row in last.values()), default=0),
            np.maximum(returns, min(seen)),
        )
        found.append(Score(entry, metric, step, returns, counted, statistics.estimate([counted])))
    if len({score.metric for score in found}) > 1:
        warnings.warn(
            "Some runs have no evaluation, so their training return is used.", stacklevel=2
        )
    return found


def _metric(entry: Entry) -> str:
    is_evaluated = all(seed.failed or _last_row(seed, "eval/return") for seed in entry.seeds)
    return "eval/return" if is_evaluated else "train/return"


def _last_row(seed: Seed, metric: str) -> MetricsRow:
    """Empty if there is none. In formats 1 and 2, an evaluation that always diverged has no return."""
    mark = "eval/diverged" if metric == "eval/return" else metric
    return next((row for row in reversed(seed.rows) if mark in row), {})


def _seen(entries: Sequence[Entry]) -> dict[str, list[float]]:
    """For each task, every return that any seed has had on it."""
    found: dict[str, list[float]] = collections.defaultdict(list)
    for entry in entries:
        metric = _metric(entry)
        found[entry.task] += [r[metric] for seed in entry.seeds for r in seed.rows if metric in r]
    return found


def _scales(
    found: Sequence[Score], seen: Mapping[str, list[float]], given: Mapping[str, Scale]
) -> dict[str, Scale]:
    """For each task. One that is not `given`, by name or as "", spans all returns that it has seen."""
    tasks = list(dict.fromkeys(score.entry.task for score in found))
    named = {choose("task", name, tasks): scale for name, scale in given.items() if name}
    return {t: named.get(t) or given.get("") or (min(seen[t]), max(seen[t])) for t in tasks}


def parse_scale(text: str) -> tuple[str, Scale]:
    task, _, ends = text.rpartition("=")
    try:
        low, high = map(float, ends.split(":"))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UsageError(f"A scale is LOW:HIGH or TASK=LOW:HIGH, as in 0:1000, not '{text}'.")
    return task, (low, high)


def _across_tasks(found: Sequence[Score], scales: Mapping[str, Scale]) -> dict[str, Estimate]:
    """The normalised score of each method that has run on every task. Empty if there is only one."""
    by_method = collections.defaultdict(list)
    for score in found if len(scales) > 1 else ():
        low, high = scales[score.entry.task]
        by_method[score.entry.method].append((score.counted - low) / (high - low or 1))
    whole = {name: tasks for name, tasks in by_method.items() if len(tasks) == len(scales)}
    if partial := [name for name in by_method if name not in whole]:
        message = f"Not run on every task, and so not scored across tasks: {'; '.join(partial)}."
        warnings.warn(message, stacklevel=2)
    return {name: statistics.estimate(tasks) for name, tasks in whole.items()}
