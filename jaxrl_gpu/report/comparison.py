"""Sorts runs into methods and tasks, pools their seeds, and scores them."""

import collections
import itertools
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

_METHOD_SETTINGS = (
    "total_steps num_envs curriculum stagger init_from init_actor_only "
    "env env_options episode_length action_repeat"
).split()
"""With the agent's, these settings affect learning. The others only affect what is recorded."""

Scale = tuple[float, float]
"""The returns that count as 0 and as 1."""


class RunData(NamedTuple):
    """What a report shows of a run. `method` is the user's name for it, if they gave one."""

    name: str
    record: RunRecord
    rows: list[MetricsRow]
    method: str = ""
    video: str = ""
    """HTML: the video, or why there is none."""


class SeedHistory(NamedTuple):
    run: str
    seed: int
    commit: str
    rows: list[MetricsRow]
    failed: bool


class SeedGroup(NamedTuple):
    """One method on one task. Its seeds' rows end at the same step, unless one has failed."""

    task: str
    method: str
    seeds: list[SeedHistory]

    @property
    def line(self) -> Line:
        return Line(self.method, [seed.rows for seed in self.seeds])


class FinalReturn(NamedTuple):
    """A group's last `metric`, at `step`. A failed seed has -∞ in `returns`, but a finite score."""

    group: SeedGroup
    metric: str
    step: int
    returns: list[float]
    seed_scores: np.ndarray

    estimate: statistics.Estimate


class Comparison(NamedTuple):
    entries: list[SeedGroup]
    scores: list[FinalReturn]
    scales: dict[str, Scale]
    across_tasks: dict[str, statistics.Estimate]


def compare(runs: Sequence[RunData], scales: Mapping[str, Scale]) -> Comparison:
    groups = _groups(runs)
    seen: dict[str, list[float]] = collections.defaultdict(list)  # every return so far, by task
    for group in groups:
        metric = _metric(group)
        seen[group.task] += [r[metric] for seed in group.seeds for r in seed.rows if metric in r]
    found = _scores(groups, seen)
    all_scales = _scales(found, seen, scales)
    return Comparison(groups, found, all_scales, _across_tasks(found, all_scales))


def caveats(score: FinalReturn, others: Iterable[FinalReturn]) -> str:
    """The note that a table adds to a score that is not comparable with the `others`."""
    failed = score.returns.count(-math.inf)
    furthest = max(other.step for other in others if other.group.task == score.group.task)
    notes = {
        f"{failed} of {len(score.returns)} failed": failed,
        "training return": score.metric == "train/return",
        f"at {score.step:,} steps": 0 < score.step < 0.95 * furthest,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


class _Identity(NamedTuple):
    """A name, and the settings that may be needed to distinguish it from others of that name."""

    name: str
    settings: tuple[tuple[str, str], ...]


def _groups(runs: Sequence[RunData]) -> list[SeedGroup]:
    """Pools the runs and members that differ only in their seed."""
    pools: dict[tuple[_Identity, _Identity], list[SeedHistory]] = collections.defaultdict(list)
    for run, task in zip(runs, _tasks(runs), strict=True):
        members = run.record.members
        for member, rows in zip(members, population.histories(run.rows, len(members)), strict=True):
            if run.record.failed:
                last = rows[-1] if rows else {"step": 0, "seconds": 0}
                failure = {"step": last["step"] + 1, "seconds": last["seconds"] + 1e-3, FAILED: 1}
                rows = [*rows, failure]
            if rows:
                failed = any(row.get(FAILED) for row in rows)
                seed = SeedHistory(run.name, member.seed, run.record.commits, rows, failed)
                pools[task, _method(run, member)].append(seed)

    task_names = _unique_names([[task for task, _ in pools]])
    on_each_task = [[method for task, method in pools if task == each] for each in task_names]
    method_names = _unique_names(on_each_task)
    return [
        SeedGroup(task_names[task], method_names[method], _comparable(seeds))
        for (task, method), seeds in pools.items()
    ]


def _tasks(runs: Sequence[RunData]) -> list[_Identity]:
    """The task that each run is evaluated on.

    A run records the time limit and the traits only of what it trains on. So those distinguish two
    tasks only where runs disagree on them.
    """
    found = []
    values: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for run in runs:
        config = run.record.config
        env, given, resolved = config["eval_env"], config["eval_env_options"], {}
        if env is None:
            env, given = config["env"], config["env_options"] | given
            resolved = run.record.entries["environment"].get("traits", {})
            resolved = resolved | {"episode_length": config["episode_length"]}
        name, facts = short_name(env), dict(as_text(resolved | given))
        found.append((name, facts, dict(as_text(given)).keys() - {"episode_length"}))
        for key, value in facts.items():
            values[name, key].add(value)
    tasks = []
    for name, facts, own in found:
        telling = [(k, v) for k, v in facts.items() if k in own or len(values[name, k]) > 1]
        tasks.append(_Identity(name, tuple(sorted(telling))))
    return tasks


def _method(run: RunData, member: population.Member) -> _Identity:
    config, swept = run.record.config, member.settings
    if run.method:
        return _Identity(", ".join(filter(None, (run.method, population.label(swept)))), ())
    # What a run trains on is part of its method, where that differs from what it is evaluated on.
    own = {name: config[name] for name in _METHOD_SETTINGS}
    agent = {name: value for name, value in config["agent"].items() if name != "$class"}
    return _Identity(short_name(config["agent"]), tuple(as_text(agent | own | swept)))


def _unique_names(groups: Sequence[Sequence[_Identity]]) -> dict[_Identity, str]:
    """Adds to each name the settings that tell it from namesakes in any one group, such as a task's."""
    distinguishing: dict[str, set[str]] = collections.defaultdict(set)
    for group in groups:
        first: dict[str, _Identity] = {}
        for each in group:
            differing = set(each.settings) ^ set(first.setdefault(each.name, each).settings)
            distinguishing[each.name] |= {name for name, _ in differing}
    names = {}
    for each in itertools.chain(*groups):
        settings = [f"{k}={v}" for k, v in each.settings if k in distinguishing[each.name]]
        names[each] = ", ".join([each.name, *settings])
    return names


def _comparable(seeds: list[SeedHistory]) -> list[SeedHistory]:
    """Drops repeated seeds, and cuts the rest at the step that all have reached."""
    kept: dict[int, SeedHistory] = {}
    for seed in sorted(seeds, key=lambda seed: (seed.seed, -seed.rows[-1]["step"])):
        if (first := kept.setdefault(seed.seed, seed)) is not seed:
            message = f"{seed.run} repeats seed {seed.seed} of {first.run}, so the tables omit it."
            warnings.warn(message, stacklevel=2)
    healthy = sorted((s for s in kept.values() if not s.failed), key=lambda s: s.rows[-1]["step"])
    if not healthy:
        return [*kept.values()]
    if (end := healthy[0].rows[-1]["step"]) < healthy[-1].rows[-1]["step"]:
        message = f"{healthy[0].run} is only at step {end:,}, so the other seeds of its method are cut there."
        warnings.warn(message, stacklevel=2)
    return [s._replace(rows=[r for r in s.rows if r["step"] <= end]) for s in kept.values()]


def _scores(groups: Sequence[SeedGroup], seen_on: Mapping[str, list[float]]) -> list[FinalReturn]:
    found = []
    for group in groups:
        metric, seen = _metric(group), seen_on[group.task]
        last = {seed.seed: _last_row(seed, metric) for seed in group.seeds if not seed.failed}
        if not seen or not all(last.values()):
            message = f"{group.method} has no return on {group.task} yet, so the tables omit it."
            warnings.warn(message, stacklevel=2)
            continue
        returns = [last.get(seed.seed, {}).get(metric, -math.inf) for seed in group.seeds]
        step = max((row["step"] for row in last.values()), default=0)
        scores = statistics.score_seeds(returns, compared_with=seen)
        estimate = statistics.estimate([scores])
        found.append(FinalReturn(group, metric, step, returns, scores, estimate))
    if len({score.metric for score in found}) > 1:
        warnings.warn("Runs without an evaluation are scored by training return.", stacklevel=2)
    return found


def _metric(group: SeedGroup) -> str:
    is_evaluated = all(seed.failed or _last_row(seed, "eval/return") for seed in group.seeds)
    return "eval/return" if is_evaluated else "train/return"


def _last_row(seed: SeedHistory, metric: str) -> MetricsRow:
    """The last row of a metric, or {}. In formats 1 and 2, a diverged evaluation has no return."""
    mark = "eval/diverged" if metric == "eval/return" else metric
    return next((row for row in reversed(seed.rows) if mark in row), {})


def _scales(
    found: Sequence[FinalReturn], seen: Mapping[str, list[float]], given: Mapping[str, Scale]
) -> dict[str, Scale]:
    """Each task's scale: the one `given` by its name or as "", or else the range of its returns."""
    tasks = list(dict.fromkeys(score.group.task for score in found))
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


def _across_tasks(
    found: Sequence[FinalReturn], scales: Mapping[str, Scale]
) -> dict[str, statistics.Estimate]:
    """The normalised score of each method that has run on every task. Empty for a single task."""
    by_method = collections.defaultdict(list)
    for score in found if len(scales) > 1 else ():
        low, high = scales[score.group.task]
        by_method[score.group.method].append((score.seed_scores - low) / (high - low or 1))
    complete = {name: tasks for name, tasks in by_method.items() if len(tasks) == len(scales)}
    if partial := [name for name in by_method if name not in complete]:
        message = f"Not run on every task, and so not scored across tasks: {'; '.join(partial)}."
        warnings.warn(message, stacklevel=2)
    return {name: statistics.estimate(tasks) for name, tasks in complete.items()}
