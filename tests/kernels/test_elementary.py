"""Elementary functions against float64, and the documented departures from IEEE results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from tests.kernels.compare import on_kernel

TINY = np.finfo(np.float32).tiny
REFERENCES = dict(
    sin=np.sin, cos=np.cos, tan=np.tan, asin=np.arcsin, acos=np.arccos, atan=np.arctan,
    sinh=np.sinh, cosh=np.cosh, tanh=np.tanh, asinh=np.arcsinh, acosh=np.arccosh, atanh=np.arctanh,
    exp=np.exp, exp2=np.exp2, expm1=np.expm1, log=np.log, log1p=np.log1p, cbrt=np.cbrt,
    erf=special.erf, erfc=special.erfc, erf_inv=special.erfinv, logistic=special.expit,
    sqrt=np.sqrt, rsqrt=lambda x: 1 / np.sqrt(x),
)  # fmt: skip


def _whole_range():
    """Every binade, the places where a reduction or a formula changes, and the special values."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0x00800000, 0x7F800000, 60_000, dtype=np.int32).view(np.float32)
    dense = [rng.uniform(0, high, 20_000) for high in (1, 4, 110, 2e5)]
    near_one = 1 + np.arange(-3000, 3000) * 2.0**-24
    zeros_of_sine = np.arange(70_000) * (np.pi / 2)
    special_values = [TINY, np.finfo(np.float32).max, 88.72283, 88.72284, np.inf, np.nan]
    x = np.concatenate([patterns, *dense, near_one, zeros_of_sine, special_values], dtype="float32")
    return np.concatenate([x, -x])


def _ulps(actual, exact):
    """The error in float32 steps. A result below the smallest normal number may be zero."""
    rounded = exact.astype(np.float32)
    errors = np.abs(actual - exact) / np.spacing(np.abs(rounded))
    flushed = (np.abs(exact) <= TINY * (1 + 1e-6)) & (actual == 0)
    right = (actual == rounded) | (np.isnan(actual) & np.isnan(exact)) | flushed
    return np.where(right, 0, np.nan_to_num(errors, nan=np.inf))


@pytest.fixture(scope="module")
def results():
    x = _whole_range()
    return x, on_kernel(lambda x: {name: getattr(lax, name)(x) for name in REFERENCES}, x)


@pytest.mark.parametrize("name", REFERENCES)
def test_error_is_at_most_four_ulp(name, results):
    x, outputs = results
    with np.errstate(all="ignore"):
        errors = _ulps(np.asarray(outputs[name]), REFERENCES[name](x.astype(np.float64)))
    assert errors.max() <= 4, f"at {x[errors.argmax()]!r}"


def test_error_of_atan2_and_pow_is_at_most_four_ulp():
    y = np.tile(_whole_range(), 2)
    x = np.random.default_rng(1).permutation(y)
    outputs = on_kernel(lambda y, x: (lax.atan2(y, x), lax.pow(y, x)), y, x)
    for actual, reference in zip(outputs, (np.arctan2, np.power), strict=True):
        with np.errstate(all="ignore"):
            errors = _ulps(np.asarray(actual), reference(y.astype(float), x.astype(float)))
        assert errors.max() <= 4, f"at {y[errors.argmax()]!r}, {x[errors.argmax()]!r}"


def test_a_constant_zero_hides_nan_but_a_computed_zero_does_not():
    x, zeros = np.float32([np.nan, np.inf]), np.zeros(2, np.float32)
    product, quotient, computed = on_kernel(lambda x, zero: (0 * x, 0 / x, zero * x), x, zeros)
    assert product.tolist() == quotient.tolist() == [0, 0]
    assert np.isnan(computed).all()


def test_division_by_a_constant_is_within_one_step():
    x = np.arange(1, 1000, dtype=np.float32)
    np.testing.assert_array_max_ulp(np.asarray(on_kernel(lambda x: x / 7, x)), x / 7, 1)


def test_subnormal_numbers_are_treated_as_xla_treats_them():
    def function(x):
        return x * 0.25, x > 0, jnp.log(x), jnp.sqrt(x)

    x = np.tile(np.float32([1e-40, 2e-38]), 10_000)  # enough rows to reach the other threads
    for actual, expected in zip(on_kernel(function, x), jax.jit(function)(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
