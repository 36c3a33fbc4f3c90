"""The numbers behind the elementary functions: polynomials, and constants to many bits."""

import decimal
import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from jaxrl_gpu.kernels.graph.nodes import F32

_PI_BITS = 1300
"""Enough to reduce the largest float64 angle."""


def _arctan_of_inverse(n: int) -> int:
    """atan(1 / n), times 2 to the `_PI_BITS`."""
    odd = range(1, _PI_BITS, 2)
    return sum((-1) ** (k // 2) * (2**_PI_BITS // (k * n**k)) for k in odd)


HALF_PI = Fraction(8 * _arctan_of_inverse(5) - 2 * _arctan_of_inverse(239), 2**_PI_BITS)  # Machin
LOG_2 = Fraction(decimal.Context(prec=60).ln(2))


@functools.cache
def split(value: Fraction, parts: int, type_: str) -> list[float]:
    """Numbers of a type whose sum is `value` to many more bits than one of them holds."""
    head = float(np.array(float(value), type_))
    return [head] if parts == 1 else [head, *split(value - Fraction(head), parts - 1, type_)]


@functools.cache
def coefficients(type_: str) -> dict[str, list[float]]:
    """Of polynomials over each function's reduced range, the lowest power first.

    They stand for what is left after the function's first term: (sin x - x) / x³ in powers of x²,
    and likewise for the other odd ones; (cos x - 1) / x² in powers of x²; (expm1 x - x) / x².
    """
    return _interpolated() if type_ == F32 else _series()


def _fit(f: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(f), degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def _in_square(f: Callable[[float], float], high: float, degree: int) -> list[float]:
    return _fit(lambda square: f(math.sqrt(square)), 0.0, high**2, degree)


def _inverse_erf(w: float) -> float:
    """erfinv(x) / x, where w = -log(1 - x²)."""
    x = math.sqrt(-math.expm1(-w))
    tail, low, high = math.exp(-w) / (1 + x), 0.0, 6.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if math.erfc(middle) > tail else (low, middle)
    return low / x


def _interpolated() -> dict[str, list[float]]:
    """Through the true function at Chebyshev points, which takes the fewest terms."""
    return {
        "sin": _in_square(lambda x: (math.sin(x) - x) / x**3, 0.8, 2),
        "cos": _in_square(lambda x: (math.cos(x) - 1) / x**2, 0.8, 3),
        "atan": _in_square(lambda x: (math.atan(x) - x) / x**3, 1.0, 8),
        "asin": _in_square(lambda x: (math.asin(x) - x) / x**3, 0.5, 4),
        "atanh": _in_square(lambda x: (math.atanh(x) - x) / x**3, 0.172, 2),
        "expm1": _fit(lambda x: (math.expm1(x) - x) / x**2, -0.35, 0.35, 5),
        "erf_inv_centre": _fit(lambda u: _inverse_erf(u + 2.5), -2.5, 2.5, 9),
        "erf_inv_tail": _fit(lambda u: _inverse_erf((u + 3) ** 2), math.sqrt(5) - 3, 1.0, 9),
    }


def _series() -> dict[str, list[float]]:
    """Taylor's, since float64 values are too coarse to fit float64 polynomials to."""
    return {
        "sin": [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)],
        "cos": [(-1) ** k / math.factorial(2 * k) for k in range(1, 9)],
        "atan": [(-1) ** k / (2 * k + 1) for k in range(1, 21)],
        "asin": [math.comb(2 * k, k) / (4**k * (2 * k + 1)) for k in range(1, 25)],
        "atanh": [1 / (2 * k + 1) for k in range(1, 13)],
        "expm1": [1 / math.factorial(k) for k in range(2, 15)],
        "erf": [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(1, 13)],
    }
