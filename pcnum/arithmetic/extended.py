"""The sixth scheme: an exponent for each value, so that nothing ever underflows."""

import decimal
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pcnum.arithmetic.precision import Limits, limits_held, round_to
from pcnum.arithmetic.schemes import Exact, Factors, Scheme, log
from pcnum.arithmetic.walk import join
from pcnum.circuit.leaves import Leaves
from pcnum.circuit.leaves.categorical import look_up
from pcnum.circuit.limits import MEDIUM, block_rows

DIGIT_BITS = 30  # so that a million digits add up exactly in float64

_RESOLVED = 2.0**32  # the sum of the leaves' logarithms that float64 still resolves to a millionth of a nat
_DECIMALS = 150  # a log-density is within 1e127


class Extended(NamedTuple):
    """mantissa * 2**exponent, where each mantissa is 0 or in [1, 2).

    The exponent is a whole number, held in float64 with a last axis of digits to the base 2**DIGIT_BITS, the most
    significant first. Digits never carry. One is enough, unless an input lies extremely far from a leaf.
    """

    mantissa: Tensor
    exponent: Tensor


@dataclass(frozen=True)
class ExtendedRange(Scheme):
    """A mantissa in the dtype and an exponent of its own, for every value and every weight.

    A sum puts its inputs on their largest exponent and takes one matrix product. An output that comes out so small
    that it could have lost a term is computed again, edge by edge, on an exponent of its own.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> round(pcnum.log_likelihood(circuit, [[1]], pcnum.ExtendedRange(), torch.float16).item(), 2)
        -115.13
    """

    def store(self, probabilities: Tensor, dtype: torch.dtype) -> Extended:
        exact = normalised(probabilities, probabilities.new_zeros(1, dtype=torch.float64))
        if dtype == probabilities.dtype:
            return exact
        return normalised(round_to(exact.mantissa, dtype), exact.exponent)

    def leaf(self, stored: Extended) -> Extended:
        return stored

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> Extended:
        bits = log_density / math.log(2)
        whole = bits.detach().floor().nan_to_num(neginf=0)
        return normalised(round_to((bits - whole).exp2(), dtype), whole[..., None])

    def product(self, children: Sequence[Extended]) -> Extended:
        return reduce(lambda a, b: normalised(a.mantissa * b.mantissa, _add(a.exponent, b.exponent)), children)

    def concatenate(self, partitions: Sequence[Extended]) -> Extended:
        return join(partitions, 2)

    def layer_sums(self, stored: Extended, products: Extended) -> Extended:
        return self.weighted_sum(Extended(*(part.transpose(1, 2) for part in stored)), products)

    def weighted_sum(self, weights: Extended, value: Extended) -> Extended:
        inputs, largest = _aligned(value)
        heaviest = weights.exponent.amax(2, keepdim=True).clamp_min(0)  # which is 0 for normalised weights
        sums = inputs @ _scaled(weights.mantissa, (weights.exponent - heaviest)[..., 0]).mT
        exponent = _add(largest, heaviest.transpose(1, 2))
        small = sums.detach() < least_sure_sum(limits_held(sums))
        if small.any():
            small &= (value.mantissa > 0).double() @ (weights.mantissa > 0).double().mT > 0  # else it is truly 0
        if small.any():
            places = small.nonzero()
            pieces = places.split(block_rows(value.exponent[0, 0].numel(), sums.device, MEDIUM))
            again = join([self._by_edges(weights, value, *piece.unbind(1)) for piece in pieces], 0)
            sums = sums.index_put(places.unbind(1), again.mantissa)
            exponent = exponent.index_put(places.unbind(1), again.exponent)
        return normalised(sums, exponent)

    def _by_edges(self, weights: Extended, value: Extended, region: Tensor, row: Tensor, output: Tensor) -> Extended:
        mantissas = weights.mantissa[region, output] * value.mantissa[region, row]
        exponents = _add(weights.exponent[region, output], value.exponent[region, row])
        terms, largest = _aligned(Extended(mantissas, exponents))
        return Extended(terms.sum(1), largest[:, 0])

    def read(self, value: Extended) -> Tensor:
        return log(value.mantissa.double()) + _number(value.exponent) * math.log(2)

    def read_exactly(self, value: Extended) -> Factors:
        return value.mantissa, _number(value.exponent), None

    def encode(self, exact: Exact, dtype: torch.dtype) -> Extended:
        return normalised(round_to(exact.fraction, dtype), exact.exponent.double()[..., None])


def least_sure_sum(limits: Limits) -> float:
    """Of inputs below 2. What underflows in a sum of this size is far below its last place."""
    return math.sqrt(limits.smallest_normal)


def normalised(values: Tensor, exponent: Tensor) -> Extended:
    """values * 2**exponent, exactly."""
    size = values.detach().masked_fill(values == 0, 1)
    fraction, power = torch.frexp(size)
    # The divisor is a power of two, which rounds nothing and is a constant to autograd. Its reciprocal could overflow.
    return Extended(values / (size / (2 * fraction)), _add(exponent, (power - 1).double()[..., None]))


def log_ratio(numerator: Extended, denominator: Extended) -> Tensor:
    """log(numerator / denominator) in float64, to its own last places however large both logarithms are."""
    bits = _number(_add(numerator.exponent, -denominator.exponent))
    return log(numerator.mantissa.double()) - log(denominator.mantissa.double()) + bits * math.log(2)


def relative_logs(value: Extended) -> Tensor:
    """The components' logarithms less one constant that brings the largest near 0. Enough for any softmax."""
    largest = _largest_exponent(value)
    return log_ratio(value, Extended(value.mantissa.new_ones(()), largest))


def _add(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two exponents, of which one may have fewer digits."""
    lacking = first.shape[-1] - second.shape[-1]
    if lacking > 0:
        return first + pad(second, (lacking, 0))
    if lacking < 0:
        return pad(first, (-lacking, 0)) + second
    return first + second


def _number(exponent: Tensor) -> Tensor:
    """The digits as one float64, which is exact if it is small."""
    return reduce(lambda high, low: high * 2.0**DIGIT_BITS + low, exponent.unbind(-1))


def _largest_exponent(value: Extended) -> Tensor:
    """Among the components that are not 0. Each round tells apart those that float64 could not in the last."""
    digits, zero = value.exponent.shape[-1], value.mantissa == 0
    largest = torch.zeros_like(value.exponent[..., :1, :])
    for _ in range(digits):
        place = _number(value.exponent - largest).masked_fill(zero, -math.inf).argmax(-1, keepdim=True)
        largest = value.exponent.gather(-2, place[..., None].expand(*place.shape, digits))
    return largest


def _aligned(value: Extended) -> tuple[Tensor, Tensor]:
    """The components as plain numbers in units of their largest exponent, and that exponent."""
    largest = _largest_exponent(value)
    gaps = _number(value.exponent - largest).masked_fill(value.mantissa == 0, 0)
    return _scaled(value.mantissa, gaps), largest


def _scaled(mantissa: Tensor, exponent: Tensor) -> Tensor:
    return mantissa * exponent.exp2().to(mantissa.dtype)


# Leaves for inputs so far out that a float64 log-density has no decimals left.
#
# At x = 1e8 under N(0, 1), the log-density is -5e15, and float64 resolves it to one nat. That is plenty for log p. A
# posterior, a conditional or a gradient depends on differences between such numbers, so there they must be exact.


def far_leaves(leaves: Leaves, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Extended:
    """The leaves' values, as `ExtendedRange` makes them, with every digit in the exponents of the far ones."""
    scheme, codes = ExtendedRange(), codes.to(weights.device)
    if leaves.tabulated:  # a probability is never far
        return scheme.store(look_up(weights, codes, 1.0), dtype)
    logs = leaves.log_values(weights, codes, torch.float64)
    far = (logs < -_RESOLVED / len(logs)) & (logs > -math.inf)
    if not far.any():
        return scheme.leaf_from_log(logs, dtype)
    places = region, row, component = far.nonzero().unbind(1)
    own, values = leaves.rows(weights.detach().cpu()), leaves.inputs(codes.detach())[region, row]
    halvings, rests = [], []
    with decimal.localcontext(decimal.Context(prec=_DECIMALS)):
        log_2 = Decimal(2).ln()
        for r, c, x, rounded in zip(
            *(t.tolist() for t in (region, component, values, logs.detach()[far])), strict=True
        ):
            precise = leaves.precise_log(r, own[r][:, c].tolist(), x)
            if precise is None and rounded < -_RESOLVED:
                raise ValueError(f"a leaf's logarithm is {rounded:.3g}, and {leaves.kind} leaves have no precise_log")
            count, rest = divmod(-(Decimal(rounded) if precise is None else precise), log_2)
            halvings.append(int(count))
            rests.append(-float(rest))
    shifts = range(max(halvings).bit_length() // DIGIT_BITS * DIGIT_BITS, -1, -DIGIT_BITS)
    digits = [[-((count >> shift) % 2**DIGIT_BITS) for shift in shifts] for count in halvings]
    exponent = logs.new_zeros(*logs.shape, len(shifts)).index_put(places, _like(logs, digits))
    slopes = (logs - logs.detach())[far]  # 0, with the derivatives of the log-densities
    near = scheme.leaf_from_log(logs.index_put(places, _like(logs, rests) + slopes), dtype)
    return scheme.product([near, Extended(torch.ones_like(near.mantissa), exponent)])


def _like(logs: Tensor, numbers: object) -> Tensor:
    return torch.tensor(numbers, dtype=logs.dtype, device=logs.device)
