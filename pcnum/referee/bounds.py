"""A priori error bounds, as one more arithmetic on the walk. docs/bounds.md derives every line.

A bound follows its scheme's steps with intervals. It sees the weights and the true sizes of the values, and never a
value that the scheme computed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcnum.arithmetic.emulated import check_precision
from pcnum.arithmetic.emulation import carrier
from pcnum.arithmetic.extended import ExtendedRange, least_sure_sum
from pcnum.arithmetic.formats import Float
from pcnum.arithmetic.precision import Dtype, Limits, Precision, as_format, limits_of
from pcnum.arithmetic.queries import POWER_OF_TWO, log_likelihood
from pcnum.arithmetic.schemes import EdgeLogSumExp, Linear, LogSumExp, NoFlo, PowerOfTwo, Scheme, check_scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.leaves.base import U64
from pcnum.referee.intervals import Interval

FUNCTION = 4  # exp and log are within two units in the last place, which is four roundings
_NEVER = -1e100  # a logarithm below that of any value


def _gamma(roundings: int, u: float) -> float:
    """The relative error of so many roundings in a row."""
    return roundings * u / (1 - roundings * u) if roundings * u < 1 else math.inf


def _log_heaviness(weights: Tensor) -> Tensor:
    """[regions, 1, outputs]: the logarithm of each row's sum, where that is above 1, and else 0."""
    return weights.sum(-1).log().relu()[:, None]


@dataclass(frozen=True)
class Bound(Scheme):
    """The bound for `scheme` in a format with these `limits`. Walk it in float64; `read` gives the bound in nats."""

    scheme: Scheme
    limits: Limits
    density_error: tuple[float, float] = (0, 0)  # of a computed leaf's float64 logarithm: relative, and absolute
    underflow: bool = True  # False bounds rounding alone, as if the exponent had no lower limit
    upward: bool = False  # True bounds only how far the result can be above the truth
    hopeless: bool = False  # True if the format lacks a sign or a size that the scheme needs for any input

    def eta(self, limits: Limits) -> float:
        """log η, the absolute error of one rounding below the normal range."""
        return limits.log_underflow_error if self.underflow else _NEVER

    @property
    def u(self) -> float:
        return self.limits.unit_roundoff

    def stored(self, value: Interval) -> Interval:
        """Rounded to the dtype, with a rounding to spare."""
        return value.relative(2 * self.u).absolute(self.eta(self.limits), 0)

    def density(self, log_density: Tensor) -> Interval:
        relative, absolute = self.density_error
        return Interval.at(log_density).logarithmic(relative).widened(absolute, absolute)

    def accumulation(self, terms: int) -> float:
        return _gamma(terms, self.limits.accumulator.unit_roundoff)

    def underflows(self, terms: int, roundings: Tensor | int) -> Tensor:
        """log of the absolute error of a dot product of numbers up to 1, whose inputs met so many `roundings`."""
        device = roundings.device if isinstance(roundings, Tensor) else "cpu"
        count = torch.as_tensor(2 * (roundings + terms + 1), dtype=torch.float64, device=device)
        in_sum = torch.full_like(count, math.log(6 * terms) + self.eta(self.limits.accumulator))
        return (count.log() + self.eta(self.limits)).logaddexp(in_sum)

    def unless_too_heavy(self, sums: Interval, weights: Tensor) -> Interval:
        """A sum of mantissas below 2 can overflow if its weights are not normalised, or its format is small.

        So can the high part of a compensated one.
        """
        margin = 2**30 if self.compensates else 2
        return self.unless_above(sums, margin * (weights.sum(-1)[:, None] * (1 + 2 * self.u)), weights.shape[-1])

    def unless_above(self, sums: Interval, size: Tensor | float, terms: int) -> Interval:
        """The sums, unless a total of this size can overflow once it is rounded."""
        lost = 4 * terms * math.exp(max(map(self.eta, (self.limits, self.limits.accumulator))))
        total = (size + lost) * (1 + self.accumulation(terms + 1)) * (1 + self.u)
        largest = min(self.limits.largest, self.limits.accumulator.largest)
        return sums.overflowing(torch.as_tensor(total > largest, device=sums.true.device))

    @property
    def compensates(self) -> bool:
        return getattr(self.scheme, "compensated", False) and not self.limits.sums

    def read(self, value: Interval) -> Tensor:
        bound = (value.up if self.upward else torch.maximum(value.up, value.down)) + value.drift
        if not isinstance(self.scheme, LogSumExp | EdgeLogSumExp):  # reading takes a logarithm in float64
            bound = bound + 8 * U64 * (value.true.abs() + value.top.abs() + bound + 1)
        bound = bound.nan_to_num(math.inf, math.inf).masked_fill(value.true.isnan(), math.inf)
        return torch.full_like(bound, math.inf) if self.hopeless else bound.masked_fill(value.true == -math.inf, 0)


class _LogDomain(Bound):
    def rounded(self, value: Interval, roundings: int = 1, origin: Tensor | float = 0) -> Interval:
        """A stored logarithm, which may itself be subnormal, or overflow."""
        floor = roundings * math.exp(self.eta(self.limits))
        value = value.logarithmic(roundings * self.u, origin).widened(floor, floor)
        limit = self.limits.largest / 2
        return value.widened(0, torch.where(value.true - value.down < -limit, math.inf, 0)).overflowing(
            value.true > limit
        )

    def product(self, children: Sequence[Interval]) -> Interval:
        return reduce(lambda a, b: self.rounded(a.times(b)), children)

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> Interval:
        return self.rounded(self.density(log_density))

    def concatenate(self, partitions: Sequence[Interval]) -> Interval:
        return Interval.joined(partitions)


class _LogSumExp(_LogDomain):
    def leaf(self, stored: Tensor) -> Interval:
        return self.rounded(self.stored(Interval.at(stored.log())), FUNCTION)

    def weighted_sum(self, weights: Tensor, value: Interval) -> Interval:
        terms, shift = weights.shape[-1], value.top
        sums = value.logarithmic(self.u, shift).relative(FUNCTION * self.u).mixed(weights)
        sums = sums.relative(self.accumulation(terms)).relative(_gamma(3, self.u))
        lost = self.underflows(terms, FUNCTION) + _log_heaviness(weights)
        sums = sums.absolute(lost + shift, lost - weights.amin(-1).log()[:, None])  # one input is exactly 1
        return self.unless_too_heavy(self.rounded(self.rounded(sums, FUNCTION, shift)), weights)


class _EdgeLogSumExp(_LogDomain):
    def leaf(self, stored: Tensor) -> Interval:
        return self.rounded(Interval.at(stored.log()).logarithmic(FUNCTION * U64))

    def weighted_sum(self, weights: Tensor, value: Interval) -> Interval:
        terms, edge = weights.shape[-1], _gamma(3, self.u) + FUNCTION * U64
        positive = 2 * value.top.relu() + 4 * _log_heaviness(weights)
        rest = edge * (math.log(terms) + positive) + FUNCTION * self.u * math.log(terms)
        sums = value.mixed(weights).logarithmic(edge).widened(rest, rest)
        sums = sums.relative(self.accumulation(terms)).relative(_gamma(FUNCTION + 2, self.u))
        sums = sums.relative(
            2 * FUNCTION * terms * math.exp(max(map(self.eta, (self.limits, self.limits.accumulator))))
        )
        return self.unless_above(self.rounded(sums), terms, terms)


class _Product(NamedTuple):
    """An `Interval`, the range of the logarithm of its scale, and its number of factors."""

    true: Tensor
    up: Tensor
    down: Tensor
    drift: Tensor
    least_scale: Tensor
    most_scale: Tensor
    factors: Tensor


class _Linear(Bound):
    def scale(self, value: Interval) -> tuple[Tensor, Tensor]:
        """The range of a logarithm that is at least the scale's and at least every value's."""
        return torch.zeros_like(value.drift), value.top.relu()

    def rescaled(self, value: Interval, least: Tensor | float, most: Tensor | float) -> Interval:
        """A density can overflow."""
        ceiling = math.log(min(self.limits.largest, self.limits.accumulator.largest))
        return value.overflowing((value.top > ceiling) | (most > ceiling))

    def added_scales(self, value: Interval, least: Tensor, most: Tensor) -> Interval:
        return value

    def dot(self, weights: Tensor, value: Interval) -> Interval:
        return value.mixed(weights).relative(self.accumulation(weights.shape[-1]))

    def leaf(self, stored: Tensor) -> Interval:
        return self.rescaled(self.stored(Interval.at(stored.log())), 0, 0)

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> Interval:
        return self.rescaled(self.stored(self.exponential(log_density)), 0, 0)

    def exponential(self, log_density: Tensor) -> Interval:
        return self.density(log_density).relative(FUNCTION * U64)

    def aligned(self, value: Interval, least: Tensor, common: Tensor) -> Interval:
        """A partition's values, once its scale, of at least `least`, gives way to one of at most `common`."""
        return value

    def concatenate(self, partitions: Sequence[_Product]) -> _Product:
        least = reduce(torch.fmax, (part.least_scale - part.drift for part in partitions))
        most = reduce(torch.fmax, (part.most_scale + part.drift for part in partitions))
        values = [self.aligned(Interval(*part[:4]), part.least_scale - part.drift, most) for part in partitions]
        return _Product(*Interval.joined(values), least, most, partitions[0].factors + FUNCTION)

    def product(self, children: Sequence[Interval]) -> _Product:
        value, (least, most) = children[0], self.scale(children[0])
        for child in children[1:]:
            least, most = map(torch.add, (least, most), self.scale(child))
            value = self.added_scales(value.times(child).relative(self.u), least, most)
        return _Product(*value, least, most, torch.full_like(most, len(children)))

    def weighted_sum(self, weights: Tensor, value: _Product) -> Interval:
        sums = self.dot(weights, Interval(*value[:4])).relative(_gamma(3, self.u))
        lost = self.underflows(weights.shape[-1], 2 * value.factors) + _log_heaviness(weights)
        sums = self.rescaled(sums.absolute(lost + value.most_scale), value.least_scale, value.most_scale)
        return self.unless_too_heavy(sums, weights)


class _Scaled(_Linear):
    def scale(self, value: Interval) -> tuple[Tensor, Tensor]:
        return value.bottom, value.top

    def rescaled(self, value: Interval, least: Tensor | float, most: Tensor | float) -> Interval:
        return value.absolute(self.eta(self.limits) + value.top, 0)

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> Interval:
        value = self.exponential(log_density).logarithmic(4 * U64)
        of_scale = 4 * U64 * value.top.abs()  # the error of taking it out
        value = value.widened(of_scale, of_scale).relative(2 * self.u)
        value = self.added_scales(value, value.bottom, value.top)
        return value.absolute(self.eta(self.limits) + math.log(2) + value.top)


class _NoFlo(_Scaled):
    def aligned(self, value: Interval, least: Tensor, common: Tensor) -> Interval:
        farthest = torch.full_like(least, -2 * self.eta(self.limits))  # past it, the factor underflows
        error = self.u * torch.fmin(common - least, farthest)
        return value.widened(error, error).relative(_gamma(FUNCTION + 1, self.u))

    def added_scales(self, value: Interval, least: Tensor, most: Tensor) -> Interval:
        size = torch.maximum(least.abs(), most.abs()) + value.drift
        drift = value.drift + self.u * size + math.exp(self.eta(self.limits))
        return value._replace(drift=drift.masked_fill(~(size < self.limits.largest / 2), math.inf))

    def rescaled(self, value: Interval, least: Tensor | float, most: Tensor | float) -> Interval:
        log_largest = torch.maximum((value.top - least).abs(), (value.bottom - most).abs())
        value = value._replace(drift=value.drift + FUNCTION * self.u * log_largest)
        return super().rescaled(self.added_scales(value, value.bottom, value.top).relative(self.u), least, most)


class _PowerOfTwo(_Scaled):
    def dot(self, weights: Tensor, value: Interval) -> Interval:
        if not self.compensates:
            return super().dot(weights, value)
        if _log_heaviness(weights).max() > 1e-9:  # the high parts' product is then rounded too
            return value.mixed(weights).relative(self.accumulation(weights.shape[-1] + 2))
        bits, error = round(-math.log2(2 * self.u)), math.log(self.accumulation(2 * weights.shape[-1]))
        total = (value.true + value.up).logsumexp(-1, keepdim=True)
        rest = torch.logaddexp(value.top - bits // 2 * math.log(2), total - (bits - bits // 2) * math.log(2))
        return value.mixed(weights).absolute(error + rest, error)


class _ExtendedRange(Bound):
    """Only rounding: what underflows inside a sum is a small share of it, or the sum is computed again."""

    def exponents(self, value: Interval) -> Interval:
        """Past 2**53, float64 rounds an exponent too."""
        error = torch.where(value.true.abs() > 2**50, 4 * U64 * value.true.abs(), 0)
        return value.widened(error, error)

    def leaf(self, stored: Tensor) -> Interval:
        return Interval.at(stored.log()).relative(2 * self.u)

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> Interval:
        return self.density(log_density).logarithmic(4 * U64).relative((FUNCTION + 1) * U64).relative(2 * self.u)

    def product(self, children: Sequence[Interval]) -> Interval:
        return reduce(lambda a, b: self.exponents(a.times(b).relative(self.u)), children)

    def concatenate(self, partitions: Sequence[Interval]) -> Interval:
        return Interval.joined(partitions)

    def weighted_sum(self, weights: Tensor, value: Interval) -> Interval:
        terms = weights.shape[-1]
        lost = 4 * float(self.underflows(terms, terms).exp()) / least_sure_sum(self.limits)
        sums = value.mixed(weights).relative(self.accumulation(terms)).relative(_gamma(4, self.u))
        return self.unless_above(self.exponents(sums.relative(lost)), 4 * terms, terms)


_BOUNDS: dict[type[Scheme], Any] = {
    Linear: _Linear,
    LogSumExp: _LogSumExp,
    EdgeLogSumExp: _EdgeLogSumExp,
    NoFlo: _NoFlo,
    PowerOfTwo: _PowerOfTwo,
    ExtendedRange: _ExtendedRange,
}


def bound_for(
    scheme: Scheme, dtype: Dtype, circuit: Circuit, *, underflow: bool = True, upward: bool = False
) -> Bound | None:
    """None for a user's scheme or a subclass, whose steps are not known, and for formats that are not floats."""
    formats = dtype.formats(accumulators=True) if isinstance(dtype, Precision) else []
    if type(scheme) not in _BOUNDS or not all(type(format) is Float for format in formats):
        return None
    leaves, limits = circuit.leaves, limits_of(dtype)
    error = (0, 0) if leaves.tabulated else leaves.accuracy(leaves.weights(), carrier(dtype))
    needs_sign = isinstance(scheme, LogSumExp | EdgeLogSumExp | NoFlo)
    needed = (
        4 - 8 * limits.unit_roundoff if isinstance(scheme, PowerOfTwo | ExtendedRange) else 1
    )  # two mantissas' product
    hopeless = limits.largest < needed or limits.smallest_normal > 0.5
    hopeless |= any(format.fraction < 2 or (needs_sign and not format.signed) for format in formats)
    return _BOUNDS[type(scheme)](scheme, limits, error, underflow, upward, hopeless)


def error_bound(
    circuit: Circuit,
    x: Any,
    scheme: Scheme = POWER_OF_TWO,
    *,
    dtype: Any = torch.float32,
    observed: Any = None,
    device: str | torch.device | None = None,
) -> Tensor:
    """The most nats by which `log_likelihood` can miss the truth in a scheme, on either path. It needs no reference.

    Args:
        circuit: The circuit.
        x: Its inputs, as `log_likelihood` takes them.
        scheme: One of pcnum's own schemes. A subclass has no bound.
        dtype: The format that the scheme computes in: torch's, a `Float`, or a `Precision` of those.
        observed: A mask; False marginalises a variable.
        device: Where to compute the bound.

    Returns:
        A float64 tensor shaped like the log-likelihoods. It is inf where underflow to 0 cannot be ruled out.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> (pcnum.error_bound(circuit, [[0], [1]], pcnum.NoFlo()) < 1e-5).tolist()
        [True, False]
    """
    evidence = Evidence(circuit, x, observed)
    dtype = as_format(dtype)
    check_precision(dtype, circuit, check_scheme(scheme))
    bound = bound_for(scheme, dtype, circuit)
    if bound is None and type(scheme) in _BOUNDS:
        raise ValueError(f"bounds are derived for floating-point formats, not for {dtype}; `probe` measures its error")
    if bound is None:
        raise ValueError(f"bounds are derived for pcnum's own schemes themselves, not for {scheme.name}")
    with torch.no_grad():
        return log_likelihood(circuit, evidence.x, bound, torch.float64, evidence.observed, device=device)
