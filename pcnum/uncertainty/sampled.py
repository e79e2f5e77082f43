"""Monte Carlo dropout's arithmetic: the walk with sampled masks, many passes at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import round_to, unit_roundoff
from pcnum.arithmetic.schemes import scale_of
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.uncertainty.masks import Dropout, Factored
from pcnum.uncertainty.scaled import Window, outer_sums, scaled_block, widest, window

HEADROOM = 1  # bit


class Passes(NamedTuple):
    """mantissa * exp(log_scale), [regions, passes, components, batch]. The leaves have one pass, which serves all.

    `lost` is the most that underflow has taken from a mantissa, besides the last flush. It is 0 where that is no more
    than a rounding of each. It and the float64 `log_scale` are shared by a region's components.
    """

    mantissa: Tensor
    log_scale: Tensor
    lost: Tensor


@dataclass(frozen=True)
class Sampled(Factored):
    """NoFlo on masked weights [regions, passes, outputs, inputs], which keeps count of what it flushes."""

    window: Window

    def from_log(self, logs: Tensor, dtype: torch.dtype) -> Passes:
        shift = scale_of(logs.mT, -math.inf, 0).mT
        mantissa = self.window.exp(logs - shift).to(dtype)
        return Passes(mantissa, shift - math.log(self.window.top), torch.zeros_like(shift, dtype=dtype))

    def rescale(self, value: Passes) -> Passes:
        mantissa, log_scale, lost = value
        sure = mantissa.amin(2, keepdim=True) * unit_roundoff(lost.dtype) > lost
        factor = self.window.top / torch.maximum(mantissa.amax(2, keepdim=True), lost)
        lost = (lost * factor).masked_fill_(sure, 0)
        return Passes(self.window.flush(mantissa.mul_(factor)), log_scale - factor.double().log(), lost)

    def product(self, children: Sequence[Passes]) -> Passes:
        return reduce(lambda a, b: self.rescale(self._of_pair(a.mantissa * b.mantissa, a, b)), children)

    def layer_sums(self, stored: Tensor, products: Any) -> Passes:
        partitions = self.partitions(products)
        pieces = zip(stored.chunk(len(partitions), 3), partitions, strict=True)
        sums = [self._partition(weights, factors) for weights, factors in pieces]
        if len(sums) == 1:
            return self.rescale(sums[0])
        mantissas, log_scales, losses = (torch.stack(part) for part in zip(*sums, strict=True))
        shift = log_scales.amax(0)
        factors = (log_scales - shift).exp().to(stored.dtype)
        lost = (losses * factors).amax(0) + stored.shape[3]  # each weight and each factor may have underflowed
        return self.rescale(Passes((mantissas * factors).sum(0), shift, lost))

    def read(self, value: Passes) -> Tensor:
        """The logarithms, with NaN where underflow could have changed one."""
        return (value.mantissa.double().log() + value.log_scale).masked_fill(value.lost > 0, math.nan)

    def _partition(self, weights: Tensor, factors: Sequence[Passes]) -> Passes:
        """Weights add up to at most 1, so they pass on no more than their inputs lost. Each may underflow too."""
        inputs = weights.shape[3]
        if len(factors) == 1:
            (value,) = factors
            return Passes(weights @ value.mantissa, value.log_scale, value.lost + (1 + inputs) * self.window.bottom)
        left, right = reduce(self._outer, factors[:-1]), factors[-1]
        sums = self._of_pair(outer_sums(weights, [(left.mantissa, right.mantissa)]), left, right)
        return sums._replace(lost=sums.lost + inputs)

    def _outer(self, a: Passes, b: Passes) -> Passes:
        return self.rescale(self._of_pair((a.mantissa[:, :, :, None] * b.mantissa[:, :, None]).flatten(2, 3), a, b))

    def _of_pair(self, mantissa: Tensor, a: Passes, b: Passes) -> Passes:
        lost = (a.lost + b.lost + 2 * self.window.bottom) * (2 * self.window.top)
        return Passes(mantissa, a.log_scale + b.log_scale, lost)


class PlainSampler:
    """`Sampled` on one circuit, for one call."""

    def __init__(self, circuit: Circuit, dropout: Dropout, dtype: torch.dtype) -> None:
        self.circuit, self.rates, self.dtype, self.block = circuit, dropout.rates(circuit), dtype, scaled_block(circuit)
        self.arithmetic, self.leaves = Sampled(window(dtype, HEADROOM)), circuit.leaves.weights()
        self.weights = [round_to(layer.weights(), dtype).mT.contiguous() for layer in circuit.layers]

    def start(self, evidence: Evidence, rows: slice | np.ndarray) -> Callable[[Sequence[Tensor]], Tensor]:
        """A function from each layer's masks to these rows' log heads [passes, rows, heads], with NaN in doubt."""
        logs = log_leaves(self.circuit, self.leaves, evidence.codes(rows), self.dtype)
        leaves = self.arithmetic.from_log(logs.mT.contiguous()[:, None], self.dtype)
        size = max(widest(self.circuit) * logs.shape[1], *map(Tensor.numel, self.weights))
        together = block_rows(size, self.circuit.device, 2 * MEDIUM)

        def heads(masks: Sequence[Tensor]) -> Tensor:
            pieces = zip(*(mask.split(together) for mask in masks), strict=True)
            return torch.cat([self._heads(leaves, piece) for piece in pieces])

        return heads

    def _heads(self, leaves: Passes, masks: Sequence[Tensor]) -> Tensor:
        # Where children come from several layers, the walk joins their values, and each needs every pass.
        if any(len(layer.sources) > 1 for layer in self.circuit.layers):
            leaves = Passes(*(part.expand(-1, len(masks[0]), -1, -1) for part in leaves))
        *_, root = walk(self.circuit, self.arithmetic, leaves, map(_masked, self.weights, self.rates, masks))
        return self.arithmetic.read(root)[0].mT


def _masked(weights: Tensor, p: float, mask: Tensor) -> Tensor:
    if not p:
        return weights[:, None].expand(-1, len(mask), -1, -1)
    kept = mask.transpose(0, 1).to(weights.device, weights.dtype, memory_format=torch.contiguous_format)
    return weights[:, None] * kept


class KernelSampler:
    """The same by the kernels, for a circuit that `has_dropout_kernel`."""

    def __init__(self, circuit: Circuit, dropout: Dropout) -> None:
        from pcnum.kernels.cpu.dropout import OuterKernel

        self.window = window(torch.float32, HEADROOM)
        self.kernel = OuterKernel(circuit, dropout.rates(circuit), dropout.masks, self.window)
        self.block = self.kernel.block

    def start(self, evidence: Evidence, rows: slice) -> Callable[[Sequence[Tensor]], Tensor]:
        def heads(masks: Sequence[Tensor]) -> Tensor:
            log_scale, mantissas = self.kernel.samples(evidence, rows, masks)
            return (mantissas.log() + (log_scale - math.log(self.window.top))).mT

        return heads
