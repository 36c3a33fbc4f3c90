"""A 95% interval holds the true value about that often, however few the seeds."""

import numpy as np
import pytest
from scipy import stats

from jaxrl_gpu.support import statistics

EXPERIMENTS = 4000
DISTRIBUTIONS = {
    "normal": lambda random, size: random.normal(size=size),
    "uniform": lambda random, size: random.uniform(size=size),
    "heavy tails": lambda random, size: random.standard_t(3, size),
    "skewed": lambda random, size: -random.lognormal(0, 0.6, size),
}


def coverage(tasks, truth):
    found = statistics.estimate(tasks)
    return np.mean((found.low <= truth) & (truth <= found.high))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_coverage_on_one_task(name):
    random, draw = np.random.default_rng(0), DISTRIBUTIONS[name]
    truth = statistics.iqm(draw(random, 400_000))
    for seeds in (2, 3, 4, 5, 8, 16):
        assert 0.91 < coverage([draw(random, (EXPERIMENTS, seeds))], truth) < 0.995, seeds


@pytest.mark.parametrize(("seeds", "least"), [(5, 0.78), (8, 0.91), (10, 0.91), (16, 0.91)])
def test_coverage_when_three_seeds_in_ten_fail(seeds, least):
    """Of five seeds, none fails in 17% of experiments, and then nothing shows that any can."""
    random = np.random.default_rng(0)

    def draw(size):
        return 100 * (random.random(size) > 0.3) + random.normal(0, 3, size)

    assert coverage([draw((EXPERIMENTS, seeds))], truth=statistics.iqm(draw(400_000))) > least


@pytest.mark.parametrize(
    "tasks", [[(0, 1), (1, 1)], [(0, 1), (1, 0.05)], [(0, 0.3), (1, 0.3), (2, 1)]]
)
def test_coverage_across_tasks(tasks):
    random = np.random.default_rng(0)
    truth = statistics.iqm(np.concatenate([random.normal(*task, 200_000) for task in tasks]))
    for seeds in (2, 3, 5, 16):
        samples = [random.normal(*task, (EXPERIMENTS, seeds)) for task in tasks]
        assert coverage(samples, truth) > 0.91, seeds


@pytest.mark.parametrize("seeds", [1, 3, 4, 7, 10])
def test_the_interquartile_mean_is_scipys_trimmed_mean(seeds):
    values = np.random.default_rng(seeds).normal(size=(5, seeds))
    np.testing.assert_allclose(statistics.iqm(values), stats.trim_mean(values, 0.25, axis=-1))


def test_tasks_have_equal_weight_and_only_seeds_are_noise():
    assert statistics.estimate([[0, 0], [1] * 14]) == pytest.approx((0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    ("returns", "compared_with", "scores"),
    [
        ([3, np.nan, -np.inf, 5], [], [3, 3, 3, 5]),
        ([3, np.nan], [1, -np.inf, np.nan], [3, 1]),
        ([np.nan], [7], [7]),
        ([np.nan, -np.inf], [], [-np.inf, -np.inf]),
    ],
)
def test_a_failed_seed_scores_the_worst_finite_return(returns, compared_with, scores):
    assert statistics.score_seeds(returns, compared_with).tolist() == scores


def test_seeds_that_agree_and_a_lone_seed_give_a_point():
    assert statistics.estimate([[3.0, 3.0, 3.0]]) == statistics.estimate([[3.0]]) == (3, 3, 3)
