"""Double-double arithmetic in Numba: a layer's values, their derivatives, and logarithms with 25 decimals.

A *pair* is the unevaluated sum of two float64 numbers. A value is a pair whose first half is in [1, 2), times a power
of two of its own. Zero has the exponent -inf. With u = 2**-53, the second half is at most u times the first, and:

1. `_times` drops the product of the second halves, which is at most u² of the result. Its roundings cost u², u², 2u²
   and 3u², so a product is within `PRODUCT_ERROR`.
2. `_add_multiple` takes each term's leading product and each leading sum with their exact errors. In a sum S of n terms
   that are not negative, these errors and the second halves add up to at most (n + 2) u S. So adding them in float64
   costs at most (n + 2)² u² S, which `sum_error` doubles for the terms of higher order.
3. Inputs more than 2**900 below their region's largest are dropped, and what underflows is smaller still. `forward`
   vouches for a sum only if it is 0 term by term, or if each such loss is below 2**-199 of it. The doubling covers it.
4. Nothing is negative, so a product adds its factors' relative errors, and a sum keeps the largest of its terms'.
"""

import math
from typing import Any

import mpmath
import numpy as np
import torch
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from pcnum.circuit.compiled import entry_point

U2 = 2.0**-106
PRODUCT_ERROR = 9 * U2
LOG_ERROR, LOG_SHARE = 2.0**-83, 2.0**-100  # a logarithm is within the first, plus the second times its terms' size
SURE = 700  # binary places between a sum and its largest input, within which the sum is sure
_DROPPED = 900
_STEPS = 1024  # of the table of logarithms from 1 to 2


def sum_error(terms: int) -> float:
    return 2 * (terms + 2) ** 2 * U2


def _table_of_logs() -> np.ndarray:
    """Pairs whose first halves are multiples of 2**-50, so that adding a short number to one is exact."""
    context = mpmath.MPContext()
    context.prec = 120
    logs = [context.log(1 + step / _STEPS) for step in range(_STEPS + 1)]
    highs = [round(float(log) * 2.0**50) / 2.0**50 for log in logs]
    return np.array([highs, [float(log - high) for log, high in zip(logs, highs, strict=True)]])


_LOGS = _table_of_logs()
_LOG_2, _LOG_2_REST = math.log(2), float(_LOGS[0, -1] - math.log(2) + _LOGS[1, -1])
_inlined = register_jitable(forceinline=True, error_model="numpy", _nrt=False)  # Python can still call it on tensors


@intrinsic
def _fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding, also on a processor that has no such instruction."""
    return a(a, b, c), lambda context, builder, signature, arguments: builder.fma(*arguments)


@_inlined
def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum and its exact error, after Knuth."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@_inlined
def _halves(a: Any) -> tuple[Any, Any]:
    """Two numbers of 26 bits that add up to `a`, after Veltkamp. Their products are exact without an `_fma`."""
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


@_inlined
def _times(a: float, a_rest: float, b: float, b_rest: float) -> tuple[float, float]:
    product = a * b
    return _two_sum(product, _fma(a, b, -product) + (a * b_rest + a_rest * b))


@_inlined
def _power_of_two(exponent: float) -> float:
    """Or 0, if the exponent is NaN or so low that the value is dropped."""
    return np.int64((int(exponent) + 1023) << 52).view(np.float64) if exponent > -_DROPPED else 0.0


@_inlined
def _normalised(high: float, low: float, exponent: float) -> tuple[float, float, float]:
    shift = 600 if high < 1 else -600  # which takes a subnormal number, and the very largest, into the middle range
    lift = 2.0**600 if high < 1 else 2.0**-600
    power = (np.float64(high * lift).view(np.int64) >> 52) - 1023
    unit = np.int64((1023 - power) << 52).view(np.float64)
    return high * lift * unit, low * lift * unit, exponent + np.int32(power - shift) if high != 0 else -math.inf


@_inlined
def _add(totals: np.ndarray, at: Any, high: float, low: float) -> None:
    totals[0, at], error = _two_sum(totals[0, at], high)
    totals[1, at] += error + low


@_inlined
def _add_multiple(highs: np.ndarray, lows: np.ndarray, factor: float, rest: float, numbers: np.ndarray) -> None:
    for n in range(len(numbers)):
        product = factor * numbers[n]
        highs[n], error = _two_sum(highs[n], product)
        lows[n] += error + _fma(rest, numbers[n], _fma(factor, numbers[n], -product))


@_inlined
def _multiply(values: np.ndarray, children: np.ndarray, picks: np.ndarray, skip: int, products: np.ndarray) -> float:
    """One region's products for one input, and their largest exponent.

    The rows of `products` get each one as a value, and then as a pair in units of that exponent.
    """
    largest = -math.inf
    for partition in range(len(children)):
        for pick in range(len(picks)):
            high, low, exponent = 1.0, 0.0, 0.0
            for place in range(children.shape[1]):
                if children[partition, place] >= 0:
                    at = np.uintp(children[partition, place] + skip + picks[pick, place])
                    high, low = _times(high, low, values[0, at], values[1, at])
                    carry = np.float64(high >= 2)
                    high, low = high * (1 - carry / 2), low * (1 - carry / 2)
                    exponent += values[2, at] + carry
            at = np.uintp(partition * len(picks) + pick)
            products[0, at], products[1, at], products[2, at] = high, low, exponent
            largest = max(largest, exponent)
    for n in range(products.shape[1]):
        unit = _power_of_two(products[2, n] - largest)
        products[3, n], products[4, n] = products[0, n] * unit, products[1, n] * unit
    return largest


@entry_point
def forward(
    values: np.ndarray,
    own: np.ndarray,
    children: np.ndarray,
    picks: np.ndarray,
    weights: np.ndarray,
    floors: np.ndarray,
    products: np.ndarray,
    sums: np.ndarray,
    doubtful: np.ndarray,
) -> None:
    """Compute some regions of a layer, and mark the inputs that are `doubtful`.

    `values` [3 or more, all values] holds each region as [inputs, components], from its place in `own` on. `children`
    [regions, partitions, arity] has such places too, and `picks` [products, arity] each factor's component. `weights`
    are [regions, products, outputs]. A sum is sure from its region's exponent in `floors` up. The rest is scratch.
    """
    width = picks[-1, 0] + 1
    for region in range(len(own)):
        for row in range(len(doubtful)):
            largest = _multiply(values, children[region], picks, row * width, products)
            for output in range(sums.shape[1]):
                sums[0, output] = sums[1, output] = 0
            for n in range(products.shape[1]):
                _add_multiple(sums[0], sums[1], products[3, n], products[4, n], weights[region, n])
            for output in range(sums.shape[1]):
                total, rest = _two_sum(sums[0, output], sums[1, output])
                high, low, exponent = _normalised(total, rest, 0.0)
                if not (exponent >= floors[region] and total < math.inf):
                    for n in range(products.shape[1]):
                        if weights[region, n, output] > 0 and products[0, n] > 0:
                            doubtful[row] = True
                at = np.uintp(own[region] + row * sums.shape[1] + output)
                values[0, at], values[1, at], values[2, at] = high, low, exponent + largest


@entry_point
def backward(
    values: np.ndarray,
    own: np.ndarray,
    children: np.ndarray,
    picks: np.ndarray,
    weights: np.ndarray,
    floors: np.ndarray,
    products: np.ndarray,
    flows: np.ndarray,
    counts: np.ndarray,
    rows: int,
) -> None:
    """Share each output's flow among its edges, in proportion to weight * product, and hand it on to the children.

    `flows` [2, all values] and `counts` [regions, 2, outputs, products] are pairs. The counts may have no outputs, and
    are then skipped. `weights` are [regions, outputs, products]. The values may come from any reference.
    """
    width, outputs = picks[-1, 0] + 1, weights.shape[1]
    slopes, terms, singly = products[5:7], products[7], products[8]
    for region in range(len(own)):
        for row in range(rows):
            largest = _multiply(values, children[region], picks, row * width, products)
            for n in range(len(terms)):
                slopes[0, n] = slopes[1, n] = singly[n] = 0
            for output in range(outputs):
                at = np.uintp(own[region] + row * outputs + output)
                if flows[0, at] == 0:
                    continue
                value = values[0, at]
                ratio = flows[0, at] / value
                rest = (_fma(-ratio, value, flows[0, at]) + flows[1, at] - ratio * values[1, at]) / value
                gap, edges = values[2, at] - largest, weights[region, output]
                if floors[region] <= gap < SURE:
                    ratio, rest = ratio * _power_of_two(-gap), rest * _power_of_two(-gap)
                    _add_multiple(slopes[0], slopes[1], ratio, rest, edges)
                    for n in range(len(terms)):
                        terms[n] = edges[n] * products[3, n]
                else:  # the products that matter here may have been dropped, so each edge takes its own exponent
                    for n in range(len(terms)):
                        weight, _, exponent = _normalised(edges[n], 0.0, products[2, n] - values[2, at])
                        terms[n] = weight * products[0, n] * _power_of_two(min(exponent, 2.0))
                        singly[n] += (ratio + rest) * terms[n]
                if counts.shape[2]:
                    _add_multiple(counts[region, 0, output], counts[region, 1, output], ratio, rest, terms)
            for partition in range(children.shape[1]):
                for pick in range(len(picks)):
                    n = partition * len(picks) + pick
                    high, low = _times(slopes[0, n], slopes[1, n], products[3, n], products[4, n])
                    for place in range(children.shape[2]):
                        if children[region, partition, place] >= 0:
                            at = np.uintp(children[region, partition, place] + row * width + picks[pick, place])
                            _add(flows, at, high + singly[n], low)


@entry_point
def look_up(probabilities: np.ndarray, x: np.ndarray, values: np.ndarray, first: int) -> None:
    """A categorical leaf's values, from its `probabilities` [components, categories]."""
    for component in range(len(probabilities)):
        for row in range(len(x)):
            p = 1.0 if math.isnan(x[row]) else probabilities[component, int(x[row])]
            at = np.uintp(first + row * len(probabilities) + component)
            values[0, at], values[1, at], values[2, at] = _normalised(p, 0.0, 0.0)


@entry_point
def count(highs: np.ndarray, lows: np.ndarray, x: np.ndarray, flows: np.ndarray, first: int) -> None:
    """Add a categorical leaf's flows to its counts [categories, components]."""
    for row in range(len(x)):
        if not math.isnan(x[row]):
            category = int(x[row])
            for component in range(highs.shape[1]):
                at = np.uintp(first + row * highs.shape[1] + component)
                highs[category, component], error = _two_sum(highs[category, component], flows[0, at])
                lows[category, component] += error + flows[1, at]


@_inlined
def _log(high: Any, low: Any, power: Any, exponent: Any, log_scale: Any, near: Any, log_near: Any) -> tuple[Any, Any]:
    """log(high + low) + (power + exponent) log 2 + log_scale, of numbers or of tensors. `near` is in the table.

    With (high + low) / near = (1 + z)(1 + tiny), z has 25 bits and is at most 2**-11, so its square is exact. The rest
    of the series is below 2**-34, and its roundings and its first missing term stay below `LOG_ERROR`.
    """
    z = ((high - near) / near + 1.5 * 2.0**16) - 1.5 * 2.0**16
    tiny = (((high - near) - z * near) + low) / (near * (1 + z))
    tail = z * z * z * (1 / 3 - z * (1 / 4 - z * (1 / 5 - z * (1 / 6 - z * (1 / 7))))) + tiny * (1 - tiny / 2)
    mantissa, first = _two_sum(log_near[0] + z, z * z * -0.5)
    exponent, over = _two_sum(power, exponent)
    twos, (a, a_rest), (b, b_rest) = exponent * _LOG_2, _halves(exponent), _halves(_LOG_2)
    twos_rest = ((a * b - twos) + a * b_rest + a_rest * b) + a_rest * b_rest + exponent * _LOG_2_REST + over * _LOG_2
    total, second = _two_sum(twos, mantissa)
    total, third = _two_sum(total, log_scale)
    return _two_sum(total, tail + (log_near[1] + first + twos_rest + second + third))


@entry_point
def logs(values: np.ndarray, results: np.ndarray, first: int, end: int) -> None:
    """`_log` of some `values` [4, all values], whose first halves may be any numbers. Log 0 is (-inf, 0)."""
    for start in range(first, end, _STEPS):  # the table is read apart, so that the long loop is vectorised
        some = slice(start, min(start + _STEPS, end))
        given, rests, exponents, scales = values[0][some], values[1][some], values[2][some], values[3][some]
        highs, lows = results[0][some], results[1][some]
        for n in range(len(given)):
            rounded: Any = np.float64(_normalised(given[n], 0.0, 0.0)[0] + 2.0**52 / _STEPS)
            # Its last bits count the table's steps.
            step = np.uintp(min((rounded.view(np.int64) - _STEPS) & (2 * _STEPS - 1), _STEPS))
            highs[n], lows[n] = _LOGS[0, step], _LOGS[1, step]
        for n in range(len(given)):
            high, low, power = _normalised(given[n], rests[n], 0.0)
            near = (high + 2.0**52 / _STEPS) - 2.0**52 / _STEPS
            high, low = _log(high, low, power, exponents[n], scales[n], near, (highs[n], lows[n]))
            usual = (given[n] > 0) & (given[n] < math.inf) & (abs(high) < math.inf)
            sign = -math.inf if given[n] == 0 else math.nan if given[n] < 0 else given[n]  # calling log would be slow
            highs[n], lows[n] = (high, low) if usual else (sign + exponents[n] + scales[n], 0.0)


def log_pair(mantissa: Tensor, exponent: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    """log(mantissa * 2**exponent * exp(log_scale)) as a pair. It takes `logs` on the CPU, and torch elsewhere."""
    if mantissa.device.type == "cpu":
        values, results = np.zeros((4, mantissa.numel())), np.empty((2, mantissa.numel()))
        rows = torch.from_numpy(values).view(4, *mantissa.shape)
        rows[0], rows[2], rows[3] = mantissa, exponent, log_scale
        logs(values, results, 0, mantissa.numel())
        return torch.from_numpy(results[0]).view_as(mantissa), torch.from_numpy(results[1]).view_as(mantissa)
    return plain_log_pair(mantissa.double(), exponent.double(), log_scale.double())


def plain_log_pair(mantissa: Tensor, exponent: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    rough = mantissa.log() + exponent * _LOG_2 + log_scale
    regular = rough.isfinite()
    fraction, power = torch.frexp(mantissa.where(regular, 1))
    step = ((2 * fraction - 1) * _STEPS).round()
    log_near = torch.from_numpy(_LOGS).to(mantissa.device)[:, step.long()]
    high, low = _log(2 * fraction, 0.0, power.double() - 1, exponent, log_scale, 1 + step / _STEPS, log_near)
    return high.where(regular, rough), low.where(regular, 0)
