"""Statistics over seeds, as Agarwal et al. (2021) recommend them for reinforcement learning."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES_AT_ONCE = 500


class Estimate(NamedTuple):
    """An interquartile mean, with the ends of its 95% percentile bootstrap interval."""

    iqm: np.ndarray
    low: np.ndarray
    high: np.ndarray


def iqm(values: ArrayLike, weights: ArrayLike = 1.0) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest ⌊n/4⌋ of its n values.

    With `weights`, it leaves out that share of their sum.
    """
    values = np.asarray(values, float)
    count, order = values.shape[-1], np.argsort(values)
    shares = np.broadcast_to(weights, count)[order]
    shares = count * shares / shares.sum(-1, keepdims=True)
    ends = np.clip(shares.cumsum(-1), count // 4, count - count // 4)
    kept = np.diff(ends, prepend=count // 4)
    return (kept * np.take_along_axis(values, order, -1)).sum(-1) / kept.sum(-1)


def _across_tasks(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """Every task counts alike, however many seeds it has."""
    seeds = [task.shape[axis] for task in tasks]
    weights = np.repeat(max(seeds) / np.array(seeds), seeds)
    return iqm(np.moveaxis(np.concatenate(tasks, axis), axis, -1), weights)


def estimate(tasks: Sequence[ArrayLike], resamples: int = 9999) -> Estimate:
    """From each task's scores, with seeds along the last axis. Seeds are redrawn within each task.

    If a task has only one seed, nothing is known of the spread, and the interval is a point.
    """
    samples = [np.asarray(task, float) for task in tasks]
    centre = _across_tasks(*samples)
    if min(sample.shape[-1] for sample in samples) == 1:
        return Estimate(centre, centre, centre)
    from scipy import stats  # which takes seconds that a single run need not spend

    resample = functools.partial(stats.bootstrap, method="percentile", axis=-1, rng=0)
    found = resample(samples, _across_tasks, n_resamples=resamples, batch=_RESAMPLES_AT_ONCE)
    return Estimate(centre, *found.confidence_interval)
