"""A population: several seeds and hyperparameters in one run, and their ranking."""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_gpu.agents.base import Agent, float_fields
from jaxrl_gpu.envs.adjustable import Values, spelled
from jaxrl_gpu.errors import UsageError, check_int, choose
from jaxrl_gpu.support import statistics

MetricsRow = dict[str, Any]
"""One member's metrics at one step."""

_MAX_MEMBERS = 100_000
OF_ENV = "env."  # the prefix of a swept value that is the environment's, not the agent's
FAILED = "diverged"  # the entry that marks the rows of a member whose weights are no longer finite


class Member(NamedTuple):
    """One seed of one point of the sweep. `settings` has the swept values."""

    seed: int
    settings: dict[str, float]

    @property
    def agent_settings(self) -> dict[str, float]:
        return {k: v for k, v in self.settings.items() if not k.startswith(OF_ENV)}

    @property
    def env_values(self) -> dict[str, float]:
        own = self.agent_settings
        return {k.removeprefix(OF_ENV): v for k, v in self.settings.items() if k not in own}


class Rank(NamedTuple):
    """How one point of a sweep did, by its members' last evaluation returns.

    Attributes:
        settings: Its swept values.
        iqm: The interquartile mean, in which a failed member scores the worst return ever logged.
        low: With `high`, the 95% confidence interval over the seeds.
        members: The indices of its members.
        failed: The members whose weights are no longer finite.
    """

    settings: dict[str, float]
    iqm: float
    low: float
    high: float
    members: list[int]
    failed: list[int]


def checked_sweep(
    sweep: Mapping[str, Any], agent: Agent, adjustable: Values
) -> dict[str, tuple[float, ...]]:
    result = {}
    for given, values in sweep.items():
        name = swept_name(str(given), agent, adjustable)
        try:
            result[name] = tuple(map(float, np.atleast_1d(values)))
        except (TypeError, ValueError):
            result[name] = ()
        if not result[name] or len(set(result[name])) < len(result[name]):
            raise UsageError(f"The sweep of {name} needs distinct numbers, not {values!r}.")
    return result


def swept_name(given: str, agent: Agent, adjustable: Any) -> str:
    """The spelling of a float hyperparameter, or of one of the `adjustable` values' names."""
    if given.lower().startswith(OF_ENV):
        return OF_ENV + spelled(given[len(OF_ENV) :], adjustable)
    floats = [*float_fields(agent), *(OF_ENV + name for name in adjustable)]
    sizes = "num_envs", "total_steps", "episode_length", "action_repeat", "eval_episodes"
    known = dict.fromkeys([*vars(agent), *floats, *sizes, "seed"])
    name = choose("setting to sweep", given.removeprefix("agent."), known)
    if name == "seed":
        raise UsageError("seed is not swept. Set num_seeds.")
    if name not in floats:
        raise UsageError(
            f"{name} fixes a shape or the program itself, so it cannot be swept. Give each of "
            f"its values a run. These can be: {', '.join(floats)}."
        )
    return name


def seeds_from(seed: int, count: int) -> list[int]:
    return [(seed + k) % 2**32 for k in range(count)]


def members_of(seed: int, num_seeds: int, sweep: Mapping[str, Sequence[float]]) -> list[Member]:
    """Every point of the grid gets the same seeds, which count up from `seed`."""
    size = num_seeds * math.prod(map(len, sweep.values()))
    check_int("num_seeds × the points of the sweep", size, most=_MAX_MEMBERS)
    grid = [dict(zip(sweep, point, strict=True)) for point in itertools.product(*sweep.values())]
    return [Member(each, point) for point in grid for each in seeds_from(seed, num_seeds)]


def stack(agent: Agent, members: Sequence[Member]) -> tuple[Agent, np.ndarray, Values]:
    """The agent, the seed and the swept values, with a first axis of members if there are several."""

    def arguments(member: Member) -> tuple[Agent, np.uint32, Values]:
        own = jax.tree.map(np.float32, agent.replace(**member.agent_settings))
        return own, np.uint32(member.seed), jax.tree.map(np.float64, member.env_values)

    each = map(arguments, members)
    return jax.tree.map(lambda *leaves: np.stack(leaves) if len(leaves) > 1 else leaves[0], *each)


def points(members: Sequence[Member]) -> Iterator[tuple[dict[str, float], list[int]]]:
    """Each point of the sweep, with the numbers of its members."""
    for settings, numbers in itertools.groupby(range(len(members)), lambda k: members[k].settings):
        yield settings, list(numbers)


def checked_member(member: int, size: int, failed: Collection[int]) -> int:
    """Refuses an index that is out of range, or whose member has failed."""
    if check_int("member", member, 0) >= size:
        raise UsageError(f"member is {member}, but the run's members are 0 to {size - 1}.")
    if member in failed:
        raise UsageError(f"The weights of member {member} became NaN or infinite. Choose another.")
    return int(member)


def histories(rows: Sequence[MetricsRow], size: int) -> list[list[MetricsRow]]:
    """Each member's rows."""
    found = collections.defaultdict(list)
    for row in rows:
        found[row.get("member", 0)].append(row)
    return [found[k] for k in range(size)]


def metrics_in(rows: Iterable[MetricsRow]) -> list[str]:
    return sorted({name for row in rows for name in row} - {"step", "seconds", "member", FAILED})


def last_returns(rows: Sequence[MetricsRow]) -> dict[int, float]:
    """Each member's evaluation return at the last step, or without one its training return.

    Earlier evaluations were of other weights. A member that failed, or whose evaluation has no
    return, has -∞.
    """
    evaluated = [row for row in rows if "eval/diverged" in row and row["step"] == rows[-1]["step"]]
    found = {row.get("member", 0): row["train/return"] for row in rows if "train/return" in row}
    if evaluated:
        found = {row.get("member", 0): row.get("eval/return", -math.inf) for row in evaluated}
    return found | dict.fromkeys(failed_members(rows), -math.inf)


def all_returns(rows: Sequence[MetricsRow]) -> list[float]:
    """Every evaluation return so far, or if there is none, every training return."""
    metric = "eval/return" if any("eval/return" in row for row in rows) else "train/return"
    return [row[metric] for row in rows if metric in row]


def failed_members(rows: Sequence[MetricsRow]) -> set[int]:
    return {row.get("member", 0) for row in rows if row.get(FAILED)}


def best_member(rows: Sequence[MetricsRow], size: int) -> int:
    returns, failed = last_returns(rows), failed_members(rows)
    return max(range(size), key=lambda k: (k not in failed, returns.get(k, -1e300)))


def ranking(members: Sequence[Member], rows: Sequence[MetricsRow]) -> list[Rank]:
    """The points of the sweep, best first. Empty until an episode has ended."""
    returns, seen, all_failed = last_returns(rows), all_returns(rows), failed_members(rows)
    ranks = []
    for settings, group in points(members):
        numbers = [k for k in group if k in returns]
        scores = statistics.score_seeds([returns[k] for k in numbers], compared_with=seen)
        if numbers and np.isfinite(scores).all():
            iqm, low, high = map(float, statistics.estimate([scores]))
            failed = [k for k in numbers if k in all_failed]
            ranks.append(Rank(settings, iqm, low, high, members=numbers, failed=failed))
    return sorted(ranks, key=lambda rank: (-rank.iqm, len(rank.failed)))


def label(settings: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in settings.items())
