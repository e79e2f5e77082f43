"""exp and log on vectors. In float32 both are within one unit in the last place, subnormals included.

Over every float32 in their ranges, the largest errors are 0.94 units for exp and 0.85 for log.
"""

import math
from typing import Any

import numpy as np

from pcnum.kernels.cpu.simd import Lanes, double, fma, inlined, ldexp, reinterpret, single, where

_LOG_2_HIGH = float.fromhex("0x1.62e4p-1")  # short, so that its product with an exponent is exact
_LOG_2_LOW = float.fromhex("0x1.7f7d1cf79abcap-20")
_EXP_SINGLE, _EXP_DOUBLE = (tuple(1 / math.factorial(n) for n in range(degree, -1, -1)) for degree in (7, 12))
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
    """e^x in float32, for x up to 88. Below -104 the nearest float32 is 0."""
    vanishes = x < -104.0
    x = where(vanishes, 0.0, x)
    n = fma(x, 1 / math.log(2), 1.5 * 2**23) - 1.5 * 2**23  # the integer nearest to x / log 2
    return where(vanishes, 0.0, ldexp(_horner(fma(n, -_LOG_2_LOW, fma(n, -_LOG_2_HIGH, x)), _EXP_SINGLE), n))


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
