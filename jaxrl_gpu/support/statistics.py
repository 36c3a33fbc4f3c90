"""Statistics over seeds: the interquartile mean of Agarwal et al. (2021), and its 95% interval.

The interval is Student's t for a trimmed mean (Yuen, 1974), and no narrower than that for the plain
mean. A bootstrap never reaches past the seeds' own range, which with two seeds holds the true value
only half of the time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Estimate(NamedTuple):
    """An interquartile mean, with the ends of its 95% confidence interval."""

    iqm: np.ndarray
    low: np.ndarray
    high: np.ndarray


def iqm(values: ArrayLike, weights: ArrayLike = 1.0) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest ⌊n/4⌋ of its n values.

    With `weights`, it leaves out that share of their sum.
    """
    ordered, kept = _trimmed(np.asarray(values, float), weights)
    return (kept * ordered).sum(-1) / kept.sum(-1)


def _trimmed(values: np.ndarray, weights: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The sorted values, and each one's weight after trimming. Before it, the weights average 1."""
    count, order = values.shape[-1], np.argsort(values)
    shares = np.broadcast_to(weights, count)[order]
    shares = count * shares / shares.sum(-1, keepdims=True)
    ends = np.clip(shares.cumsum(-1), count // 4, count - count // 4)
    return np.take_along_axis(values, order, -1), np.diff(ends, prepend=count // 4)


def score_seeds(returns: ArrayLike, compared_with: ArrayLike = ()) -> np.ndarray:
    """The returns, in which a seed that failed (NaN or -∞) scores the worst finite return.

    Leaving it out would reward a method for failing, and -∞ would leave no mean or interval. If no
    return is finite, every seed scores -∞.

    Args:
        compared_with: Every return that the runs being compared have logged, early ones included.
    """
    returns = np.asarray(returns, float)
    seen = np.append(returns, compared_with)
    worst = min(seen[np.isfinite(seen)], default=-np.inf)
    return np.where(np.isfinite(returns), returns, worst)


def estimate(tasks: Sequence[ArrayLike]) -> Estimate:
    """The IQM and its interval, from each task's scores with seeds along the last axis.

    Every task has the same weight, however many seeds it has, and only the spread within each is noise.
    If a task has only one seed, that spread is unknown, and the interval is a point.
    """
    samples = [np.asarray(task, float) for task in tasks]
    seeds = np.array([sample.shape[-1] for sample in samples])
    pooled, weights = np.concatenate(samples, -1), np.repeat(seeds.max() / seeds, seeds)
    centre = iqm(pooled, weights)
    if seeds.min() == 1:
        return Estimate(centre, centre, centre)

    # A trimmed mean varies as the winsorised scores do: those clipped to the range that is kept.
    ordered, kept = _trimmed(pooled, weights)
    lowest = np.where(kept > 1e-9, ordered, np.inf).min(-1, keepdims=True)
    highest = np.where(kept > 1e-9, ordered, -np.inf).max(-1, keepdims=True)
    winsorised = [np.clip(sample, lowest, highest) for sample in samples]
    margin = margin_of(winsorised, trimmed=2 * (len(weights) // 4))
    # Clipping hides a few seeds that failed, though another draw might have more than are trimmed.
    margin = np.maximum(margin, margin_of(samples))
    return Estimate(centre, centre - margin, centre + margin)


def margin_of(samples: Sequence[np.ndarray], trimmed: int = 0) -> np.ndarray:
    """Half of the interval's width. With nothing `trimmed`, it is Welch's for the tasks' mean."""
    from scipy import special  # slow to import, and a single seed does not need it

    seeds = np.array([sample.shape[-1] for sample in samples])
    count, kept = seeds.sum(), seeds.sum() - trimmed
    terms = np.stack([sample.var(-1, ddof=1) for sample in samples], -1) / seeds / len(seeds) ** 2
    variance = terms.sum(-1) * count * (count - 1) / (kept * (kept - 1))
    shares = terms / np.maximum(terms.sum(-1, keepdims=True), np.finfo(float).tiny)
    welch = 1 / np.maximum((shares**2 / (seeds - 1)).sum(-1), 1 / count)
    freedom = np.maximum(welch * (kept - 1) / (count - 1), 1)
    return special.stdtrit(freedom, 0.975) * np.sqrt(variance)
