import functools

import jax
import numpy as np
import pytest

from jaxrl_gpu.agents.parts.gradients import permutation


@functools.cache
def shuffles(size, count=2000):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(lambda key: permutation(key, size)))(keys))


@pytest.mark.parametrize("size", [257, 17 * 19, 16_384])
def test_every_row_appears_once(size):
    assert (np.sort(shuffles(size, 8)) == np.arange(size)).all()


def test_a_row_is_equally_likely_to_land_anywhere(size=512):
    orders = shuffles(size)
    counts = np.bincount((np.arange(size) * size + orders).ravel(), minlength=size**2)
    assert counts.var() / counts.mean() == pytest.approx(1, abs=0.05)  # as for a Poisson law


def test_rows_at_any_distance_share_a_minibatch_as_often_as_by_chance(size=512):
    minibatch = np.argsort(shuffles(size)) // (size // 8)
    together = [(minibatch[:, gap:] == minibatch[:, :-gap]).mean() for gap in range(1, size // 2)]
    np.testing.assert_allclose(together, (size / 8 - 1) / (size - 1), atol=0.015)
