"""Several seeds and settings in one run: who the members are, and how they rank."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_gpu.agents import Agent
from jaxrl_gpu.agents.base import is_float_field
from jaxrl_gpu.errors import UsageError, choose

_RESAMPLES = 2000


class Member(NamedTuple):
    """One seed of one point of the sweep. `settings` has the swept values."""

    seed: int
    settings: dict[str, float]


class Rank(NamedTuple):
    """How one point of a sweep did, by its members' last evaluation returns.

    Attributes:
        iqm: Their interquartile mean, in which a diverged member counts as the run's worst return.
        low: With `high`, the 95% bootstrap interval over the seeds.
        members: Their numbers.
    """

    settings: dict[str, float]
    iqm: float
    low: float
    high: float
    members: list[int]
    diverged: list[int]


def checked_sweep(sweep: Any, agent: Any) -> dict[str, tuple[float, ...]]:
    if not isinstance(sweep, Mapping):
        raise UsageError(f"sweep must be like {{'learning_rate': [1e-3, 3e-3]}}, not {sweep!r}.")
    fields = {field.name: field for field in dataclasses.fields(agent)}
    floats = [name for name, field in fields.items() if is_float_field(field)]
    known = [*fields, "num_envs", "total_steps", "episode_length", "action_repeat", "eval_episodes"]
    result = {}
    for given, values in sweep.items():
        name = choose("setting to sweep", str(given).removeprefix("agent."), [*known, "seed"])
        if name == "seed":
            raise UsageError("seed is not swept. Set num_seeds.")
        if name not in floats:
            raise UsageError(
                f"{name} fixes a shape or the program itself, so it cannot be swept. Give each of "
                f"its values a run. These can be: {', '.join(floats)}."
            )
        try:
            result[name] = tuple(map(float, np.atleast_1d(values)))
        except (TypeError, ValueError):
            result[name] = ()
        if not result[name] or len(set(result[name])) < len(result[name]):
            raise UsageError(f"The sweep of {name} needs distinct numbers, not {values!r}.")
    return result


def members_of(seed: int, num_seeds: int, sweep: Mapping[str, Sequence[float]]) -> list[Member]:
    """Every point of the grid gets the same seeds, which count up from `seed`."""
    points = [
        dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())
    ]
    return [Member((seed + k) % 2**32, point) for point in points for k in range(num_seeds)]


def stack(agent: Agent, members: Sequence[Member]) -> tuple[Agent, np.ndarray]:
    """The agent and the seed for the programs: with a first axis of members, if there are several."""
    each = [
        (jax.tree.map(np.float32, agent.replace(**m.settings)), np.uint32(m.seed)) for m in members
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves) if len(leaves) > 1 else leaves[0], *each)


def iqm(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half, along the last axis."""
    size = values.shape[-1]
    return np.sort(values)[..., size // 4 : size - size // 4].mean(-1)


def interval(values: np.ndarray) -> np.ndarray:
    """The 95% percentile bootstrap interval of `iqm`, as `[2, ...]`."""
    size = values.shape[-1]
    draws = np.random.default_rng(0).integers(size, size=(_RESAMPLES, size))
    return np.percentile(iqm(values[..., draws]), [2.5, 97.5], axis=-1)


def last_returns(rows: Sequence[Mapping[str, Any]]) -> dict[int, float]:
    """By member: its last evaluation return, else its last training return, or -∞ if it diverged."""
    found: dict[int, float] = {}
    for name in ("train/return", "eval/return"):
        found |= {row.get("member", 0): row[name] for row in rows if name in row}
    return found | {row["member"]: -math.inf for row in rows if row.get("diverged")}


def best_member(rows: Sequence[Mapping[str, Any]], size: int) -> int:
    returns = last_returns(rows)
    return max(range(size), key=lambda k: returns.get(k, -1e300))


def ranking(members: Sequence[Member], rows: Sequence[Mapping[str, Any]]) -> list[Rank]:
    """Best first. It is empty until an episode has ended."""
    returns = last_returns(rows)
    finite = [value for value in returns.values() if value > -math.inf]
    ranks = []
    for settings, group in itertools.groupby(range(len(members)), lambda k: members[k].settings):
        if finite and (numbers := [k for k in group if k in returns]):
            values = np.maximum([returns[k] for k in numbers], min(finite))
            diverged = [k for k in numbers if returns[k] == -math.inf]
            low, high = interval(values).tolist()
            ranks.append(Rank(settings, float(iqm(values)), low, high, numbers, diverged))
    return sorted(ranks, key=lambda rank: (-rank.iqm, len(rank.diverged)))


def label(settings: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in settings.items())
