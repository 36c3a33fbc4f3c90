"""Elementary float32 functions from arithmetic alone, good to a few ulp over their whole range.

Each polynomial interpolates the true function at Chebyshev points of its reduced range.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl_gpu.kernels.graph import F32, I32
from jaxrl_gpu.kernels.scalar import Scalar, maximum, minimum, rarely, where

_LARGEST_REDUCIBLE_ANGLE = 1e5


def _fit(f: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(f), degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def _in_square(f: Callable[[float], float], high: float, degree: int) -> list[float]:
    return _fit(lambda square: f(math.sqrt(square)), 0.0, high**2, degree)


def _split(value: float, parts: int) -> list[float]:
    """float32 numbers whose sum is `value` to many more bits than one of them holds."""
    head = float(np.float32(value))
    return [head] if parts == 1 else [head, *_split(value - head, parts - 1)]


def _inverse_erf(w: float) -> float:
    """erfinv(x) / x, where w = -log(1 - x²)."""
    x = math.sqrt(-math.expm1(-w))
    tail, low, high = math.exp(-w) / (1 + x), 0.0, 6.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if math.erfc(middle) > tail else (low, middle)
    return low / x


@functools.cache
def _coefficients() -> dict[str, list[float]]:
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


def _horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _odd(name: str, x: Scalar) -> Scalar:
    square = x * x
    return x + x * square * _horner(square, _coefficients()[name])


def libm(name: str, x: Scalar, *others: Scalar) -> Scalar:
    """The C library's function, one lane at a time: exact but slow."""
    return x.apply(f"libm.{name}", *others)


_HALF_PI = [*_split(math.pi / 2, 2)]
_HALF_PI.append(math.pi / 2 - _HALF_PI[0] - _HALF_PI[1] + math.cos(math.pi / 2))


def _sine(x: Scalar, quarter_turns: int, name: str) -> Scalar:
    # Adding 1.5 * 2**23 rounds to an integer and leaves that integer in the low bits.
    shifted = x.apply("fma", 2 / math.pi, 1.5 * 2**23)
    turns, rest = shifted - 1.5 * 2**23, x
    for part in _HALF_PI:
        rest = turns.apply("fma", -part, rest)
    quadrant = shifted.apply("bitcast", to=I32) + quarter_turns
    square = rest * rest
    cosine = 1 + square * _horner(square, _coefficients()["cos"])
    result = where((quadrant & 1).ne(0), cosine, _odd("sin", rest))
    result = where((quadrant & 2).ne(0), -result, result)
    return rarely(abs(x) > _LARGEST_REDUCIBLE_ANGLE, libm(name, x), result)


def sin(x: Scalar) -> Scalar:
    return _sine(x, 0, "sin")


def cos(x: Scalar) -> Scalar:
    return _sine(x, 1, "cos")


def tan(x: Scalar) -> Scalar:
    return sin(x) / cos(x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    steep = abs(y) > abs(x)
    small, large = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    # Equal sizes are set apart because 0 / 0 and inf / inf have defined angles.
    ratio = where(small.eq(large), where(large.eq(0), large, 1), small / large)
    angle = _odd("atan", ratio)
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(x.apply("bitcast", to=I32) < 0, math.pi - angle, angle)
    return angle.apply("copysign", y)


def atan(x: Scalar) -> Scalar:
    return atan2(x, x.like(1))


def _reduced_asin(x: Scalar) -> tuple[Scalar, Scalar]:
    """Where |x| > 1/2, asin(sqrt((1 - |x|) / 2)), which is acos|x| / 2; elsewhere asin(x)."""
    far = abs(x) > 0.5
    return far, _odd("asin", where(far, (0.5 - 0.5 * abs(x)).apply("sqrt"), x))


def asin(x: Scalar) -> Scalar:
    far, angle = _reduced_asin(x)
    return where(far, (math.pi / 2 - 2 * angle).apply("copysign", x), angle)


def acos(x: Scalar) -> Scalar:
    far, angle = _reduced_asin(x)
    return where(far, where(x < 0, math.pi - 2 * angle, 2 * angle), math.pi / 2 - angle)


def _power_of_two(exponent: Scalar) -> Scalar:
    return ((exponent + 127) << 23).apply("bitcast", to=F32)


def _reduced_exp(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """(m, a, b) with exp(x) = (1 + m)·a·b. Two scales reach both ends of float32's range."""
    x = minimum(maximum(x, -105.0), 89.0)
    shifted = x.apply("fma", 1 / math.log(2), 1.5 * 2**23)
    count, rest = shifted - 1.5 * 2**23, x
    for part in _split(math.log(2), 2):
        rest = count.apply("fma", -part, rest)
    exponent = shifted.apply("bitcast", to=I32) - 0x4B400000
    half = exponent.apply("sar", 1)
    small = rest + rest * rest * _horner(rest, _coefficients()["expm1"])
    return small, _power_of_two(half), _power_of_two(exponent - half)


def exp(x: Scalar) -> Scalar:
    small, a, b = _reduced_exp(x)
    return (small + 1) * a * b


def expm1(x: Scalar) -> Scalar:
    small, a, b = _reduced_exp(x)
    return where(x > 80, exp(x), small.apply("fma", a * b, a * b - 1))


def tanh(x: Scalar) -> Scalar:
    grown = expm1(2 * minimum(abs(x), 10.0))
    return (grown / (grown + 2)).apply("copysign", x)


def log(x: Scalar) -> Scalar:
    # x = mantissa * 2**exponent with the mantissa between sqrt(1/2) and sqrt(2).
    bits = x.apply("bitcast", to=I32)
    exponent = (bits - 0x3F3504F3).apply("sar", 23)
    mantissa = (bits - (exponent << 23)).apply("bitcast", to=F32)
    high, low = _split(math.log(2), 2)
    count = exponent.apply("convert", to=F32)
    result = count * high + (count * low + 2 * _odd("atanh", (mantissa - 1) / (mantissa + 1)))
    result = where(x < math.inf, result, x)
    return where(x.eq(0), -math.inf, where(x < 0, math.nan, result))


def log1p(x: Scalar) -> Scalar:
    # The quotient undoes the rounding of 1 + x.
    shifted = 1 + x
    result = log(shifted) * (x / (shifted - 1))
    return where(shifted.eq(1) | x.eq(math.inf), x, result)


def erf_inv(x: Scalar) -> Scalar:
    w = -log((1 - x) * (1 + x))
    centre = _horner(w - 2.5, _coefficients()["erf_inv_centre"])
    tail = _horner(w.apply("sqrt") - 3, _coefficients()["erf_inv_tail"])
    return x * where(abs(x).eq(1), math.inf, where(w < 5, centre, tail))
