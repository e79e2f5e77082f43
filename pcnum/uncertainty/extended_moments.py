"""Dropout's moments with an exponent for each mean: the slowest way, which no underflow or far input can spoil.

The means are `Extended` values, so their ratios are exact. The shares and spreads are the usual ones, in float64.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pcnum.arithmetic.extended import DIGIT_BITS, Extended, ExtendedRange, log_ratio, normalised, relative_logs
from pcnum.arithmetic.trusted import ExtendedEvaluator
from pcnum.arithmetic.values import map_parts
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.uncertainty.log_moments import LogMoments, Shares
from pcnum.uncertainty.masks import FactoredProducts
from pcnum.uncertainty.treatments import Moments, Partitions, Treatment

_SCHEME = ExtendedRange()


class ExtendedMoments(NamedTuple):
    """`Moments` whose mean is an `Extended` value."""

    mantissa: Tensor
    exponent: Tensor
    spread: Tensor

    @property
    def mean(self) -> Extended:
        """The mantissa and the exponent together."""
        return Extended(self.mantissa, self.exponent)


class ExtendedArithmetic(FactoredProducts):
    """Computes what `arithmetic` defines, with `Extended` means."""

    def __init__(self, circuit: Circuit, arithmetic: Treatment | LogMoments) -> None:
        self.circuit, self.arithmetic, self.evaluator = circuit, arithmetic, ExtendedEvaluator(circuit)

    def root(self, codes: Tensor, spread: Tensor | None) -> ExtendedMoments:
        """The heads' moments, from the inputs and the leaves' log(1 + R)."""
        mantissa, exponent = self.evaluator.leaves(self.evaluator.stored[0], codes)
        spread = self.arithmetic.independent(torch.zeros_like(mantissa) if spread is None else spread)
        leaves = ExtendedMoments(mantissa, pad(exponent, (1, 0)), spread)  # a digit to spare, for `_power_of_two`
        layers = zip(self.evaluator.stored[1:], self.arithmetic.dropout.rates(self.circuit), strict=True)
        *_, root = walk(self.circuit, self, leaves, layers)
        return ExtendedMoments(*(part[0] for part in root))

    def product(self, children: Sequence[ExtendedMoments]) -> ExtendedMoments:
        spread = torch.stack([child.spread for child in children]).sum(0)
        return ExtendedMoments(*_SCHEME.product([child.mean for child in children]), spread)

    def layer_sums(self, stored: tuple[Extended, float], products: Any) -> ExtendedMoments:
        (weights, p), partitions = stored, self.partitions(products)
        nodes = _SCHEME.concatenate([_SCHEME.outer([factor.mean for factor in factors]) for factors in partitions])
        weights = map_parts(lambda part: part.transpose(1, 2)[:, None], weights)
        terms = _SCHEME.product([weights, map_parts(lambda part: part[:, :, None], nodes)])
        rounded = [[Moments(_SCHEME.read(factor.mean), factor.spread) for factor in factors] for factors in partitions]
        if isinstance(self.arithmetic, LogMoments):
            return _log_moments_of_sums(self.arithmetic, terms, rounded, p)
        total, log_shares = _total(terms)
        spread = self.arithmetic.spread_of_sums(log_shares, self.arithmetic.nodes(rounded).spread, rounded, p)
        return ExtendedMoments(*normalised(total.mantissa * (1 - p), total.exponent), spread)


def _log_moments_of_sums(arithmetic: LogMoments, terms: Extended, partitions: Partitions, p: float) -> ExtendedMoments:
    """`LogMoments.layer_sums`, from each weight times its input's mean, [regions, batch, outputs, inputs]."""
    total, log_shares = _total(terms)
    largest = log_shares.argmax(3, keepdim=True)
    others, _ = _total(Extended(terms.mantissa.scatter(3, largest, 0), terms.exponent))
    alone = others.mantissa == 0
    rest = Extended(
        torch.where(alone, 1, others.mantissa / total.mantissa),
        (others.exponent - total.exponent).masked_fill(alone[..., None], 0),
    )
    shares = Shares(log_shares.exp(), largest, _SCHEME.read(rest), log_ratios(rest))
    lift, spread = arithmetic.noise(shares, partitions, p)
    # The mean is total × e^lift × rest^p. The exponent of the rest may be huge, so p multiplies it exactly.
    small = (lift + p * rest.mantissa.log()) / math.log(2)
    bits = torch.cat([small[..., None], _exact_products(rest.exponent, p)], 3)
    return ExtendedMoments(*_SCHEME.product([total, _power_of_two(bits, total.exponent.shape[-1])]), spread)


def log_ratios(value: Extended) -> Tensor:
    """log(a / b) for every pair of components of a value [..., components]."""
    first = Extended(value.mantissa.unsqueeze(-1), value.exponent.unsqueeze(-2))
    return log_ratio(first, Extended(value.mantissa.unsqueeze(-2), value.exponent.unsqueeze(-3)))


def _total(terms: Extended) -> tuple[Extended, Tensor]:
    """The sums along the last axis, and the logarithms of the terms' shares. A sum of 0 has shares of 0."""
    logs = relative_logs(terms)
    first, place = logs.max(3, keepdim=True)
    logs -= first.masked_fill(first == -math.inf, 0)
    times = logs.exp().sum(3, keepdim=True).clamp_min(1)  # the largest term, unless all are 0
    exponent = terms.exponent.take_along_dim(place[..., None], 3)
    return normalised((terms.mantissa.gather(3, place) * times)[..., 0], exponent[:, :, :, 0]), logs - times.log()


def _exact_products(exponent: Tensor, factor: float) -> Tensor:
    """Numbers along the last axis that add up to exactly `factor` times an exponent. Halves multiply exactly."""
    digits = exponent.shape[-1]
    units = exponent.new_tensor([2.0 ** (DIGIT_BITS * place) for place in reversed(range(digits))])
    return torch.cat([a * b * units for a in _halves(exponent) for b in _halves(exponent.new_tensor(factor))], -1)


def _halves(values: Tensor) -> tuple[Tensor, Tensor]:
    """Two numbers of at most 26 bits that add up to each value, by Veltkamp's splitting."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _power_of_two(bits: Tensor, digits: int) -> Extended:
    """2 to the exact sum of `bits` along the last axis, with so many digits in its exponent."""
    exponent = []
    for place in reversed(range(digits)):
        unit = 2.0 ** (DIGIT_BITS * place)
        whole = (bits / unit).trunc()
        bits = bits - whole * unit
        exponent.append(whole.sum(-1))
    return normalised(bits.sum(-1).exp2(), torch.stack(exponent, -1))
