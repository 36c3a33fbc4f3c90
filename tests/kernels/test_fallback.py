"""A function that cannot become a kernel gives XLA's result and one warning that says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

from jaxrl_gpu.kernels import FuseWarning, expand, fuse
from jaxrl_gpu.kernels.backends.cpu import handler
from jaxrl_gpu.kernels.expand import expander
from jaxrl_gpu.kernels.expand.rules import control
from jaxrl_gpu.kernels.graph import builder
from jaxrl_gpu.kernels.primitive import Program
from tests.kernels.compare import assert_matches_vmap, assert_same, normal


def assert_falls_back(function, cause, x=None):
    x = normal(3, 4) if x is None else x
    run = jax.vmap(fuse(function))
    with pytest.warns(FuseWarning, match=cause) as caught:
        result = run(x)
        run(x[:2])
    assert [warning.category for warning in caught].count(FuseWarning) == 1
    assert_same(result, jax.jit(jax.vmap(function))(x))


def _callback(x):
    return jax.pure_callback(np.negative, x, x, vmap_method="sequential")


@pytest.mark.parametrize(
    "function, cause",
    [
        (lax.lgamma, "^lgamma runs through XLA.*the primitive 'lgamma'"),
        (_callback, "the primitive 'pure_callback'"),
        (lambda x: x.astype(jnp.bfloat16), "the dtype bfloat16"),
        (lambda x: abs(x * 1j), "the dtype complex64"),
        (lambda x: random.bits(random.key(x.argmax(), impl="rbg")), "the dtype key<rbg>"),
        (lambda x: lax.bitcast_convert_type(x, jnp.uint8), "'bitcast_convert_type'"),
        (lambda x: jnp.tile(x, 6000), r"24,004 scalars \(limit 20,000\)"),
        (lambda x: jnp.tile(x, 200_000)[5], "an array of 800,000 elements"),
    ],
)
def test_unsupported_functions(function, cause, device):
    assert_falls_back(function, cause)


def test_dead_code_is_no_obstacle():
    assert_matches_vmap(lambda x: (lax.lgamma(x), x + 1)[1], normal(3))


def test_a_collective_over_the_batch():
    with pytest.warns(FuseWarning, match="collective"):
        totals = jax.vmap(fuse(lambda x: lax.psum(x, "batch")), axis_name="batch")(np.arange(3))
    assert totals.tolist() == [3, 3, 3]


def test_a_function_that_calls_a_refused_one():
    inner = Program(jnp.negative, [normal(4)], "inner")
    inner.choice.refuse("it was told to", warn=False)
    assert_falls_back(lambda x: inner(x), "it calls inner.*it was told to")


def test_the_old_random_stream():
    with jax.threefry_partitionable(False):
        assert_falls_back(lambda x: random.bits(random.key(x.argmax()), (3,)), "partitionable")


def test_side_effects_still_happen():
    seen = []

    def noisy(x):
        jax.debug.callback(lambda value: seen.append(int(value)), x)
        return x + 1

    with pytest.warns(FuseWarning, match="side effect") as caught:
        result = jax.vmap(fuse(noisy))(np.arange(3))
    jax.effects_barrier()
    assert (result.tolist(), sorted(seen), len(caught)) == ([1, 2, 3], [0, 1, 2], 1)


@pytest.mark.parametrize(
    "module, limit, cause",
    [
        (expand, "MAX_OPERATIONS", r"operations \(limit 50\)"),
        (builder, "MAX_NODES", "more than 50 scalar values"),
        (builder, "MAX_STEPS", "more than 50 steps"),
    ],
)
def test_each_limit_on_size(module, limit, cause, monkeypatch):
    monkeypatch.setattr(module, limit, 50)
    assert_falls_back(lambda x: jnp.exp(x), cause)


def test_branches_nested_beyond_pythons_stack(monkeypatch):
    monkeypatch.setattr(control, "_BRANCH_SIZE", 0)

    def step(x, flag):
        return lax.cond(flag, jnp.square, lambda x: 0.5, x), None

    def function(flags):  # only the next branch reads a branch's result, so each lies in the next
        return lax.scan(step, 0.5, flags)[0]

    assert_falls_back(function, "nested too deeply", normal(3, 600) > 0)


def _all_pairs(x):
    points = jnp.tile(x, 150)
    return jnp.sort(points[:, None] - points, axis=None)[7]


def test_a_huge_function_is_refused_unexpanded_with_its_size_and_the_cause(monkeypatch):
    monkeypatch.setattr(builder.ScalarGraph, "op", lambda *args: pytest.fail("it was expanded"))
    size = r"about [\d,]{9,} operations before simplification \(limit 900,000\)"
    place = r"100% in _all_pairs of test_fallback.py; .* a 'sort' of shape \(360000,\)"
    assert_falls_back(_all_pairs, f"{size}: {place}")


def test_a_table_that_is_too_large():
    table = np.zeros(expander.MAX_TABLE_SIZE + 1, np.int8)
    assert_falls_back(lambda x: jnp.asarray(table)[x.argmax()], "a table of 4,194,305 elements")


def test_the_most_scalars_allowed_fit_on_the_stack(back_end):
    with jax.enable_x64():
        x = normal(200, expand.MAX_SCALARS - 1).astype(np.float64)
        assert_matches_vmap(lambda x: x[-1] + x[0], x)


def test_an_unknown_ffi_version(monkeypatch, on_the_cpu):
    monkeypatch.setattr(handler, "ffi_version", lambda: (9, 1))
    assert_falls_back(lambda x: x + 1, "version 9.1 of XLA's FFI")


def test_a_missing_ffi_header(monkeypatch, tmp_path, on_the_cpu):
    monkeypatch.setattr(handler, "header", lambda: tmp_path / "c_api.h")
    monkeypatch.setattr(handler, "ffi_version", handler.ffi_version.__wrapped__)
    assert_falls_back(lambda x: x + 1, "FFI cannot be read")


def test_a_primitive_whose_parameters_a_new_jax_has_changed(monkeypatch):
    monkeypatch.setitem(expander.RULES, "rev", lambda x, eqn, a: eqn.params["renamed"])
    assert_falls_back(lambda x: x[::-1], "'rev'.*renamed")
