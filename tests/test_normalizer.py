import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_gpu.normalizer import Normalizer, standardize

update, normalize = jax.jit(Normalizer.update), jax.jit(Normalizer.normalize)


def fitted(*batches):
    normalizer = Normalizer.create(np.float32(batches[0][0]))
    for rows in batches:
        normalizer = update(normalizer, np.float32(rows), np.ones(len(rows), bool))
    return normalizer


@pytest.mark.parametrize("batches", [[[10000, 10001, 10002]], [[10000], [10001], [10002]]])
def test_a_large_offset_costs_no_precision(batches):
    normalizer = fitted(*batches)
    assert normalizer.mean == 10001 and normalizer.count == 3
    assert np.sqrt(normalizer.variance) == pytest.approx(0.8165, abs=1e-4)


def test_many_updates_give_the_statistics_of_all_their_rows():
    rows = np.random.default_rng(0).normal([0, 1e4, -5], [1e-3, 1, 1e3], (200, 64, 3))
    rows[100:] += [1e-3, 2, 0]
    normalizer = fitted(*rows)
    assert_allclose(normalizer.mean, rows.mean((0, 1)), rtol=1e-4)
    assert_allclose(normalizer.variance, rows.var((0, 1)), rtol=5e-3)


def test_invalid_rows_are_left_out():
    rows = np.float32([[1, np.nan], [np.inf, 3]])
    normalizer = update(Normalizer.create(rows[0, 0]), rows, np.isfinite(rows))
    assert normalizer == (2, 2, 1)
    assert update(normalizer, rows, np.zeros((2, 2), bool)) == (2, 2, 1)


def test_it_standardises_clips_and_restores():
    normalizer = fitted([3, 7])
    assert_allclose(normalizer.normalize(np.float32([5, 9, 1e6, -1e6])), [0, 2, 10, -10])
    assert_allclose(normalizer.restore(np.float32([0, 2])), [5, 9])


def test_a_constant_observation_becomes_zero():
    assert fitted([4, 4]).normalize(np.float32(4)) == 0


def test_before_the_first_update_it_changes_nothing():
    assert Normalizer.create(np.float32(0)).normalize(np.float32(500)) == 500


def test_images_and_booleans_pass_through_and_integers_are_standardised():
    rows = {"image": np.uint8([[0, 9], [255, 7]]), "pair": (np.bool_([1, 0]), np.int32([2, 6]))}
    normalizer = Normalizer.create(jax.tree.map(lambda leaf: leaf[0], rows))
    found = normalize(update(normalizer, rows, np.ones(2, bool)), rows)
    assert_array_equal(found["image"], rows["image"], strict=True)
    assert_array_equal(found["pair"][0], rows["pair"][0], strict=True)
    assert_allclose(found["pair"][1], [-1, 1])


def test_statistics_merge_over_a_named_axis():
    def on_each(rows):
        return Normalizer.create(rows[0]).update(rows, np.ones(2, bool), "devices")

    merged = jax.jit(jax.vmap(on_each, axis_name="devices"))(np.float32([[0, 0], [10, 10]]))
    assert_array_equal(merged, [[4, 4], [5, 5], [25, 25]])


def test_bytes_are_standardised_as_codes_or_by_channel():
    like = {"codes": np.zeros(2, np.uint8), "image": np.zeros((2, 2, 1), np.uint8)}
    image = np.uint8([[0, 0], [0, 0]]), np.uint8([[0, 0], [0, 8]])
    batch = {"codes": np.uint8([[0, 1], [2, 3]]), "image": np.stack(image)[..., None]}
    found = normalize(update(Normalizer.create(like, uint8=True), batch, np.ones(2, bool)), batch)
    np.testing.assert_allclose(found["codes"], [[-1, -1], [1, 1]], atol=1e-5)
    assert found["image"].max() == pytest.approx(7**0.5, rel=1e-4)


def test_a_rare_large_advantage_is_not_clipped():
    values = np.float32(np.arange(16_384) == 0)
    assert jax.jit(standardize)(values, values < 2, None)[0] == pytest.approx(16_383**0.5, rel=1e-3)
