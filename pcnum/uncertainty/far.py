"""Dropout with an exponent for each value: the last resort, which neither underflow nor a far input can spoil.

Means are `Extended` values, so their ratios are exact. Shares and spreads are the usual ones, in float64.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pcnum.arithmetic.extended import DIGIT_BITS, Extended, ExtendedRange, log_ratio, normalised, relative_logs
from pcnum.arithmetic.trusted import ExtendedEvaluator
from pcnum.arithmetic.values import map_parts
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.uncertainty.log_moments import LogMoments, Shares
from pcnum.uncertainty.masks import Factored
from pcnum.uncertainty.scaled import widest
from pcnum.uncertainty.treatments import Carrier, Moments, Partitions, Treatment

_SCHEME = ExtendedRange()


class FarMoments(NamedTuple):
    """`Moments` whose mean is an `Extended` value."""

    mantissa: Tensor
    exponent: Tensor
    spread: Tensor

    @property
    def mean(self) -> Extended:
        return Extended(self.mantissa, self.exponent)


class FarCarrier(Factored, ABC):
    """An arithmetic that gives what `carrier` defines."""

    def __init__(self, circuit: Circuit, carrier: Carrier) -> None:
        self.circuit, self.carrier, self.evaluator = circuit, carrier, ExtendedEvaluator(circuit)

    def root(self, codes: Tensor, spread: Tensor | None) -> FarMoments:
        """The heads' moments, from the inputs and the leaves' log(1 + R)."""
        table, *weights = self.evaluator.stored
        mantissa, exponent = self.evaluator.leaves(table, codes)
        spread = self.carrier.independent(torch.zeros_like(mantissa) if spread is None else spread)
        leaves = FarMoments(mantissa, pad(exponent, (1, 0)), spread)  # a digit to spare, for `_power_of_two`
        *_, root = walk(self.circuit, self, leaves, zip(weights, self.carrier.dropout.rates(self.circuit), strict=True))
        return root

    def product(self, children: Sequence[FarMoments]) -> FarMoments:
        spread = torch.stack([child.spread for child in children]).sum(0)
        return FarMoments(*_SCHEME.product([child.mean for child in children]), spread)

    def layer_sums(self, stored: tuple[Extended, float], products: Any) -> FarMoments:
        (weights, p), partitions = stored, self.partitions(products)
        nodes = _SCHEME.concatenate([_SCHEME.outer([factor.mean for factor in factors]) for factors in partitions])
        weights = map_parts(lambda part: part.transpose(1, 2)[:, None], weights)
        terms = _SCHEME.product([weights, map_parts(lambda part: part[:, :, None], nodes)])
        rounded = [[Moments(_SCHEME.read(factor.mean), factor.spread) for factor in factors] for factors in partitions]
        return self.sums(terms, rounded, p)

    @abstractmethod
    def sums(self, terms: Extended, partitions: Partitions, p: float) -> FarMoments:
        """From each weight times its input's mean, [regions, batch, outputs, inputs]."""


class _FarTreatment(FarCarrier):
    carrier: Treatment

    def sums(self, terms: Extended, partitions: Partitions, p: float) -> FarMoments:
        total, log_shares = _total(terms)
        spread = self.carrier.spread_of_sums(log_shares, self.carrier.nodes(partitions).spread, partitions, p)
        return FarMoments(*normalised(total.mantissa * (1 - p), total.exponent), spread)


class _FarLogMoments(FarCarrier):
    carrier: LogMoments

    def sums(self, terms: Extended, partitions: Partitions, p: float) -> FarMoments:
        total, log_shares = _total(terms)
        leader = log_shares.argmax(3, keepdim=True)
        rest, _ = _total(Extended(terms.mantissa.scatter(3, leader, 0), terms.exponent))
        alone = rest.mantissa == 0
        left = Extended(
            torch.where(alone, 1, rest.mantissa / total.mantissa),
            (rest.exponent - total.exponent).masked_fill(alone[..., None], 0),
        )
        shares = Shares(log_shares.exp(), leader, _SCHEME.read(left), log_ratios(left))
        lift, spread = self.carrier.noise(shares, partitions, p)
        small = (lift + p * left.mantissa.log()) / math.log(2)
        bits = torch.cat([small[..., None], _exact_products(left.exponent, p)], 3)
        return FarMoments(*_SCHEME.product([total, _power_of_two(bits, total.exponent.shape[-1])]), spread)


def far_carrier(circuit: Circuit, carrier: Carrier) -> FarCarrier:
    return _FarLogMoments(circuit, carrier) if isinstance(carrier, LogMoments) else _FarTreatment(circuit, carrier)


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
    spread = values * (2.0**27 + 1)
    high = spread - (spread - values)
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


@dataclass(frozen=True)
class _Masked(ExtendedRange):
    """Values are [regions, passes × batch, components], and weights are [regions, passes, outputs, inputs]."""

    def layer_sums(self, stored: Extended, products: Extended) -> Extended:
        regions, passes = stored.mantissa.shape[:2]
        weights = map_parts(lambda part: part.flatten(0, 1), stored)
        inputs = map_parts(lambda part: part.unflatten(1, (passes, -1)).flatten(0, 1), products)
        sums = self.weighted_sum(weights, inputs)
        return map_parts(lambda part: part.unflatten(0, (regions, passes)).flatten(1, 2), sums)


class FarSampler:
    """Passes with masks. With `log_weights` [heads], it gives weighted heads, less a constant for each pass and row."""

    def __init__(self, circuit: Circuit, log_weights: Tensor | None) -> None:
        self.circuit, self.log_weights, self.evaluator = circuit, log_weights, ExtendedEvaluator(circuit)
        self.width = max(widest(circuit), *(layer.logits[..., 0].numel() for layer in circuit.layers))
        self.block = block_rows(self.width, circuit.device, MEDIUM)

    def start(self, evidence: Evidence, rows: np.ndarray) -> Callable[[Sequence[Tensor]], Tensor]:
        """A function from each layer's masks to these rows' log heads [passes, rows, heads]."""
        leaves = self.evaluator.leaves(self.evaluator.stored[0], evidence.codes(rows))
        together = block_rows(max(self.width * len(rows), *self.evaluator.sizes[1:]), self.circuit.device, MEDIUM)

        def heads(masks: Sequence[Tensor]) -> Tensor:
            pieces = zip(*(mask.split(together) for mask in masks), strict=True)
            return torch.cat([self._heads(leaves, piece) for piece in pieces])

        return heads

    def _heads(self, leaves: Extended, masks: Sequence[Tensor]) -> Tensor:
        passes = len(masks[0])

        def masked(weights: Any, mask: Tensor) -> Extended:
            mantissa = weights.mantissa.mT[:, None] * mask.to(self.circuit.device).transpose(0, 1)
            return Extended(mantissa, weights.exponent.transpose(1, 2)[:, None].expand(*mantissa.shape, 1))

        leaves = map_parts(lambda part: part[:, None].expand(-1, passes, *part.shape[1:]).flatten(1, 2), leaves)
        *_, root = walk(self.circuit, _Masked(), leaves, map(masked, self.evaluator.stored[1:], masks))
        heads = map_parts(lambda part: part[0].unflatten(0, (passes, -1)), root)
        if self.log_weights is None:
            return _SCHEME.read(heads)
        return relative_logs(_SCHEME.product([heads, _SCHEME.leaf_from_log(self.log_weights, torch.float64)]))
