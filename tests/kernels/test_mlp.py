"""The network kernels against the same network in plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_gpu.kernels import layers, native
from jaxrl_gpu.kernels.mlp import relu_network


def plain(x, params):
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ params[-1][0] + params[-1][1]


def network(rows, widths, lead=()):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=(*lead, *shape)).astype(np.float32)

    pairs = itertools.pairwise(widths)
    return normal(rows, widths[0]), [(normal(a, b) / a**0.5, normal(b)) for a, b in pairs]


def agree(transform, *args, kernels=1):
    ours, theirs = (jax.jit(transform(f)) for f in (relu_network, plain))
    assert ours.lower(*args).as_text().count("custom_call @jaxrl_gpu") >= kernels
    for a, b in zip(*(jax.tree.leaves(f(*args)) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


def loss(f):
    return lambda x, params: jnp.sin(f(x, params)).sum()


def everything(f):
    return lambda *args: (f(*args), jax.grad(loss(f), (0, 1))(*args))


@pytest.mark.parametrize(
    ("rows", "widths"),
    [(1, (3, 256, 256, 2)), (601, (27, 64, 64, 8)), (97, (5, 70, 33, 17, 1)), (4000, (19, 1))],
)
def test_values_and_gradients(rows, widths):
    agree(everything, *network(rows, widths), kernels=3)


@pytest.mark.parametrize(("width", "cores"), [(4, 1), (8, 7)])
def test_other_vector_widths_and_core_counts(monkeypatch, width, cores):
    host = native.host()._replace(width=width)
    monkeypatch.setattr(native, "host", lambda: host)
    monkeypatch.setattr(layers.os, "cpu_count", lambda: cores)
    agree(everything, *network(1000 + width, (11, 90, 61, 3)), kernels=3)


@pytest.mark.parametrize("argument", [0, 1])
def test_a_gradient_of_the_input_or_the_weights_alone(argument):
    agree(lambda f: jax.grad(loss(f), argument), *network(100, (9, 40, 40, 2)), kernels=2)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
def test_several_networks_inside_and_outside_a_gradient(axes):
    args = [
        network(50, (9, 40, 40, 2), () if axis is None else (3,))[k] for k, axis in enumerate(axes)
    ]
    agree(lambda f: everything(jax.vmap(f, axes)), *args, kernels=3)
    agree(lambda f: jax.vmap(everything(f), axes), *args, kernels=3)


def test_forward_mode_and_second_derivatives():
    args = network(100, (9, 40, 40, 2))
    agree(lambda f: lambda *args: jax.jvp(f, args, args), *args)
    inner = lambda f: lambda x, params: jax.grad(loss(f))(x, params)  # noqa: E731
    agree(lambda f: jax.grad(loss(inner(f)), 1), *args, kernels=0)


def test_a_nan_stays_in_its_row_and_is_not_hidden():
    x, params = network(100, (9, 40, 40, 2))
    x[7, 0] = np.nan
    assert np.flatnonzero(np.isnan(relu_network(x, params)).any(1)).tolist() == [7]
