"""The small kernels around the networks, against what they stand in for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_gpu.kernels.ops import noise
from jaxrl_gpu.kernels.ops.networks.batches import take_rows

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def on_a_kernel(function, *args):
    lowered = jax.jit(function).lower(*args)
    assert "custom_call @jaxrl_gpu" in lowered.as_text()
    return lowered.compile()(*args)


@pytest.mark.parametrize("name", ["normal", "gumbel"])
def test_noise_is_jaxs_own_stream(name):
    keys, shape = jax.random.split(jax.random.key(3), 3), (9001, 3)
    found = on_a_kernel(jax.vmap(lambda key: getattr(noise, name)(key, shape)), keys)
    expected = jax.vmap(lambda key: getattr(jax.random, name)(key, shape))(keys)
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-6)


def test_other_kinds_of_key_draw_through_xla():
    for key in jax.random.PRNGKey(0), jax.random.key(0, impl="rbg"):
        np.testing.assert_array_equal(noise.normal(key, (300,)), jax.random.normal(key, (300,)))


def test_rows_of_every_type_for_a_population_and_under_a_gradient():
    rng = np.random.default_rng(0)
    floats = rng.normal(size=(2, 500, 3, 9)).astype(np.float32)
    tree = floats, np.arange(1000, dtype=np.int32).reshape(2, 500), floats[..., 0, 0] > 0
    rows = rng.integers(-5, 505, size=(2, 777), dtype=np.int32)
    found = on_a_kernel(jax.vmap(take_rows), tree, rows)
    for ours, array in zip(found, tree, strict=True):
        np.testing.assert_array_equal(ours, array[[[0], [1]], rows.clip(0, 499)], strict=True)
    counts = jax.grad(lambda a: take_rows(a, jnp.asarray(rows[0])).sum())(floats[0])
    np.testing.assert_array_equal(counts[:, 0, 0], np.bincount(rows[0].clip(0, 499)))
