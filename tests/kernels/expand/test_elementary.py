"""Elementary functions against wider arithmetic, and the documented departures from IEEE results."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from tests.kernels.compare import on_kernel

_erfc = np.vectorize(math.erfc)
REFERENCES = dict(
    sin=np.sin, cos=np.cos, tan=np.tan, asin=np.arcsin, acos=np.arccos, atan=np.arctan,
    sinh=np.sinh, cosh=np.cosh, tanh=np.tanh, asinh=np.arcsinh, acosh=np.arccosh, atanh=np.arctanh,
    exp=np.exp, exp2=np.exp2, expm1=np.expm1, log=np.log, log1p=np.log1p, cbrt=np.cbrt,
    erf=lambda x: special.erf(x.astype(float)), erfc=lambda x: _erfc(x.astype(float)),
    erf_inv=special.erfinv, logistic=special.expit, sqrt=np.sqrt, rsqrt=lambda x: 1 / np.sqrt(x),
)  # fmt: skip
WIDER = {"float32": np.float64, "float64": np.longdouble}
ULPS = {"float32": 4, "float64": 8}


@pytest.fixture(params=WIDER)
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


def _whole_range(dtype, every=1):
    """Every binade, the places where a reduction or a formula changes, and the special values."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    integer, overflow = f"i{info.bits // 8}", np.log(info.max)
    ends = np.array([info.tiny, np.inf], dtype).view(integer)
    patterns = rng.integers(*ends, 60_000, dtype=integer).view(dtype)
    dense = [rng.uniform(0, high, 20_000) for high in (1, 4, 30, 1.25 * overflow, 2e5)]
    near_one = 1 + np.arange(-3000, 3000) * float(info.epsneg)
    zeros_of_sine = np.arange(70_000) * (np.pi / 2)
    edges = [0, 1, 2, 3, info.tiny, info.max, overflow, np.nextafter(overflow, 0), np.inf, np.nan]
    x = np.concatenate([patterns, *dense, near_one, zeros_of_sine])[::every]
    x = np.concatenate([x, edges], dtype=dtype)
    return np.concatenate([x, -x])


def _ulps(actual, reference, *args):
    """The error in steps of the type. A result below the smallest normal number may be zero."""
    actual, tiny = np.asarray(actual), np.finfo(actual.dtype).tiny
    with np.errstate(all="ignore"):
        exact = reference(*(a.astype(WIDER[a.dtype.name]) for a in args))
        rounded = exact.astype(actual.dtype)
        errors = np.abs(actual - exact) / np.spacing(np.abs(rounded))
    flushed = (np.abs(exact) <= tiny * (1 + 1e-6)) & (actual == 0)
    right = (actual == rounded) | (np.isnan(actual) & np.isnan(exact)) | flushed
    return np.where(right, 0, np.nan_to_num(errors, nan=np.inf))


def _check_ulps(dtype, every):
    x = _whole_range(dtype, every)
    names = [name for name in REFERENCES if (name, dtype) != ("erf_inv", "float64")]
    outputs = on_kernel(lambda x: {name: getattr(lax, name)(x) for name in names}, x)
    errors = {name: _ulps(outputs[name], REFERENCES[name], x) for name in names}
    worst = {name: (float(e.max()), x[e.argmax()]) for name, e in errors.items()}
    assert not {name: pair for name, pair in worst.items() if pair[0] > ULPS[dtype]}


def test_each_function_is_within_a_few_ulp(dtype, back_end):
    _check_ulps(dtype, every=19)


@pytest.mark.slow
def test_each_function_is_within_a_few_ulp_on_a_dense_sample(dtype, device):
    _check_ulps(dtype, every=1)


def test_functions_of_two_arguments(dtype, back_end):
    rng, whole = np.random.default_rng(1), _whole_range(dtype, every=5)
    bases = rng.uniform(0.5, 2, 50_000)  # to powers that reach both ends of the range
    powers = rng.uniform(-1, 1, 50_000) * np.log(np.finfo(dtype).max) / np.log(bases)
    edges = np.meshgrid(*[np.concatenate([whole[-10:], -whole[-10:], [0.5, -0.5]])] * 2)
    a = np.concatenate([whole, bases, edges[0].ravel()], dtype=dtype)
    b = np.concatenate([rng.permutation(whole), powers, edges[1].ravel()], dtype=dtype)
    angle, power, rest = on_kernel(lambda *ab: (lax.atan2(*ab), lax.pow(*ab), lax.rem(*ab)), a, b)
    assert _ulps(angle, np.arctan2, a, b).max() <= 4
    assert _ulps(power, np.power, a, b).max() <= {"float32": 1, "float64": 24}[dtype]
    normal = ~(
        abs(b) < np.finfo(dtype).tiny / np.finfo(dtype).eps
    )  # or a CPU may flush a remainder
    assert _ulps(rest, np.fmod, a, b)[normal].max() == 0


def test_a_constant_zero_hides_nan_but_a_computed_zero_does_not(device):
    x, zeros = np.float32([np.nan, np.inf]), np.zeros(2, np.float32)
    product, quotient, computed = on_kernel(lambda x, zero: (0 * x, 0 / x, zero * x), x, zeros)
    assert product.tolist() == quotient.tolist() == [0, 0]
    assert np.isnan(computed).all()


def test_division_by_a_constant_is_within_one_step(device):
    x = np.arange(1, 1000, dtype=np.float32)
    np.testing.assert_array_max_ulp(np.asarray(on_kernel(lambda x: x / 7, x)), x / 7, 1)


def test_subnormal_numbers_are_treated_as_xla_treats_them(back_end):
    def function(x, xp=jnp):
        return x * 0.25, x > 0, xp.log(x), xp.sqrt(x)

    x = np.tile(np.float32([1e-40, 2e-38]), 10_000)  # enough rows to reach the other threads
    found, expected = on_kernel(function, x), jax.jit(function)(x)
    if back_end == "emulated" and found[1].all():  # callbacks of newer JAX keep them, as a GPU does
        expected = function(x, np)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)
