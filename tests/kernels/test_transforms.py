"""`fuse` as a JAX function: batches, nested `vmap`, closures and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

from jaxrl_gpu.kernels import fuse
from tests.kernels.compare import assert_matches_vmap, assert_same, kernels_in, normal, on_kernel


def swing(x, w):
    return jnp.sin(x) * w + x.sum()


def assert_same_under(transform, *args, function=swing, fused=None, kernels=1):
    lowered = jax.jit(transform(fused or fuse(function))).lower(*args)
    assert kernels_in(lowered) == kernels
    assert_same(lowered.compile()(*args), jax.jit(transform(function))(*args))


@pytest.mark.parametrize("size", [0, 1, 17, 1031])
def test_any_batch_size(size, back_end):
    assert_same_under(jax.vmap, normal(size, 5), normal(size), kernels=min(size, 1))


def test_a_call_without_vmap_or_jit(device):
    x, fused_swing = normal(5), fuse(swing)
    assert_same(fused_swing(x, 2.0), swing(x, 2.0))
    with jax.disable_jit():
        assert_same(fused_swing(x, w=2.0), swing(x, 2.0))
    assert fused_swing.__name__ == "swing"


def test_pytrees_with_empty_unused_and_repeated_leaves(back_end):
    def function(tree, unused):
        return {"a": (tree["x"], tree["x"], None), "empty": tree["empty"] + 1, "constant": 3}

    assert_matches_vmap(function, {"x": normal(7, 2), "empty": normal(7, 0)}, normal(7))


def test_functions_without_inputs_or_outputs(back_end):
    assert jax.vmap(fuse(lambda: jnp.arange(2)), axis_size=3)().tolist() == [[0, 1]] * 3
    assert jax.vmap(fuse(lambda x: None))(normal(3)) is None
    assert jax.vmap(fuse(lambda x: x[:0]))(normal(3, 2)).shape == (3, 0)


def test_weak_types_stay_weak(device):
    assert (fuse(lambda x: x + 1)(1.0) * jnp.ones(1, jnp.float16)).dtype == jnp.float16


@pytest.mark.parametrize(
    "inner, outer, x, w",
    [
        ((0, 0), (0, 0), (2, 3, 5), (2, 3)),
        ((0, None), (None, 0), (3, 5), (2,)),
        ((0, None), (0, None), (2, 3, 5), ()),
        ((1, 0), (2, None), (5, 3, 2), (3,)),
        ((0, 0), (None, 0), (1, 5), (4, 1)),
        ((None, 0), (0, None), (1, 5), (4,)),
    ],
)
def test_nested_vmap_is_one_call(inner, outer, x, w, device):
    assert_same_under(lambda f: jax.vmap(jax.vmap(f, inner), outer, 1), normal(*x), normal(*w))


def test_keys_are_shared_and_nested_like_any_argument(back_end):
    def draw(key, n):
        return random.fold_in(key, n)

    def grid(f):
        return jax.vmap(jax.vmap(f, (None, 0)), (0, None))

    keys = random.split(random.key(0), 3)
    assert_same_under(grid, keys, np.arange(7), function=draw)


def test_closed_over_tracers_become_arguments(device):
    def outer(wrap):
        def function(w, key, xs):
            return jax.vmap(wrap(lambda x: swing(x, w) + np.arange(5) + random.uniform(key)))(xs)

        return jax.vmap(function, (0, None, None))

    args = normal(3), random.key(0), normal(7, 5)
    assert_same_under(outer, *args, function=lambda f: f, fused=fuse)


def test_gradient_with_respect_to_a_closed_over_value(device):
    def slope(wrap):
        return jax.grad(lambda w: jax.vmap(wrap(lambda x: swing(x, w)))(normal(7, 5)).sum())(2.0)

    assert_same(slope(fuse), slope(lambda f: f))


def test_inside_scan_and_another_fused_function(device):
    def rollout(f):
        return lambda x, ws: lax.scan(lambda x, w: (jax.vmap(f)(x, w) / 9, x), x, ws)

    def twice(f):
        return lambda xs, w: jax.vmap(f, (0, None))(xs, w) + f(xs[0], w)

    assert_same_under(rollout, normal(7, 5), normal(3, 7))
    args = normal(7, 2, 5), normal(7)
    assert_same(on_kernel(twice(fuse(swing)), *args), jax.vmap(twice(swing))(*args))


def _total(f):
    return lambda x, w: jax.vmap(f, (0, None))(x, w).sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, w: jax.jvp(jax.vmap(f, (0, None)), (x, w), (x, w)),
        lambda f: jax.value_and_grad(_total(f), (0, 1)),
        lambda f: jax.vmap(jax.jacrev(f), (0, None)),
        lambda f: jax.hessian(_total(f)),
        lambda f: jax.grad(jax.checkpoint(_total(f))),
    ],
    ids=["jvp", "grad", "jacrev", "hessian", "checkpoint"],
)
def test_derivatives_use_the_original_function(transform, device):
    assert_same_under(transform, normal(3, 5), normal(), kernels=0)


def test_derivatives_keep_custom_rules_and_pass_integers_and_keys(device):
    flipped = jax.custom_vjp(lambda x: x)
    flipped.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

    def function(x, n, key):
        return flipped(x) * n, (n + 1, random.split(key))

    def slopes(f):
        keys = random.split(random.key(0), 3)
        return jax.vmap(jax.grad(f, has_aux=True))(normal(3), np.arange(3), keys)

    assert_same(slopes(fuse(function)), slopes(function))


def test_a_lane_does_not_depend_on_its_neighbours(back_end):
    def function(x):
        y = lax.while_loop(lambda y: abs(y[0]) > 0.1, lambda y: 0.3 * y + 0.01 * jnp.sin(y), x)
        large = lambda: jnp.cos(abs(jnp.outer(y, jnp.arange(30.0)) - 1).sum(1))  # noqa: E731
        return lax.cond(x[1] > 0, large, lambda: y) * x + jnp.sin(x)

    run, x = jax.vmap(fuse(function)), normal(64, 5)
    expected = np.asarray(run(x)).view(np.int32)
    order = np.random.default_rng(0).permutation(64)
    np.testing.assert_array_equal(run(x[order]).view(np.int32), expected[order])
    for neighbour in (0, np.nan, 1e30, -1e30):
        crowd = np.where(np.arange(64)[:, None] % 16 == 3, x, np.float32(neighbour))
        np.testing.assert_array_equal(run(crowd).view(np.int32)[3::16], expected[3::16])
    np.testing.assert_array_equal(run(x[9:10]).view(np.int32), expected[9:10])
