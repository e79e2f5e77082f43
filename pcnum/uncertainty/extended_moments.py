"""Dropout's moments with an exponent for each mean: the slowest way, which no underflow or far input can spoil.

The means are `Extended` values, so their ratios are exact. The shares and spreads are the treatment's, in float64.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, ExtendedRange, normalised, relative_logs
from pcnum.arithmetic.trusted import ExtendedEvaluator
from pcnum.arithmetic.values import map_parts
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.uncertainty.masks import FactoredProducts
from pcnum.uncertainty.treatments import Moments, Treatment, log_odds_of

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


class ExtendedTreatment(FactoredProducts):
    """Computes what `treatment` defines, with `Extended` means."""

    def __init__(self, circuit: Circuit, treatment: Treatment) -> None:
        self.circuit, self.treatment, self.evaluator = circuit, treatment, ExtendedEvaluator(circuit)

    def root(self, codes: Tensor, spread: Tensor | None) -> ExtendedMoments:
        """The heads' moments, from the inputs and the leaves' log(1 + R)."""
        mantissa, exponent = self.evaluator.leaves(self.evaluator.stored[0], codes)
        spread = self.treatment.independent(torch.zeros_like(mantissa) if spread is None else spread)
        leaves = ExtendedMoments(mantissa, exponent, spread)
        layers = zip(self.evaluator.stored[1:], self.treatment.dropout.rates(self.circuit), strict=True)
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
        total, log_shares = _total(terms)
        spread = self.treatment.spread(log_shares, self.treatment.nodes(rounded).spread, log_odds_of(p), rounded)
        return ExtendedMoments(*normalised(total.mantissa * (1 - p), total.exponent), spread)


def _total(terms: Extended) -> tuple[Extended, Tensor]:
    """The sums along the last axis, and the logarithms of the terms' shares. A sum of 0 has shares of 0."""
    logs = relative_logs(terms)
    first, place = logs.max(3, keepdim=True)
    logs -= first.masked_fill(first == -math.inf, 0)
    times = logs.exp().sum(3, keepdim=True).clamp_min(1)  # the largest term, unless all are 0
    exponent = terms.exponent.take_along_dim(place[..., None], 3)
    return normalised((terms.mantissa.gather(3, place) * times)[..., 0], exponent[:, :, :, 0]), logs - times.log()
