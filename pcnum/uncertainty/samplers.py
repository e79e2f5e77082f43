"""Passes of Monte Carlo dropout under given masks, many at once: by kernels, in torch, or with extended range.

Each sampler has a `block`, the most rows that it takes at once, and a method `log_heads`. All but the last give NaN
for a pass in which underflow could have changed a head.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, ExtendedRange, relative_logs
from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import round_to, unit_roundoff
from pcnum.arithmetic.schemes import scale_of
from pcnum.arithmetic.trusted import ExtendedEvaluator, Tolerance
from pcnum.arithmetic.values import map_parts
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.uncertainty.mantissas import Window, outer_sums, rows_per_block, widest_layer, window
from pcnum.uncertainty.masks import Dropout, FactoredProducts

HEADROOM = 1  # bit
_NEGLIGIBLE = Tolerance.nats / 2  # of a probability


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
        lost = (a.lost + b.lost + 2 * self.window.bottom) * (2 * self.window.top)
        return PassValues(mantissa, a.log_scale + b.log_scale, lost)


class PlainSampler:
    """`MaskedNoFlo` on one circuit, for one call."""

    def __init__(self, circuit: Circuit, dropout: Dropout, dtype: torch.dtype) -> None:
        self.circuit, self.rates, self.dtype, self.block = (
            circuit,
            dropout.rates(circuit),
            dtype,
            rows_per_block(circuit),
        )
        self.arithmetic, self.leaves = MaskedNoFlo(window(dtype, HEADROOM)), circuit.leaves.weights()
        self.weights = [round_to(layer.weights(), dtype).mT.contiguous() for layer in circuit.layers]

    def log_heads(self, evidence: Evidence, rows: slice | np.ndarray, masks: Sequence[Tensor]) -> Tensor:
        """Float64 [passes, rows, heads], under each layer's masks."""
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


class KernelSampler:
    """The same by the kernels, where `has_dropout_kernel` is true."""

    def __init__(self, circuit: Circuit, dropout: Dropout) -> None:
        from pcnum.kernels.cpu.dropout import OuterKernel

        self.window = window(torch.float32, HEADROOM)
        self.kernel = OuterKernel(circuit, dropout.rates(circuit), dropout.masks, self.window)
        self.block = self.kernel.block

    def log_heads(self, evidence: Evidence, rows: slice, masks: Sequence[Tensor]) -> Tensor:
        """Float64 [passes, rows, heads], under each layer's masks."""
        return _logarithms(*self.kernel.samples(evidence, rows, masks), self.window)


class RepetitionSampler:
    """The same for a posterior under node masks, but for the repetitions that cannot move it by `_NEGLIGIBLE`.

    Dropout only takes terms away. So a repetition without dropout is at least as large as in any pass, and leaving it
    out moves a pass's posterior by no more than that value over the sum of what is left in.
    """

    def __init__(self, circuit: Circuit, dropout: Dropout, log_priors: Tensor) -> None:
        from pcnum.kernels.cpu.dropout import RepetitionKernel

        self.window, self.log_priors = window(torch.float32, HEADROOM), log_priors
        self.kernel = RepetitionKernel(circuit, dropout.rates(circuit), self.window)
        self.block = self.kernel.block

    def log_heads(self, evidence: Evidence, rows: slice, masks: Sequence[Tensor]) -> Tensor:
        """Float64 [passes, rows, heads], under each layer's masks."""
        from pcnum.kernels.cpu.outer import TILE

        kernel, every = self.kernel, torch.arange(rows.stop - rows.start, device="cpu")
        plain, plan = kernel.plan([torch.ones_like(mask[:1]) for mask in masks]), kernel.plan(masks)

        def part(number: int, some: Tensor, passes: Any) -> Tensor:
            return _logarithms(*kernel.repetition(number, evidence, rows.start + some.numpy(), passes), self.window)

        most = torch.cat([self._total(part(number, every, plain)) for number in range(len(kernel.layouts))])
        logs = most.new_full((len(masks[0]), len(every), len(self.log_priors)), -math.inf)
        done = torch.zeros_like(most, dtype=torch.bool)

        def add(number: int, some: Tensor) -> None:
            if len(some):
                logs[:, some] = logs[:, some].logaddexp(part(number, some, plan))
                done[number, some] = True

        for number, behind in enumerate(most.amax(0) - most):  # each row's largest, and runners-up to fill the tile
            add(number, behind.argsort()[: TILE * math.ceil(int((behind == 0).sum()) / TILE)])
        harm, order = (most[:, None] - self._total(logs)).exp().mean(1).masked_fill(done, 0).sort(0)
        negligible = torch.empty_like(done).scatter_(0, order, harm.cumsum(0) <= _NEGLIGIBLE)  # a NaN is not
        for number, needed in enumerate(~(done | negligible)):
            add(number, every[needed])
        return logs

    def _total(self, logs: Tensor) -> Tensor:
        return (logs + self.log_priors).logsumexp(2)


def _logarithms(log_scale: Tensor, mantissas: Tensor, limits: Window) -> Tensor:
    return (mantissas.log() + (log_scale - math.log(limits.top))).mT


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
        """Float64 [passes, rows, heads], under each layer's masks."""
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
