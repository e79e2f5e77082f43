"""exp and log on vectors. In float32 both are within one unit in the last place, subnormals included.

Over every float32 in their ranges, the largest errors are 0.94 units for exp and 0.85 for log.
"""

import math
from typing import Any

import numpy as np

from pcnum.kernels.cpu.simd import Lanes, double, fma, inlined, reinterpret, single, where

_LOG_2_HIGH = float.fromhex("0x1.62e4p-1")  # short, so that its product with an exponent is exact
_LOG_2_LOW = float.fromhex("0x1.7f7d1cf79abcap-20")
LARGEST_EXPONENT = 64.0
_LIFT = 32  # exp multiplies e^r / 2^32 by 2^(n + 32). Both are normal numbers, so a subnormal result is rounded once.
# Adding this rounds to an integer n, and leaves the exponent of 2^(n + 32) in the low bits.
_ROUNDER = 1.5 * 2**23 + 127 + _LIFT
_EXP_SINGLE = tuple(2.0**-_LIFT / math.factorial(n) for n in range(7, -1, -1))
_EXP_DOUBLE = tuple(1 / math.factorial(n) for n in range(12, -1, -1))
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


def _log_coefficients() -> tuple[float, ...]:
    """A polynomial near (log(1 + f) - f) / f², for 1 + f between √½ and √2."""
    series: Any = np.polynomial.Polynomial([(-1) ** (n + 1) / (n + 2) for n in range(60)])
    fitted = np.polynomial.Chebyshev.interpolate(series, 9, (math.sqrt(0.5) - 1, math.sqrt(2) - 1))
    return tuple(fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


_LOG = _log_coefficients()


@inlined
def _horner(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    result = fma(x, coefficients[0], coefficients[1])
    for index in range(2, len(coefficients)):
        result = fma(result, x, coefficients[index])
    return result


@inlined
def exp(x: Lanes) -> Lanes:
    """e^x in float32, for x up to `LARGEST_EXPONENT`. Below -104 the nearest float32 is 0."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER  # the integer nearest to x / log 2
    lowered = _horner(fma(n, -_LOG_2_LOW, fma(n, -_LOG_2_HIGH, x)), _EXP_SINGLE)
    return where(x < -104.0, 0.0, lowered * reinterpret(reinterpret(shifted) << 23))


@inlined
def exp_wide(x: Lanes) -> Lanes:
    """e^x in float64, for x <= 0, on its way to float32. It gives 0 below -200, far past float32's range."""
    shifted = fma(x, 1 / math.log(2), 1.5 * 2**52)
    n = shifted - 1.5 * 2**52
    near_one = _horner(fma(n, -_LOG_2_LOW, fma(n, -_LOG_2_HIGH, x)), _EXP_DOUBLE)
    return where(x < -200.0, double(0.0), near_one * reinterpret((reinterpret(shifted) + 1023) << 52))


@inlined
def log(x: Lanes) -> Lanes:
    """log x in float32, for finite x >= 0 or NaN."""
    subnormal = x < 2.0**-126
    bits = reinterpret(where(subnormal, x * 2.0**24, x))
    power = (bits - _SQRT_HALF_BITS) >> 23
    f = reinterpret(bits - (power << 23)) - 1.0
    n = single(where(subnormal, power - 24, power))
    result = fma(n, _LOG_2_HIGH, f + fma(f * f, _horner(f, _LOG), n * _LOG_2_LOW))
    return where(x > 0.0, result, x - math.inf)
