"""A priori error bounds, as one more arithmetic on the walk.

A bound follows its scheme's steps with intervals. It sees the weights and the true sizes of the values, and never a
value that the scheme computed. If two values are each within 1%, their exact product is within about 2%, any weighted
sum of them is still within 1%, and rounding adds one more u. `Interval` keeps these books in logarithms. Its rules are
monotone, so it is enough to follow an interval's ends.

Below, y is a true logarithm, u the unit roundoff, η the error of a rounding below the normal range, C the number of a
sum's inputs, and γ(n) = nu / (1 - nu) the error of n roundings. The assumptions are these:

1. Each of + - × ÷ has a relative error of at most u, or an absolute one of at most η. That is half the smallest
   subnormal number, and in bfloat16, which hardware may flush, the smallest normal one. An emulated float's u is
   doubled unless it rounds to nearest.
2. exp and log are within two units in the last place. The CPU kernels' own are within one.
3. A dot product adds in any order, fused or not, in the format's accumulator, with γ(C) ≤ 1/4. TF32 is off.
4. `Linear` does not overflow on probabilities, which would take eleven nats of upward error even in float16. Where a
   density or a weight could overflow, the bound is infinite.
5. The bound is itself computed in float64, without directed rounding. Each region is charged a spare u, which covers
   that and the kernels' own float64 softmax.

With R regions, L layers and no underflow, the root's bound is about 2uL |log p| + R γ(C) for `LogSumExp` and `NoFlo`:
one layer's logarithms add up to about log p, and each is rounded in two additions. For `ExtendedRange` and an
uncompensated `PowerOfTwo` it is about R (γ(C) + 4u), whatever log p is.

For every input at once, a scheme's `worst` charges the same steps at the `Extremes` of each region. The errors of a
product's children add up, and a sum takes the worst of its inputs', since any of them may be all that it holds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pcnum.arithmetic.emulation import carrier, check_precision
from pcnum.arithmetic.extended import ExtendedRange, least_sure_sum
from pcnum.arithmetic.formats import Float
from pcnum.arithmetic.precision import Dtype, Limits, Precision, as_format, limits_of
from pcnum.arithmetic.queries import POWER_OF_TWO, log_likelihood
from pcnum.arithmetic.schemes import EdgeLogSumExp, Linear, LogSumExp, NoFlo, PowerOfTwo, Scheme, check_scheme
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.leaves.base import U64
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.referee.ranges import Extremes, extremes_of

_TRUSTED_SUM = 1e-150  # below it, terms that underflow in float64 could be a share of the sum
FUNCTION = 4  # exp and log are within two units in the last place, which is four roundings
_NEVER = -1e100  # a logarithm below that of any value
_SPARE = 1.001  # on each u of the bound for every input, for its own float64 and the kernels' softmax


class Interval(NamedTuple):
    """The computed logarithm lies in [true - down - drift, true + up + drift]. `down` is inf if it may be lost.

    All are float64 [regions, batch, components], except that `drift`, the error of a scale that a region's components
    share, has one component. Where the truth is 0, so is the computed value, and `up` and `down` mean nothing.
    """

    true: Tensor
    up: Tensor
    down: Tensor
    drift: Tensor

    @classmethod
    def at(cls, true: Tensor) -> Self:
        return cls(true, torch.zeros_like(true), torch.zeros_like(true), torch.zeros_like(true[..., :1]))

    @classmethod
    def joined(cls, partitions: Sequence[Self]) -> Self:
        """Side by side. Their drifts differ, so each becomes an error of its own components."""
        values = [part.widened(part.drift, part.drift)[:3] for part in partitions]
        true, up, down = (torch.cat(side, 2) for side in zip(*values, strict=True))
        return cls(true, up, down, torch.zeros_like(partitions[0].drift))

    @property
    def top(self) -> Tensor:
        """The most that a region's largest logarithm can be, drift aside."""
        return (self.true + self.up).amax(-1, keepdim=True)

    @property
    def bottom(self) -> Tensor:
        """The least that it can be."""
        return (self.true - self.down).amax(-1, keepdim=True)

    def widened(self, up: Tensor | float, down: Tensor | float) -> Self:
        zero = self.true == -math.inf
        up, down = ((old + new).nan_to_num_(math.inf, math.inf) for old, new in ((self.up, up), (self.down, down)))
        return self._replace(up=up.masked_fill_(zero, 0), down=down.masked_fill_(zero, 0))

    def overflowing(self, where: Tensor) -> Self:
        """Where a value may become +inf, nothing is known of any value above it: even times 0, that gives NaN."""
        return self._replace(true=self.true.masked_fill(where, math.nan))

    def times(self, other: Self) -> Self:
        """The exact product."""
        return self._replace(true=self.true + other.true, drift=self.drift + other.drift).widened(other.up, other.down)

    def relative(self, error: float) -> Self:
        """The probability is multiplied by a factor within `error` of 1."""
        return self.widened(math.log1p(error), -math.log1p(-error) if error < 1 else math.inf)

    def absolute(self, log_error: Tensor | float, log_share: Tensor | float = math.inf) -> Self:
        """The probability moves by at most exp(log_error), and by at most exp(log_share) times itself."""
        against_truth = log_error - self.true
        most = torch.as_tensor(log_share, dtype=torch.float64, device=self.true.device)
        gain, loss = (torch.fmin(against_truth + side, most) for side in (-self.up, self.down))
        return self.widened(gain.logaddexp(torch.zeros_like(gain)), -torch.log1p(-loss.exp()))

    def logarithmic(self, error: float, origin: Tensor | float = 0) -> Self:
        """The logarithm moves by at most `error` times its distance from `origin`."""
        distance = self.true - origin
        return self.widened(error * (distance + self.up).abs(), error * (distance - self.down).abs())

    def mixed(self, weights: Tensor) -> Self:
        """The exact weighted sum. With true shares s, up = log Σ s exp(up) and down = -log Σ s exp(-down).

        Weights are not negative, so a sum never amplifies an error, and a lost input costs only its share.
        """
        if weights.shape[-1] == 1:  # as in most nodes of a sparse circuit
            return self.at(self.true + weights.mT.log())._replace(drift=self.drift).widened(self.up, self.down)
        largest = self.true.amax(-1, keepdim=True).nan_to_num(neginf=0)
        log_p = self.true - largest
        sums = log_p.exp() @ weights.mT
        true, doubtful = sums.log() + largest, sums < _TRUSTED_SUM * weights.sum(-1).clamp_min(1)[:, None]
        regions = doubtful.flatten(1).any(1).nonzero()[:, 0]
        for some in regions.split(block_rows(weights[0].numel() * sums.shape[1], sums.device, MEDIUM)):
            true[some] = EdgeLogSumExp().weighted_sum(weights[some].log(), self.true[some])

        def mean(terms: Tensor) -> Tensor:
            return (terms @ weights.mT / sums).masked_fill_(doubtful, math.nan)

        # As differences from 1, since an error of 1e-16 would vanish in exp(up).
        gained = mean((log_p + self.up).exp() * -torch.expm1(-self.up))
        lost, kept = mean(log_p.exp() * -torch.expm1(-self.down)), mean((log_p - self.down).exp())
        up = torch.fmin(gained.log1p(), self.up.amax(-1, keepdim=True))
        down = torch.fmin(-torch.where(lost < 0.5, torch.log1p(-lost), kept.log()), self.down.amax(-1, keepdim=True))
        return self.at(true)._replace(drift=self.drift).widened(up, down)


def _gamma(roundings: int, u: float) -> float:
    """The relative error of so many roundings in a row."""
    return roundings * u / (1 - roundings * u) if roundings * u < 1 else math.inf


def _log_heaviness(weights: Tensor) -> Tensor:
    """[regions, 1, outputs]: the logarithm of each row's sum, where that is above 1, and else 0.

    If a row of weights sums to S > 1, the underflows of its inputs count S times.
    """
    return weights.sum(-1).log().relu()[:, None]


@dataclass(frozen=True)
class Bound(Scheme):
    """The bound for `scheme` in a format with these `limits`. Walk it in float64; `read` gives the bound in nats."""

    scheme: Scheme
    limits: Limits
    density_error: tuple[float, float] = (0, 0)  # of a computed leaf's float64 logarithm: relative, and absolute
    underflow: bool = True  # False bounds rounding alone, as if the exponent had no lower limit
    upward: bool = False  # True bounds only how far the result can be above the truth
    unbounded: bool = False  # True if the format lacks a sign or a size that the scheme needs for any input
    formats: frozenset[Float] = frozenset()  # the emulated ones

    def eta(self, limits: Limits) -> float:
        """log η, the absolute error of one rounding below the normal range."""
        return limits.log_underflow_error if self.underflow else _NEVER

    @property
    def largest_eta(self) -> float:
        """η itself, of the format or of its accumulator."""
        return math.exp(max(self.eta(self.limits), self.eta(self.limits.accumulator)))

    @property
    def u(self) -> float:
        return self.limits.unit_roundoff

    def stored(self, value: Interval) -> Interval:
        """Rounded to the dtype, with a rounding to spare."""
        return value.relative(2 * self.u).absolute(self.eta(self.limits), 0)

    def density(self, log_density: Tensor) -> Interval:
        """Each kind of leaf derives these two terms in its `accuracy`."""
        relative, absolute = self.density_error
        return Interval.at(log_density).logarithmic(relative).widened(absolute, absolute)

    def accumulation(self, terms: int) -> float:
        return _gamma(terms, self.limits.accumulator.unit_roundoff)

    def underflows(self, terms: int, roundings: Tensor | int) -> Tensor:
        """log of the absolute error of a dot product of numbers up to 1, whose inputs met so many `roundings`.

        Each rounded input enters with weights that sum to 1, and each rounded weight multiplies a number up to 1. So
        the inputs, the C weights and the result lose at most 2 (roundings + C + 1) η, and the accumulator 6C of its η.
        """
        device = roundings.device if isinstance(roundings, Tensor) else "cpu"
        count = torch.as_tensor(2 * (roundings + terms + 1), dtype=torch.float64, device=device)
        in_sum = torch.full_like(count, math.log(6 * terms) + self.eta(self.limits.accumulator))
        return (count.log() + self.eta(self.limits)).logaddexp(in_sum)

    def unless_too_heavy(self, sums: Interval, heaviness: Tensor, terms: int) -> Interval:
        """A sum of mantissas below 2 can overflow if its weights are not normalised, or its format is small.

        So can the high part of a compensated one. Through the scale, that spoils the whole region.
        """
        margin = 2**30 if self.compensates else 2
        return self.unless_above(sums, margin * heaviness.amax(-1, keepdim=True).exp() * (1 + 2 * self.u), terms)

    def unless_above(self, sums: Interval, size: Tensor | float, terms: int) -> Interval:
        """The sums, unless a total of this size can overflow once it is rounded."""
        lost = 4 * terms * self.largest_eta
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
        return torch.full_like(bound, math.inf) if self.unbounded else bound.masked_fill(value.true == -math.inf, 0)

    def everywhere(self, circuit: Circuit, extremes: Sequence[Extremes]) -> Tensor:
        """The bound for all inputs. A value on this walk is a region's error in nats, or NaN after an overflow."""
        relative, absolute = self.density_error
        leaves = self.worst(extremes[0], absolute + (relative + 8 * U64) * (extremes[0].reach + 1))
        largest = partial(reduce, torch.maximum)
        errors: Any = SimpleNamespace(product=sum, outer=sum, concatenate=largest, layer_sums=self.worst)
        *_, root = walk(circuit, errors, leaves, extremes[1:])
        root = root + 16 * U64 * (extremes[-1].reach + root + 1)  # for reading it
        return root.masked_fill(root.isnan() | self.unbounded, math.inf).max()

    def worst(self, layer: Extremes, error: Tensor) -> Tensor:
        """The error of a layer's sums on any input, if that of its exact products is at most `error`."""
        raise NotImplementedError

    def after(self, error: Tensor, roundings: Tensor | float, terms: int, lost: Tensor | float = 0) -> Tensor:
        """After so many roundings, a sum of so many terms, and underflows that take this share of it."""
        # An emulated operation is rounded to float64 first.
        share = _SPARE * (roundings * (self.u + U64) + terms * self.limits.accumulator.unit_roundoff) + lost
        return error - torch.log1p(-(torch.zeros_like(error) + share).clamp_max(1))

    def after_logs(self, error: Tensor, roundings: Tensor | int, size: Tensor) -> Tensor:
        """After so many roundings of logarithms of this true size, which the error may triple. They may overflow."""
        u = _SPARE * (self.u + U64)
        error = (error + roundings * (u * size + self.largest_eta)) / (1 - 3 * roundings * u)
        return error.where((error > 0) & (size + 2 * error < self.limits.largest / 2), math.inf)


class _LogDomain(Bound):
    def rounded(self, value: Interval, roundings: int = 1, origin: Tensor | float = 0) -> Interval:
        """A stored logarithm, which may itself be subnormal, or overflow."""
        floor = roundings * math.exp(self.eta(self.limits))
        value = value.logarithmic(roundings * self.u, origin).widened(floor, floor)
        limit = self.limits.largest / 2
        below = (value.true - value.down < -limit) & (value.true > -math.inf)
        # To overflow downwards is to be lost, unless the format gives NaN or its last number in place of -inf.
        is_lost = all(format.overflow == "infinity" and format.rounding != "zero" for format in self.formats)
        spoilt = (value.true > limit) | (below & (not is_lost))
        return value.widened(0, torch.where(below, math.inf, 0)).overflowing(spoilt)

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
        # Subtracting the shift costs u |y - shift|, and exp 4u. The sum is as in `_Linear`, in units of exp(shift).
        terms, shift = weights.shape[-1], value.top
        sums = value.logarithmic(self.u, shift).relative(FUNCTION * self.u).mixed(weights)
        sums = sums.relative(self.accumulation(terms)).relative(_gamma(3, self.u))
        lost = self.underflows(terms, FUNCTION) + _log_heaviness(weights)
        sums = sums.absolute(lost + shift, lost - weights.amin(-1).log()[:, None])  # one input is exactly 1
        # The logarithm costs 4u |y - shift|, and adding the shift back u |y|, which is most of the real error.
        return self.unless_too_heavy(self.rounded(self.rounded(sums, FUNCTION, shift)), _log_heaviness(weights), terms)

    def worst(self, layer: Extremes, error: Tensor) -> Tensor:
        error = self.after_logs(self.after_logs(error, layer.factors - 1, layer.reach), 1, layer.spread)
        lost = self.underflows(layer.terms, FUNCTION) + layer.heaviness + layer.top_depth + 2 * error
        error = self.after(error, FUNCTION + 2, layer.terms, lost.exp())
        error = self.after_logs(self.after_logs(error, FUNCTION, layer.top_depth + layer.heaviness), 1, layer.reach)
        return self.unless_too_heavy(Interval.at(error), layer.heaviness, layer.terms).true


class _EdgeLogSumExp(_LogDomain):
    def leaf(self, stored: Tensor) -> Interval:
        return self.rounded(Interval.at(stored.log()).logarithmic(FUNCTION * U64))

    def weighted_sum(self, weights: Tensor, value: Interval) -> Interval:
        # An edge's term t = log w + y is rounded as a weight, as a sum and under the shift, so it moves by `edge` |t|.
        # By the power-mean inequality, log Σ exp(t) then moves by at most `edge` (|y| + log C). Positive logarithms
        # can cancel in t and are charged apart. The sum is between 1 and C, so its logarithm costs 4u log C.
        terms, edge = weights.shape[-1], _gamma(3, self.u) + FUNCTION * U64
        positive = 2 * value.top.relu() + 4 * _log_heaviness(weights)
        rest = edge * (math.log(terms) + positive) + FUNCTION * self.u * math.log(terms)
        sums = value.mixed(weights).logarithmic(edge).widened(rest, rest)
        sums = sums.relative(self.accumulation(terms)).relative(_gamma(FUNCTION + 2, self.u))
        sums = sums.relative(2 * FUNCTION * terms * self.largest_eta)  # the sum is at least 1, so underflow is relative
        if self.formats:  # which may be too small for an edge's term, though its sum fits
            edges = weights.log().nan_to_num(neginf=0).abs().amax((1, 2), keepdim=True)
            inputs = (value.true.nan_to_num(neginf=0).abs() + value.up.maximum(value.down)).amax(-1, keepdim=True)
            sums = sums.overflowing(edges + inputs > self.limits.largest / 2)
        return self.unless_above(self.rounded(sums), terms, terms)

    def worst(self, layer: Extremes, error: Tensor) -> Tensor:
        terms, positive = layer.terms, 2 * layer.high + 4 * layer.heaviness
        error = self.after_logs(error, layer.factors + 4, layer.reach + math.log(terms) + positive)
        error = self.after(error, FUNCTION * (1 + math.log(terms)) + 2, terms, 2 * FUNCTION * terms * self.largest_eta)
        error = self.after_logs(error, 0, layer.reach + layer.heaviest - layer.lightest)  # an edge may overflow
        return self.unless_above(Interval.at(error), terms, terms).true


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
    """A leaf is rounded, and each multiplication costs u, in an outer product as in an elementwise one.

    A sum costs γ(C), and u each for its weights, for its result and to spare. The scaled schemes fill in the hooks.
    """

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
        return self.unless_too_heavy(sums, _log_heaviness(weights), weights.shape[-1])

    def worst(self, layer: Extremes, error: Tensor) -> Tensor:
        roundings = layer.roundings if len(self.formats) < 2 else 2  # a copy into another format is rounded too
        lost = self.underflows(layer.terms, layer.factors) - layer.low.minimum(layer.lightest) + error
        error = self.after(error, layer.factors - 1 + roundings, layer.terms, lost.exp())
        largest = (layer.high + error).maximum(layer.heaviest).exp()
        return self.unless_above(Interval.at(error), _SPARE * largest, layer.terms).true


class _Scaled(_Linear):
    """Mantissas round as `Linear`'s values do. Their underflows are in units of the scale, which `top` bounds."""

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

    def worst(self, layer: Extremes, error: Tensor) -> Tensor:
        in_sum = self.underflows(layer.terms, 2 * (layer.factors + FUNCTION)) + layer.heaviness + layer.depth
        lost = in_sum.logaddexp(self.eta(self.limits) + math.log(4) + layer.gap) + 2 * error
        terms = 2 * layer.terms + 2 if self.compensates else layer.terms
        error = self.after(error, layer.factors + 1, terms, lost.exp())
        return self.unless_too_heavy(Interval.at(error), layer.heaviness, layer.terms).true


class _NoFlo(_Scaled):
    """Dividing by the largest mantissa m costs one more u, and the logarithmic scale β is rounded too.

    That error is common to a region's components and cannot make a mantissa underflow, so it is carried apart, as
    `drift`. It grows by u |β| with each addition, and by 4u |log m| with each logarithm.
    """

    def aligned(self, value: Interval, least: Tensor, common: Tensor) -> Interval:
        # The difference of two scales is rounded, and then come an exponential and a multiplication.
        farthest = torch.full_like(least, -2 * self.eta(self.limits))  # past it, the factor underflows
        error = self.u * torch.fmin(common - least, farthest)
        return value.widened(error, error).relative(_gamma(FUNCTION + 1, self.u))

    def added_scales(self, value: Interval, least: Tensor, most: Tensor) -> Interval:
        size = torch.maximum(least.abs(), most.abs()) + value.drift
        drift = value.drift + self.u * size + math.exp(self.eta(self.limits))
        unknown, gives_nan = ~(size < self.limits.largest / 2), any(format.overflow == "nan" for format in self.formats)
        spoilt = (most > self.limits.largest / 2) | (unknown & gives_nan)  # a scale of +inf or NaN spoils even a 0
        return value._replace(drift=drift.masked_fill(unknown, math.inf)).overflowing(spoilt)

    def rescaled(self, value: Interval, least: Tensor | float, most: Tensor | float) -> Interval:
        log_largest = torch.maximum((value.top - least).abs(), (value.bottom - most).abs())
        value = value._replace(drift=value.drift + FUNCTION * self.u * log_largest)
        return super().rescaled(self.added_scales(value, value.bottom, value.top).relative(self.u), least, most)

    def worst(self, layer: Extremes, error: Tensor) -> Tensor:
        error = self.after_logs(self.after_logs(error, layer.factors - 1, layer.reach), 1, layer.spread)
        error = super().worst(layer, self.after(error, FUNCTION + 2, 0))  # for aligning, and for dividing
        return self.after_logs(self.after_logs(error, FUNCTION, layer.depth + layer.heaviness), 1, layer.scale)


class _PowerOfTwo(_Scaled):
    """It rescales exactly, but for underflow."""

    def dot(self, weights: Tensor, value: Interval) -> Interval:
        if not self.compensates:
            return super().dot(weights, value)
        if _log_heaviness(weights).max() > 1e-9:  # the high parts' product is then rounded too
            return value.mixed(weights).relative(self.accumulation(weights.shape[-1] + 2))
        # The product of the high parts is exact, so γ(2C) falls only on the rest. That is at most the sum itself,
        # and in float32 at most 2**-11 max p + 2**-12 Σ p.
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

    def lost(self, terms: int) -> float:
        """A sum that is not computed again is at least `least_sure_sum`, in units of its largest weight."""
        return 4 * float(self.underflows(terms, terms).exp()) / least_sure_sum(self.limits)

    def weighted_sum(self, weights: Tensor, value: Interval) -> Interval:
        terms = weights.shape[-1]
        sums = value.mixed(weights).relative(self.accumulation(terms)).relative(_gamma(4, self.u))
        return self.unless_above(self.exponents(sums.relative(self.lost(terms))), 4 * terms, terms)

    def worst(self, layer: Extremes, error: Tensor) -> Tensor:
        error = self.after(error, layer.factors + 2, layer.terms, self.lost(layer.terms))
        return self.unless_above(Interval.at(error), 4 * layer.terms, layer.terms).true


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
    # The product of two mantissas below 2 must fit. If both are of one format, it stays a place or two below 4.
    room = formats[0].spacing * (4 if formats[0].rounding == "nearest" else 2) if len(set(formats)) == 1 else 0
    needed = 4 - room if isinstance(scheme, PowerOfTwo | ExtendedRange) else 1
    unbounded = limits.largest < needed or limits.smallest_normal > 0.5
    unbounded |= any(format.fraction < 2 or (needs_sign and not format.signed) for format in formats)
    return _BOUNDS[type(scheme)](scheme, limits, error, underflow, upward, unbounded, frozenset(formats))


def require_bound(scheme: Scheme, dtype: Dtype, circuit: Circuit) -> Bound:
    bound = bound_for(scheme, dtype, circuit)
    if bound is None and type(scheme) in _BOUNDS:
        raise ValueError(f"bounds are derived for floating-point formats, not for {dtype}; `probe` measures its error")
    if bound is None:
        raise ValueError(f"bounds are derived for pcnum's own schemes themselves, not for {scheme.name}")
    return bound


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

    It is a worst case, in which every rounding has the same sign, so real errors are much smaller. It assumes that exp
    and log are within two units in the last place, and that TF32 is off. Sums may add their terms in any order.

    Args:
        circuit: The circuit.
        x: Its inputs, as `log_likelihood` takes them. None stands for every input under every mask, and needs leaves
            that take finitely many values: categorical, binomial or histogram ones.
        scheme: One of pcnum's own schemes. A subclass has no bound.
        dtype: The format that the scheme computes in: torch's, a `Float`, or a `Precision` of those.
        observed: A mask; False marginalises a variable.
        device: Where to compute the bound.

    Returns:
        A float64 tensor shaped like the log-likelihoods, or of one number if `x` is None. It is inf where an overflow,
        or underflow to 0, cannot be ruled out.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> (pcnum.error_bound(circuit, [[0], [1]], pcnum.NoFlo()) < 1e-5).tolist()
        [True, False]
        >>> pcnum.error_bound(circuit, None, pcnum.NoFlo()).item()
        inf
    """
    dtype = as_format(dtype)
    check_precision(dtype, check_circuit(circuit), check_scheme(scheme))
    bound, circuit = require_bound(scheme, dtype, circuit), circuit.on(device)
    if x is None and observed is not None:
        raise ValueError("without x, the bound holds for every mask, so leave out `observed`")
    if x is None:
        return bound.everywhere(circuit, extremes_of(circuit))
    with torch.no_grad():
        return log_likelihood(circuit, x, bound, torch.float64, observed)
