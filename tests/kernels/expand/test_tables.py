"""An index that depends on data is a load, from a constant table or from an array on the stack."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

from jaxrl_gpu import fuse
from tests.kernels.compare import assert_matches_vmap, normal, on_kernel, operations
from tests.kernels.properties import for_all

READS = [
    lambda a, i: a[i[0], i[1]],
    lambda a, i: a[i],
    lambda a, i: a[1, i],
    lambda a, i: a.at[i[:2], i[1:]].get(mode="fill", fill_value=1),
    lambda a, i: a.at[:, i[0]].get(mode="clip"),
    lambda a, i: a.T[::-1][i[0], :2],
    lambda a, i: lax.dynamic_slice(a, i[:2], (2, 3)),
    lambda a, i: jnp.take_along_axis(a[:3], i[:, None], 1),
    lambda a, i: a.ravel()[a[i[0], i[1]].astype(int)],
    lambda a, i: lax.fori_loop(0, (i[2] % 3).astype(int), lambda k, _: a[k, i[1]], a[0, 0]),
    lambda a, i: lax.cond(i[2] > 0, lambda: a[i, i], lambda: a[0, :3]),
]


def _indices(shape, dtype, seed):
    """Each lane has its own. They lie inside, just outside, and at the ends of their type."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    near = random.integers(-max(shape) - 2, max(shape) + 2, (37, 3)).astype(dtype)
    far = random.choice(np.array([limits.min, limits.max], dtype), near.shape)
    return np.where(random.random(near.shape) < 0.1, far, near)


def _check_lookups(example):
    reads, shape, dtype, index_type, constant, seed = example
    values = (30 * normal(37, *shape, seed=seed)).clip(-99, 99)
    tables = values > 0 if dtype == "bool" else values.astype(dtype)

    def function(own, indices):
        return [read(jnp.asarray(tables[0]) if constant else own, indices) for read in reads]

    assert_matches_vmap(function, tables, _indices(shape, index_type, seed), rtol=0, atol=0)


@pytest.mark.parametrize(
    "example",
    [
        pytest.param((READS, (40, 33), "float32", "int8", True, 0), id="a table"),
        pytest.param((READS, (12, 3), "bool", "uint32", False, 0), id="an array"),
    ],
)
def test_each_lookup_matches_vmap(example, back_end):
    _check_lookups(example)


@pytest.mark.slow
def test_random_lookups_match_vmap(device):
    lookups = st.tuples(
        st.lists(st.sampled_from(READS), min_size=4, max_size=4, unique=True),
        st.sampled_from([(40, 33), (3, 4), (5, 30), (12, 3)]),
        st.sampled_from(["float32", "int32", "int8", "bool"]),
        st.sampled_from(["int32", "int8", "uint32", "int16"]),
        st.booleans(),
        st.integers(0, 1000),
    )
    for_all(lookups, 24, _check_lookups)


USES_OF_AN_INDEX = [
    lambda row, i: row[i],
    lambda row, i: row[i + 1],
    lambda row, i: row.at[i].set(9)[2:5].sum(),
    lambda row, i: row.at[i].add(9)[3],
    lambda row, i: lax.dynamic_slice(row, (i,), (2,), allow_negative_indices=False)[1],
    lambda row, i: lax.dynamic_update_slice(row, row[:2], (i,), allow_negative_indices=False)[4],
    lambda row, i: lax.cond(i > 3, lambda: row[i], lambda: row[0]),
    lambda row, i: lax.select_n((i % 2).astype(int), row[0], row[1]),
    lambda row, i: (row[0] << i.astype(int)) + i.astype(int),
]
WALKS_OF_A_TABLE = [
    lambda use, table: lax.map(use, table),
    lambda use, table: lax.scan(lambda total, i: (total + use(i), None), use(table[3]), table)[0],
    lambda use, table: jax.vmap(fuse(use))(table),
    lambda use, table: lax.fori_loop(0, 5, lambda k, total: total + use(table[k]), 0),
    lambda use, table: jnp.stack([use(table[k]) for k in (0, 7, -1)]),
]


def _check_table_of_indices(example):
    pairs, size, dtype = example
    table = np.random.default_rng(size).integers(8, size=size).astype(dtype)

    def function(row):
        return [walk(functools.partial(use, row), jnp.asarray(table)) for walk, use in pairs]

    assert_matches_vmap(function, (30 * normal(19, 8)).astype(np.int32), rtol=0, atol=0)


def test_each_walk_over_a_constant_table_of_indices_matches_vmap(device):
    pairs = list(zip(WALKS_OF_A_TABLE, USES_OF_AN_INDEX[::2], strict=True))
    _check_table_of_indices((pairs[:2] + pairs[3:], 1024, "uint8"))
    _check_table_of_indices((pairs[2:3], 1024, "int32"))


@pytest.mark.slow
def test_random_walks_over_a_constant_table_of_indices_match_vmap(device):
    pair = st.tuples(st.sampled_from(WALKS_OF_A_TABLE), st.sampled_from(USES_OF_AN_INDEX))
    programs = st.tuples(
        st.lists(pair, min_size=3, max_size=3, unique=True),
        st.sampled_from([1024, 1100, 40]),
        st.sampled_from(["uint8", "uint32", "int32"]),
    )
    for_all(programs, 12, _check_table_of_indices)


def test_a_height_field_of_a_million_points_takes_a_few_operations(device):
    heights = normal(1024, 1024)

    def height(place):
        row, column = place.astype(int)
        return (2 * jnp.asarray(heights))[row, column]

    places = np.float32([[0, 0], [1023.5, 7], [5000, -1], [512, 300]])
    assert operations(height, places[0]) < 50
    expected = 2 * heights[[0, 1023, 1023, 512], [0, 7, 1023, 300]]
    np.testing.assert_array_equal(on_kernel(height, places), expected)


def test_a_long_scan_loads_its_inputs_and_stores_its_outputs(back_end):
    def smooth(length):
        def step(mean, pair):
            return (later := 0.9 * mean + pair[0] * pair[1]), later

        weights = normal(length)
        return lambda xs: lax.scan(step, 0.0, (xs, weights), reverse=True)[1]

    assert operations(smooth(600), normal(600)) < 4 * 600
    assert_matches_vmap(smooth(600), normal(19, 600), atol=1e-4)


def test_keys_can_be_looked_up(back_end):
    def function(key, i):
        return jax.random.split(key, 40)[i]

    keys = jax.random.split(jax.random.key(0), 37)
    assert_matches_vmap(function, keys, _indices([40], "int32", 0)[:, 0])
