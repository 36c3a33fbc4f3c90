"""GAE against numbers worked out by hand."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_gpu.agents import Rollout
from jaxrl_gpu.agents.parts.returns import gae, next_values
from tests.probes import Counter, batch, play

NONE, MIDDLE, ALL = np.bool_([0, 0, 0]), np.bool_([0, 1, 0]), np.bool_([1, 1, 1])


# With γ = 0.5, δ = [1 + 10 - 10, 2 + 20 - 20, 3 + 25 - 30] = [1, 2, -2].
@pytest.mark.parametrize(
    "terminated, truncated, valid, gae_lambda, expected",
    [
        pytest.param(NONE, NONE, ALL, 0.0, [1, 2, -2], id="one-step errors"),
        pytest.param(NONE, NONE, ALL, 0.5, [1.375, 1.5, -2], id="a mixture"),
        pytest.param(NONE, NONE, ALL, 1.0, [1.5, 1, -2], id="whole returns"),
        pytest.param(NONE, MIDDLE, ALL, 0.5, [1.5, 2, -2], id="truncation bootstraps"),
        pytest.param(MIDDLE, NONE, ALL, 0.5, [-3.5, -18, -2], id="termination does not"),
        pytest.param(MIDDLE, MIDDLE, ALL, 0.5, [-3.5, -18, -2], id="termination wins"),
        pytest.param(NONE, NONE, ~MIDDLE, 0.5, [1, 0, -2], id="an invalid row"),
    ],
)
def test_gae(terminated, truncated, valid, gae_lambda, expected):
    reward, value, next_value = np.float32([[1, 2, 3], [10, 20, 30], [20, 40, 50]])
    rollout = Rollout(None, None, reward, None, terminated, truncated, valid)
    found = jax.jit(gae)(rollout, value, next_value, 0.5, gae_lambda)
    assert_allclose(found, expected)


def test_a_time_limit_bootstraps_from_the_true_last_observation():
    def critic(obs):
        return 10 * obs[..., 0] + 5

    first, steps = play(batch(Counter(3), 2), 7)
    value = critic(np.concatenate([first[None], steps.obs[:-1]]))
    next_value = next_values(critic, value, *jax.device_put((steps.next_obs, steps.truncated)))
    targets = value + gae(steps, value, next_value, 0.9, 1.0)
    assert_allclose(targets[:, 0], [28.225, 30.25, 32.5] * 2 + [14.5], rtol=1e-6)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_next_values_are_right_however_many_rows_are_truncated(share):
    rng = np.random.default_rng(0)
    obs, truncated = rng.random((10, 6), np.float32), rng.random((9, 6)) < share
    next_obs = np.where(truncated, -obs[1:], obs[1:])
    found = jax.jit(next_values, static_argnums=0)(triple, triple(obs[:-1]), next_obs, truncated)
    assert_allclose(found, triple(next_obs), atol=1e-6)


def triple(obs):
    return 3 * obs
