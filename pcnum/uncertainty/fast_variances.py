"""A fast copy of `Ignored` for RAT-SPNs: two matrix products a layer, on the means and the variances themselves.

It takes no logarithm, so its range is limited. Where a result might be off by more than rounding, it gives NaN, and
the caller takes `Ignored` for that input. It serves float64 and GPUs, and is the twin of the kernel for moments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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
from pcnum.uncertainty.mantissas import Window, outer_sums, rows_per_block, window
from pcnum.uncertainty.masks import Dropout, FactoredProducts
from pcnum.uncertainty.treatments import LeafPrior, Moments

HEADROOM = 12  # bits, for variances that exceed the largest squared mean


class ScaledMoments(NamedTuple):
    """[regions, 1, components, batch], in units that make the largest mean and the largest square `Window.top`.

    The `log_scale` is float64, and shared by a region's components.
    """

    mean: Tensor
    square: Tensor
    variance: Tensor
    log_scale: Tensor


class LinearWeights(NamedTuple):
    """One layer's weights [regions, 1, outputs, inputs], their squares, and its rate of dropout."""

    weights: Tensor
    squares: Tensor
    p: float


class LinearMoments:
    """`FastVariances` on one circuit, for one call."""

    def __init__(self, circuit: Circuit, dropout: Dropout, prior: LeafPrior, dtype: torch.dtype) -> None:
        self.circuit, self.prior, self.dtype, self.block = circuit, prior, dtype, rows_per_block(circuit)
        self.arithmetic, self.leaves = FastVariances(window(dtype, HEADROOM)), circuit.leaves.weights()
        weights = [round_to(layer.weights(), dtype).mT.contiguous()[:, None] for layer in circuit.layers]
        layers = zip(weights, dropout.rates(circuit), strict=True)
        self.stored = [LinearWeights(table, table.square(), p) for table, p in layers]

    def root(self, evidence: Evidence, rows: np.ndarray) -> Moments:
        """The heads' moments, as `Ignored` gives them, with NaN for the mean of a row in doubt."""
        codes = evidence.codes(rows)
        logs, spread = log_leaves(self.circuit, self.leaves, codes, self.dtype), self.prior.spread(codes)
        relative = None if spread is None else spread.mT[:, None].expm1()
        leaves = self.arithmetic.from_log(logs.mT[:, None], relative, self.dtype)
        *_, root = walk(self.circuit, self.arithmetic, leaves, self.stored)
        return read(root, self.arithmetic.window)


def read(root: ScaledMoments, limits: Window) -> Moments:
    """The same moments as logarithms. A mean or a variance that was flushed puts its input in doubt."""
    log_mean = (root.mean.double() / limits.top).log() + root.log_scale
    relative = root.variance.double() / root.square
    log_mean.masked_fill_(~(relative.log() + log_mean).isfinite(), math.nan)
    return Moments(log_mean[:, 0].mT, relative[:, 0].mT.log1p()[..., None])


@dataclass(frozen=True)
class FastVariances(FactoredProducts):
    """E[S] = q W E[N] and Var[S] = q W² (Var[N] + p E[N]²), where Var[N] = Var[l] E[r²] + E[l]² Var[r] for N = l r."""

    window: Window

    def from_log(self, logs: Tensor, relative: Tensor | None, dtype: torch.dtype) -> ScaledMoments:
        """Without a `relative` variance, the value has no variances at all."""
        shift = scale_of(logs.mT, -math.inf, 0).mT
        logs = logs - shift
        variance = logs[:, :, :0] if relative is None else self.window.exp(2 * logs + relative.log())
        mean = self.window.exp(logs).to(dtype)
        square = self.window.flush(mean * (1 / self.window.top) * mean)
        return ScaledMoments(mean, square, variance.to(dtype), shift)

    def product(self, children: Sequence[ScaledMoments]) -> ScaledMoments:
        raise ValueError("there is no fast path for elementwise products")

    def layer_sums(self, stored: LinearWeights, products: Any) -> ScaledMoments:
        count, q, top = len(products), 1 - stored.p, self.window.top
        pieces = zip(stored.weights.chunk(count, 3), stored.squares.chunk(count, 3), products, strict=True)
        sums = [self._partition(LinearWeights(weights, squares, stored.p), *pair) for weights, squares, pair in pieces]
        if count > 1:
            return self._mix(q, *map(torch.stack, zip(*sums, strict=True)))
        means, variances, floor, log_scale = sums[0]
        sure = torch.minimum(means.amin(2, keepdim=True), variances.amin(2, keepdim=True)) >= floor
        largest = means.amax(2, keepdim=True)
        factor, ratio = top / largest, largest / top**2
        # Dividing by `top` before the second factor keeps the square within the window.
        square = means.mul_(factor) * (1 / top) * means
        variance = variances.mul_(factor / q).div_(ratio)
        log_scale = torch.where(sure, log_scale + (ratio.double() * q).log(), math.nan)
        flush = self.window.flush
        return ScaledMoments(flush(means), flush(square), flush(variance), log_scale)

    def _partition(
        self, stored: LinearWeights, left: ScaledMoments, right: ScaledMoments
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The sums of means and of variances, the least at which they are sure, and their scale."""
        terms, ceiling = [(left.square, right.square * stored.p)], torch.full_like(left.mean[:, :, :1], self.window.top)
        if left.variance.numel():
            terms = [(left.square, terms[0][1].add_(right.variance)), (left.variance, right.variance + right.square)]
            ceiling += torch.maximum(left.variance.amax(2, keepdim=True), right.variance.amax(2, keepdim=True))
        # Each factor has lost at most `bottom`, and each squared weight at most bottom², the smallest normal number.
        lost = ceiling.mul_(self.window.bottom)
        floor = lost * (6 + stored.weights.shape[3] * lost) / unit_roundoff(lost.dtype)
        means = outer_sums(stored.weights, [(left.mean, right.mean)])
        return means, outer_sums(stored.squares, terms), floor, left.log_scale + right.log_scale

    def _mix(self, q: float, means: Tensor, variances: Tensor, floors: Tensor, log_scales: Tensor) -> ScaledMoments:
        """The sum over partitions, which lie along the first axis."""
        shift, unit = log_scales.amax(0), self.window.top**-2
        offsets = log_scales - shift

        def total(values: Tensor, power: int) -> Tensor:
            return ((values.double() * unit).log() + power * offsets).logsumexp(0)

        mean, variance = total(means, 1), total(variances, 2)
        sure = ((mean >= total(floors, 1)) & (variance >= total(floors, 2))).all(2, keepdim=True)
        value = self.from_log(mean, (variance - 2 * mean).exp() / q, means.dtype)
        return value._replace(log_scale=torch.where(sure, value.log_scale + math.log(q) + shift, math.nan))
