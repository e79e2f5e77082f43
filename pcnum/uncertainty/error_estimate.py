"""Estimates of rounding error, which tell the rows that need a safer computation from those that do not."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.arithmetic.trusted import Tolerance, count_roundings
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.uncertainty.treatments import Moments

_MOST_NATS = 2 * Tolerance.nats  # if each log head is off by at most this, each probability is off by at most half
_MOST_OF_SIZE = Tolerance.nats / 10  # the part of the tolerance that large float64 logarithms may take
_HUGE = 1e20  # no sum of smaller logarithms overflows float32


class ErrorEstimate:
    """What rounding can cost a circuit's heads, counted as for `log_likelihood`."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit, self.count = circuit, count_roundings(circuit, per_leaf=3, per_sum=6)
        self.typical_share = self.count**-0.5  # of a worst-case error, when the roundings have random signs

    def error(self, dtype: torch.dtype) -> float:
        """In nats, where mantissas have this dtype, their scales are float64, and nothing underflows."""
        return self.count * unit_roundoff(dtype)

    def first_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """`dtype`, or float64 if so many roundings would leave every row in doubt."""
        return dtype if self.error(dtype) <= _MOST_NATS else torch.float64

    def of_size(self, log_heads: Tensor) -> Tensor:
        """The error of carrying logarithms as large as these [..., heads] in float64."""
        largest = log_heads.abs().masked_fill(log_heads == -math.inf, 0).amax(-1)
        return largest * (self.count + self.circuit.variables) * unit_roundoff(torch.float64)

    def in_doubt(self, log_heads: Tensor, error: float | Tensor) -> Tensor:
        """True where log heads [..., heads] are NaN, or could miss the tolerance with `error` nats of rounding."""
        of_size = self.of_size(log_heads)
        allowed = (Tolerance.share * log_heads.abs().amin(-1)).clamp(Tolerance.nats, _MOST_NATS)
        return ~((of_size <= _MOST_OF_SIZE) & (of_size + error <= allowed))

    def of_walk(self, values: Sequence[Moments]) -> Tensor:
        """[batch]: the error of a walk that held shares and spreads as logarithms, from its values in every layer."""
        dtype, leaves = values[0].spread.dtype, values[0].log_mean
        errors = _Errors(unit_roundoff(dtype))
        huge = (leaves.isfinite() & (leaves.abs() > _HUGE)).any(2, keepdim=True)
        first = _Error(errors.of_spread(values[0]).masked_fill(huge, math.inf), leaves.amax(2, keepdim=True))
        *_, root = walk(self.circuit, errors, first, values[1:])
        return root.nats[0, :, 0].clamp_min(self.error(dtype))


class _Error(NamedTuple):
    """Of a region's logarithms, and the largest of its log means. Both are [regions, batch, 1]."""

    nats: Tensor
    largest: Tensor


class _Errors:
    """An arithmetic of errors. A rounded logarithm is off by the unit roundoff times its own size."""

    def __init__(self, unit: float) -> None:
        self.unit = unit

    def product(self, children: Sequence[_Error]) -> _Error:
        return _Error(*(reduce(torch.add, part) for part in zip(*children, strict=True)))

    outer = product

    def concatenate(self, partitions: Sequence[_Error]) -> _Error:
        return _Error(*(reduce(torch.maximum, part) for part in zip(*partitions, strict=True)))

    def layer_sums(self, stored: Moments, products: _Error) -> _Error:
        """A sum's terms were rounded as their distance from the largest product."""
        least = stored.log_mean.masked_fill(stored.log_mean == -math.inf, math.inf).amin(2, keepdim=True)
        distance = (products.largest - least).clamp_min(0)
        nats = products.nats + self.unit * (2 * distance + 8) + self.of_spread(stored)
        return _Error(nats, stored.log_mean.amax(2, keepdim=True))

    def of_spread(self, value: Moments) -> Tensor:
        """What rounding a layer's spreads can cost: a sum's spread is rounded as log R, and again as log(1 + R)."""
        return self.unit * 2 * value.spread.amax((2, 3)).double()[..., None]
