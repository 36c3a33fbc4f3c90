import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrl_gpu.agents.parts.distributions import Categorical, Gaussian

MEAN, STD = np.float32([1, -2]), np.float32([0.5, 3])


def test_a_gaussian_has_scipys_density_and_entropy():
    ours, theirs = Gaussian(MEAN, np.log(STD)), stats.norm(MEAN, STD)
    sample = np.float32([0.3, 4])
    assert_allclose(ours.log_prob(sample), theirs.logpdf(sample).sum(), rtol=1e-6)
    assert_allclose(ours.entropy(), theirs.entropy().sum(), rtol=1e-6)


def test_gaussian_samples_are_independent_with_the_given_moments():
    samples = np.asarray(
        Gaussian(np.tile(MEAN, (20_000, 1)), np.log(STD)).sample(jax.random.key(0))
    )
    standard = (samples - MEAN) / STD
    assert_allclose(standard.mean(0), 0, atol=0.03)
    assert_allclose(np.cov(standard.T), np.eye(2), atol=0.04)


def test_a_squashed_gaussian_stays_finite_where_tanh_saturates():
    def log_prob(mean):
        return Gaussian(mean, np.zeros(1)).squashed_log_prob(mean)

    value, slope = jax.jit(jax.value_and_grad(log_prob))(np.float32([10]))
    assert value == pytest.approx(17.6948, abs=1e-4)
    assert_allclose(slope, 2)


def test_a_squashed_gaussians_density_integrates_to_one():
    before = np.linspace(-6, 6, 2001, dtype=np.float32)[:, None]
    log_prob = jax.jit(Gaussian.squashed_log_prob)(
        Gaussian(0 * before + 0.5, np.log([0.7])), before
    )
    assert np.trapezoid(np.exp(log_prob), np.tanh(before[:, 0])) == pytest.approx(1, abs=1e-3)


def test_a_categorical_follows_its_probabilities():
    odds = np.float32([0.2, 0.7, 0.1])
    ours = Categorical(np.tile(np.log(odds) + 5, (20_000, 1)))
    sample = ours.sample(jax.random.key(0))
    assert_allclose(np.bincount(sample) / 20_000, odds, atol=0.01)
    assert_allclose(ours.log_prob(sample), np.log(odds)[sample], atol=1e-5)
    assert_allclose(ours.entropy(), stats.entropy(odds), atol=1e-5)
    assert (ours.mode() == 1).all()
