import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrl_gpu.agents.parts.distributions import Categorical, Gaussian, Squashed, distribution_over
from jaxrl_gpu.spaces import MultiDiscrete

MEAN, STD = np.float32([1, -2]), np.float32([0.5, 3])


def test_a_gaussian_has_scipys_density_and_entropy():
    ours, theirs = Gaussian(MEAN, np.log(STD)), stats.norm(MEAN, STD)
    sample = np.float32([0.3, 4])
    assert_allclose(
        jax.jit(Gaussian.log_prob)(ours, sample), theirs.logpdf(sample).sum(), rtol=1e-6
    )
    assert_allclose(jax.jit(Gaussian.entropy)(ours), theirs.entropy().sum(), rtol=1e-6)


def test_gaussian_samples_are_independent_with_the_given_moments():
    ours = Gaussian(np.tile(MEAN, (20_000, 1)), np.log(STD))
    samples = np.asarray(jax.jit(Gaussian.sample)(ours, jax.random.key(0)))
    standard = (samples - MEAN) / STD
    assert_allclose(standard.mean(0), 0, atol=0.03)
    assert_allclose(np.cov(standard.T), np.eye(2), atol=0.04)


def test_a_squashed_gaussian_stays_finite_where_tanh_saturates():
    def log_prob(mean):
        return Squashed(mean, np.zeros(1)).log_prob(mean)

    value, slope = jax.jit(jax.value_and_grad(log_prob))(np.float32([10]))
    assert value == pytest.approx(17.6948, abs=1e-4)
    assert_allclose(slope, 2)


def test_a_squashed_gaussians_density_integrates_to_one():
    before = np.linspace(-6, 6, 2001, dtype=np.float32)[:, None]
    log_prob = jax.jit(Squashed.log_prob)(Squashed(0 * before + 0.5, np.log([0.7])), before)
    assert np.trapezoid(np.exp(log_prob), np.tanh(before[:, 0])) == pytest.approx(1, abs=1e-3)


def test_a_categorical_follows_its_probabilities():
    probs = np.float32([0.2, 0.7, 0.1])
    ours = Categorical(np.tile(np.log(probs) + 5, (20_000, 1)))

    @jax.jit
    def describe(ours, key):
        sample = ours.sample(key)
        return sample, ours.log_prob(sample), ours.entropy(), ours.mode()

    sample, log_prob, entropy, mode = jax.device_get(describe(ours, jax.random.key(0)))
    assert_allclose(np.bincount(sample) / 20_000, probs, atol=0.01)
    assert_allclose(log_prob, np.log(probs)[sample], atol=1e-5)
    assert_allclose(entropy, stats.entropy(probs), atol=1e-5)
    assert (mode == 1).all()


def test_a_squashed_gaussian_has_the_entropy_of_tanh():
    mean, std = np.float32([[0, 1, -3]]), np.float32([1, 0.5, 0.8])
    u = np.linspace(-12, 12, 2401)[:, None]
    normal = stats.norm(mean[0], std)
    slopes = np.trapezoid(normal.pdf(u) * -2 * np.log(np.cosh(u)), u, axis=0)
    found = jax.jit(Squashed.entropy)(Squashed(mean, np.log(std)))
    assert found == pytest.approx((normal.entropy() + slopes).sum(), abs=5e-3)


def test_probabilities_are_over_the_values_that_exist_and_are_allowed():
    @jax.jit
    def describe(mask, action):
        policy = distribution_over(MultiDiscrete([2, 3]), jnp.zeros((2, 6)), None, mask)
        return policy.entropy(), -policy.log_prob(action)

    mask = np.array([[1, 1, 0, 1, 1], [0, 0, 1, 1, 1]])  # the second row allows none of the first
    assert_allclose(describe(mask, np.array([[0, 2], [1, 0]])), np.log([[4, 6]] * 2), rtol=1e-6)
