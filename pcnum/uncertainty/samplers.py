"""Passes of Monte Carlo dropout under given masks, many at once: with a shared scale, or with extended range.

The first holds mantissas with one scale a region and the batch as their last axis, the quickest form for outer
products. A processor is many times slower on subnormal numbers. So a region's largest mantissa is `top`, far above 1,
and any below the square root of the smallest normal number is 0. No product of two is then subnormal.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, ExtendedRange, relative_logs
from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import round_to, unit_roundoff
from pcnum.arithmetic.schemes import scale_of
from pcnum.arithmetic.trusted import ExtendedEvaluator
from pcnum.arithmetic.walk import map_parts, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import CACHED, MEDIUM, block_rows
from pcnum.uncertainty.masks import Dropout, FactoredProducts

HEADROOM = 1  # bit, so that a sum of products of two mantissas stays finite


class Sampler(Protocol):
    """One circuit under one kind of dropout, for one call. It takes at most `block` rows at once."""

    block: int

    def log_heads(self, evidence: Evidence, rows: np.ndarray, masks: Sequence[Tensor]) -> Tensor:
        """Float64 [passes, rows, heads] under each layer's masks, with NaN where underflow could have changed one."""


class Window(NamedTuple):
    """Mantissas are 0, or lie above `bottom`."""

    top: float
    bottom: float

    def flush(self, mantissas: Tensor) -> Tensor:
        """Set those up to `bottom` to 0, in place."""
        return torch.threshold_(mantissas, self.bottom, 0)

    def exp(self, logs: Tensor) -> Tensor:
        """top * e^logs, in place. The exponential is spared the results that would be flushed."""
        return self.flush(logs.clamp_min_(math.log(self.bottom / self.top / 2)).exp_().mul_(self.top))


@cache
def window(dtype: torch.dtype, headroom: int) -> Window:
    """A window whose `top` can grow by 2**headroom, and still be squared."""
    bottom = math.sqrt(torch.finfo(dtype).tiny)
    return Window(2.0**-headroom / bottom, bottom)


def widest_layer(circuit: Circuit) -> int:
    """The most values that one input has in a layer, or in one region's products."""
    return max(max(table.logits[:, 0].numel(), table.logits.shape[1]) for table in circuit.tables)


def rows_per_block(circuit: Circuit) -> int:
    """How many inputs to take at once: a whole number of vector registers, if memory allows."""
    size = block_rows(widest_layer(circuit), circuit.device, MEDIUM // 2)
    return size // 16 * 16 or size


def outer_sums(weights: Tensor, terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """weights @ Σ left ⊗ right, for [regions, passes, outputs, inputs] and [regions, passes, components, batch].

    Factors that have one pass serve all of them. The products are made a few regions at a time, and stay in the cache.
    """
    (left, right), (regions, passes, outputs, inputs) = terms[0], weights.shape
    own, batch = max(left.shape[1], right.shape[1]), left.shape[3]
    weights = weights.reshape(regions * own, -1, inputs)
    step = min(regions, block_rows(own * inputs * batch, left.device, CACHED))
    sums = left.new_empty(regions * own, weights.shape[1], batch)
    room = left.new_empty(step, own, left.shape[2], right.shape[2], batch)
    pieces = (zip(a[:, :, :, None].split(step), b[:, :, None].split(step), strict=True) for a, b in terms)
    for matrix, out, (a, b), *more in zip(weights.split(step * own), sums.split(step * own), *pieces, strict=True):
        products = torch.mul(a, b, out=room if len(a) == step else room[: len(a)])
        for a, b in more:
            products.addcmul_(a, b)
        torch.bmm(matrix, products.view(-1, inputs, batch), out=out)
    return sums.view(regions, passes, outputs, batch)


class PassValues(NamedTuple):
    """mantissa * exp(log_scale), [regions, passes, components, batch]. The leaves have one pass, which serves all.

    `lost` is the most that underflow has taken from a mantissa, besides the last flush. It is 0 where that is no more
    than a rounding of each. It and the float64 `log_scale` are shared by a region's components.
    """

    mantissa: Tensor
    log_scale: Tensor
    lost: Tensor


@dataclass(frozen=True)
class MaskedNoFlo(FactoredProducts):
    """NoFlo on masked weights [regions, passes, outputs, inputs], which keeps count of what it flushes."""

    window: Window

    def from_log(self, logs: Tensor, dtype: torch.dtype) -> PassValues:
        """The leaves' value, from their float64 logarithms."""
        shift = scale_of(logs.mT, -math.inf, 0).mT
        mantissa = self.window.exp(logs - shift).to(dtype)
        return PassValues(mantissa, shift - math.log(self.window.top), torch.zeros_like(shift, dtype=dtype))

    def rescale(self, value: PassValues) -> PassValues:
        """Bring each region's largest mantissa to the top of the window, and flush those below its bottom."""
        mantissa, log_scale, lost = value
        sure = mantissa.amin(2, keepdim=True) * unit_roundoff(lost.dtype) > lost
        # `lost` stands in for the largest mantissa where all are 0, as when a pass drops every input.
        factor = self.window.top / torch.maximum(mantissa.amax(2, keepdim=True), lost)
        lost = (lost * factor).masked_fill_(sure, 0)
        return PassValues(self.window.flush(mantissa.mul_(factor)), log_scale - factor.double().log(), lost)

    def product(self, children: Sequence[PassValues]) -> PassValues:
        return reduce(lambda a, b: self.rescale(self._of_pair(a.mantissa * b.mantissa, a, b)), children)

    def layer_sums(self, stored: Tensor, products: Any) -> PassValues:
        partitions = self.partitions(products)
        pieces = zip(stored.chunk(len(partitions), 3), partitions, strict=True)
        sums = [self._partition(weights, factors) for weights, factors in pieces]
        if len(sums) == 1:
            return self.rescale(sums[0])
        mantissas, log_scales, losses = (torch.stack(part) for part in zip(*sums, strict=True))
        shift = log_scales.amax(0)
        factors = (log_scales - shift).exp().to(stored.dtype)
        lost = (losses * factors).amax(0) + stored.shape[3]  # each weight and each factor may have underflowed
        return self.rescale(PassValues((mantissas * factors).sum(0), shift, lost))

    def read(self, value: PassValues) -> Tensor:
        """The logarithms, with NaN where underflow could have changed one."""
        return (value.mantissa.double().log() + value.log_scale).masked_fill(value.lost > 0, math.nan)

    def _partition(self, weights: Tensor, factors: Sequence[PassValues]) -> PassValues:
        """Weights add up to at most 1, so they pass on no more than their inputs lost. Each may underflow too."""
        inputs = weights.shape[3]
        if len(factors) == 1:
            (value,) = factors
            return PassValues(weights @ value.mantissa, value.log_scale, value.lost + (1 + inputs) * self.window.bottom)
        left, right = reduce(self._outer, factors[:-1]), factors[-1]
        sums = self._of_pair(outer_sums(weights, [(left.mantissa, right.mantissa)]), left, right)
        return sums._replace(lost=sums.lost + inputs)

    def _outer(self, a: PassValues, b: PassValues) -> PassValues:
        return self.rescale(self._of_pair((a.mantissa[:, :, :, None] * b.mantissa[:, :, None]).flatten(2, 3), a, b))

    def _of_pair(self, mantissa: Tensor, a: PassValues, b: PassValues) -> PassValues:
        # Each factor's loss, and its last flush, is multiplied by the other factor, which is below twice the top.
        lost = (a.lost + b.lost + 2 * self.window.bottom) * (2 * self.window.top)
        return PassValues(mantissa, a.log_scale + b.log_scale, lost)


class PlainSampler:
    """`MaskedNoFlo` on one circuit, for one call."""

    def __init__(self, circuit: Circuit, dropout: Dropout, dtype: torch.dtype) -> None:
        self.circuit, self.rates, self.dtype = circuit, dropout.rates(circuit), dtype
        self.block = rows_per_block(circuit)
        self.arithmetic, self.leaves = MaskedNoFlo(window(dtype, HEADROOM)), circuit.leaves.weights()
        self.weights = [round_to(layer.weights(), dtype).mT.contiguous() for layer in circuit.layers]

    def log_heads(self, evidence: Evidence, rows: np.ndarray, masks: Sequence[Tensor]) -> Tensor:
        logs = log_leaves(self.circuit, self.leaves, evidence.codes(rows), self.dtype)
        leaves = self.arithmetic.from_log(logs.mT.contiguous()[:, None], self.dtype)
        size = max(widest_layer(self.circuit) * logs.shape[1], *map(Tensor.numel, self.weights))
        passes = block_rows(size, self.circuit.device, 2 * MEDIUM)
        return torch.cat([self._heads(leaves, piece) for piece in _split(masks, passes)])

    def _heads(self, leaves: PassValues, masks: Sequence[Tensor]) -> Tensor:
        # Where children come from several layers, the walk joins their values, and each needs every pass.
        if any(len(layer.sources) > 1 for layer in self.circuit.layers):
            leaves = PassValues(*(part.expand(-1, len(masks[0]), -1, -1) for part in leaves))
        *_, root = walk(self.circuit, self.arithmetic, leaves, map(_masked, self.weights, self.rates, masks))
        return self.arithmetic.read(root)[0].mT


def _masked(weights: Tensor, p: float, mask: Tensor) -> Tensor:
    if not p:
        return weights[:, None].expand(-1, len(mask), -1, -1)
    kept = mask.transpose(0, 1).to(weights.device, weights.dtype, memory_format=torch.contiguous_format)
    return weights[:, None] * kept


@dataclass(frozen=True)
class _MaskedExtendedRange(ExtendedRange):
    """Values are [regions, passes × batch, components], and weights are [regions, passes, outputs, inputs]."""

    def layer_sums(self, stored: Extended, products: Extended) -> Extended:
        regions, passes = stored.mantissa.shape[:2]
        weights = map_parts(lambda part: part.flatten(0, 1), stored)
        inputs = map_parts(lambda part: part.unflatten(1, (passes, -1)).flatten(0, 1), products)
        sums = self.weighted_sum(weights, inputs)
        return map_parts(lambda part: part.unflatten(0, (regions, passes)).flatten(1, 2), sums)


class ExtendedSampler:
    """The same with an exponent for each value, so that nothing underflows.

    With `log_priors` [heads], it gives the log heads plus those, less a constant for each pass and row. That keeps the
    heads' differences where their logarithms are too large for float64 to.
    """

    def __init__(self, circuit: Circuit, log_priors: Tensor | None) -> None:
        self.circuit, self.log_priors, self.evaluator = circuit, log_priors, ExtendedEvaluator(circuit)
        self.scheme, self.leaves = _MaskedExtendedRange(), circuit.leaves.weights()
        self.width = max(widest_layer(circuit), *(layer.logits[..., 0].numel() for layer in circuit.layers))
        self.block = block_rows(self.width, circuit.device, MEDIUM)

    def log_heads(self, evidence: Evidence, rows: np.ndarray, masks: Sequence[Tensor]) -> Tensor:
        leaves = self.evaluator.leaves(self.leaves, evidence.codes(rows))
        size = max(self.width * len(rows), *(layer.logits.numel() for layer in self.circuit.layers))
        passes = block_rows(size, self.circuit.device, MEDIUM)
        return torch.cat([self._heads(leaves, piece) for piece in _split(masks, passes)])

    def _heads(self, leaves: Extended, masks: Sequence[Tensor]) -> Tensor:
        passes, scheme = len(masks[0]), self.scheme

        def masked(weights: Any, mask: Tensor) -> Extended:
            mantissa = weights.mantissa.mT[:, None] * mask.to(self.circuit.device).transpose(0, 1)
            return Extended(mantissa, weights.exponent.transpose(1, 2)[:, None].expand(*mantissa.shape, 1))

        leaves = map_parts(lambda part: part[:, None].expand(-1, passes, *part.shape[1:]).flatten(1, 2), leaves)
        *_, root = walk(self.circuit, scheme, leaves, map(masked, self.evaluator.stored[1:], masks))
        heads = map_parts(lambda part: part[0].unflatten(0, (passes, -1)), root)
        if self.log_priors is None:
            return scheme.read(heads)
        return relative_logs(scheme.product([heads, scheme.leaf_from_log(self.log_priors, torch.float64)]))


def _split(masks: Sequence[Tensor], passes: int) -> Iterator[Sequence[Tensor]]:
    """Every layer's masks, for so many passes at a time."""
    return zip(*(mask.split(passes) for mask in masks), strict=True)
