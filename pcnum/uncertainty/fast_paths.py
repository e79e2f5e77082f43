"""Dropout's fast paths for a RAT-SPN, and the one place that picks them.

Numba is imported only once a kernel is picked.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.paths import Task, choose_kernel
from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import round_to, unit_roundoff
from pcnum.arithmetic.schemes import scale_of
from pcnum.arithmetic.trusted import Tolerance, row_blocks
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.kernels import is_tree_of_pairs
from pcnum.uncertainty.error_estimate import ErrorEstimate
from pcnum.uncertainty.masks import Dropout, FactoredProducts, Passes
from pcnum.uncertainty.samplers import HEADROOM, Sampler, Window, outer_sums, rows_per_block, window
from pcnum.uncertainty.treatments import Ignored, LeafPrior, Moments, Treatment

_VARIANCES_HEADROOM = 12  # bits, for variances that exceed the largest squared mean
_NEGLIGIBLE = Tolerance.nats / 2  # of a probability; rounding has the other half


def choose_moments(
    circuit: Circuit, treatment: Treatment, prior: LeafPrior, dtype: torch.dtype, path: str
) -> "ByKernel | LinearMoments | None":
    """The fast path to the moments, if `path` allows it and there is one."""
    dropout = treatment.dropout
    serves = isinstance(treatment, Ignored) and dropout.p > 0 and is_tree_of_pairs(circuit)
    obstacle = None if serves else "the fast path is for a RAT-SPN with covariance='ignored' and p > 0"
    kernel = choose_kernel(Task.DROPOUT, circuit, None, dtype, path, obstacle=obstacle, optional=serves)
    if kernel and not prior.table.any():
        return ByKernel(circuit, dropout, _VARIANCES_HEADROOM)
    return LinearMoments(circuit, dropout, prior, dtype) if serves and path != "plain" else None


def choose_sampler(
    circuit: Circuit, passes: Passes, dtype: torch.dtype, path: str, log_priors: Tensor | None
) -> Sampler | None:
    """The kernel for the passes, if `path` allows it and there is one. With `log_priors`, they are for a posterior."""
    obstacle = None if passes.shared else "the fast path is for a RAT-SPN in float32 on the CPU, with shared masks"
    if not choose_kernel(Task.DROPOUT, circuit, None, dtype, path, obstacle=obstacle):
        return None
    if ErrorEstimate(circuit).first_dtype(dtype) != dtype:  # the kernel would be sure of no row
        return None
    mixes_below_root = any(layer.child_regions[0].size > 2 for layer in circuit.layers[:-1])
    if passes.stratified and passes.dropout.masks == "node" and log_priors is not None and not mixes_below_root:
        return RepetitionSampler(circuit, passes.dropout, log_priors)
    return ByKernel(circuit, passes.dropout, HEADROOM)


@torch.no_grad()
def fast_heads(circuit: Circuit, evidence: Evidence) -> tuple[Tensor, Tensor]:
    """For `Task.DEFAULT_QUERY`: a RAT-SPN's heads in float32, as one pass of the kernel that drops nothing."""
    circuit.check_parameters()
    sampler, estimate = ByKernel(circuit, Dropout(0, "node", False), HEADROOM), ErrorEstimate(circuit)
    masks = [torch.ones(1, *layer.logits.shape[:2], dtype=torch.bool, device="cpu") for layer in circuit.layers]
    log_p = torch.empty(len(evidence), circuit.heads, dtype=torch.float64, device="cpu")
    for rows in row_blocks(np.arange(len(evidence)), sampler.block):
        log_p[rows] = sampler.log_heads(evidence, rows, masks)[0]
    return log_p, (estimate.error(torch.float32) + estimate.of_size(log_p))[:, None]


class ByKernel:
    """What `LinearMoments` and `PlainSampler` give, by the kernel. Each of the two has its own `headroom`."""

    def __init__(self, circuit: Circuit, dropout: Dropout, headroom: int) -> None:
        from pcnum.kernels.cpu.dropout import OuterKernel

        self.window = window(torch.float32, headroom)
        self.kernel = OuterKernel(circuit, dropout.rates(circuit), dropout.masks, self.window)
        self.block = self.kernel.block

    def root(self, evidence: Evidence, rows: np.ndarray) -> Moments:
        log_scale, values = self.kernel.moments(evidence, rows)
        mean, square, variance = values[:, None].chunk(3, 2)
        return ScaledMoments(mean, square, variance, log_scale[:, None]).read(self.window)

    def log_heads(self, evidence: Evidence, rows: np.ndarray, masks: Sequence[Tensor]) -> Tensor:
        return _logarithms(*self.kernel.samples(evidence, rows, masks), self.window)


class RepetitionSampler:
    """The passes for a posterior under node masks, but for the repetitions that cannot move it by `_NEGLIGIBLE`.

    Dropout only takes terms away. So a repetition without dropout is at least as large as in any pass, and leaving it
    out moves a pass's posterior by no more than that value over the sum of what is left in.
    """

    def __init__(self, circuit: Circuit, dropout: Dropout, log_priors: Tensor) -> None:
        from pcnum.kernels.cpu.dropout import RepetitionKernel

        self.window, self.log_priors = window(torch.float32, HEADROOM), log_priors
        self.kernel = RepetitionKernel(circuit, dropout.rates(circuit), self.window)
        self.block = self.kernel.block

    def log_heads(self, evidence: Evidence, rows: np.ndarray, masks: Sequence[Tensor]) -> Tensor:
        from pcnum.kernels.cpu.dropout import TILE

        kernel, every = self.kernel, torch.arange(len(rows), device="cpu")
        plain, plan = kernel.plan([torch.ones_like(mask[:1]) for mask in masks]), kernel.plan(masks)

        def part(number: int, some: Tensor, passes: Any) -> Tensor:
            return _logarithms(*kernel.repetition(number, evidence, rows[some.numpy()], passes), self.window)

        # [repetitions, rows]: the most that each repetition can add to a pass's total.
        most = torch.cat([self._total(part(number, every, plain)) for number in range(len(kernel.layouts))])
        logs = most.new_full((len(masks[0]), len(every), len(self.log_priors)), -math.inf)
        done = torch.zeros_like(most, dtype=torch.bool)

        def add(number: int, some: Tensor) -> None:
            if len(some):
                logs[:, some] = logs[:, some].logaddexp(part(number, some, plan))
                done[number, some] = True

        for number, behind in enumerate(most.amax(0) - most):  # each row's largest, and runners-up to fill the tile
            add(number, behind.argsort()[: TILE * math.ceil(int((behind == 0).sum()) / TILE)])
        # The least harmful are left out, as long as their harms add up to a negligible amount.
        harm, order = (most[:, None] - self._total(logs)).exp().mean(1).masked_fill(done, 0).sort(0)
        negligible = torch.empty_like(done).scatter_(0, order, harm.cumsum(0) <= _NEGLIGIBLE)  # a NaN is not
        for number, needed in enumerate(~(done | negligible)):
            add(number, every[needed])
        return logs

    def _total(self, logs: Tensor) -> Tensor:
        return (logs + self.log_priors).logsumexp(2)


def _logarithms(log_scale: Tensor, mantissas: Tensor, limits: Window) -> Tensor:
    return (mantissas.log() + (log_scale - math.log(limits.top))).mT


class ScaledMoments(NamedTuple):
    """[regions, 1, components, batch], in units that make the largest mean and the largest square `Window.top`.

    The `log_scale` is float64, and shared by a region's components.
    """

    mean: Tensor
    square: Tensor
    variance: Tensor
    log_scale: Tensor

    def read(self, limits: Window) -> Moments:
        """The same moments as logarithms. A mean or a variance that was flushed puts its input in doubt."""
        log_mean = (self.mean.double() / limits.top).log() + self.log_scale
        relative = self.variance.double() / self.square
        log_mean.masked_fill_(~(relative.log() + log_mean).isfinite(), math.nan)
        return Moments(log_mean[:, 0].mT, relative[:, 0].mT.log1p()[..., None])


class LinearMoments(FactoredProducts):
    """A fast copy of `Ignored` for float64 and GPUs, and the kernel's twin: two matrix products a layer.

    E[S] = q W E[N] and Var[S] = q W² (Var[N] + p E[N]²), where Var[N] = Var[l] E[r²] + E[l]² Var[r] for N = l r.
    It takes no logarithm, so its range is limited. Where a result might be off by more than rounding, it gives NaN.
    """

    def __init__(self, circuit: Circuit, dropout: Dropout, prior: LeafPrior, dtype: torch.dtype) -> None:
        self.circuit, self.prior, self.dtype, self.block = circuit, prior, dtype, rows_per_block(circuit)
        self.window, self.leaves = window(dtype, _VARIANCES_HEADROOM), circuit.leaves.weights()
        weights = [round_to(layer.weights(), dtype).mT.contiguous()[:, None] for layer in circuit.layers]
        self.stored = [(table, table.square(), p) for table, p in zip(weights, dropout.rates(circuit), strict=True)]

    def root(self, evidence: Evidence, rows: np.ndarray) -> Moments:
        """The heads' moments, as `Ignored` gives them, with NaN for the mean of a row in doubt."""
        codes = evidence.codes(rows)
        logs, spread = log_leaves(self.circuit, self.leaves, codes, self.dtype), self.prior.spread(codes)
        leaves = self.from_log(logs.mT[:, None], None if spread is None else spread.mT[:, None].expm1())
        *_, root = walk(self.circuit, self, leaves, self.stored)
        return root.read(self.window)

    def from_log(self, logs: Tensor, relative: Tensor | None) -> ScaledMoments:
        """Without a `relative` variance, the value has no variances at all."""
        shift = scale_of(logs.mT, -math.inf, 0).mT
        logs = logs - shift
        variance = logs[:, :, :0] if relative is None else self.window.exp(2 * logs + relative.log())
        mean = self.window.exp(logs).to(self.dtype)
        square = self.window.flush(mean * (1 / self.window.top) * mean)
        return ScaledMoments(mean, square, variance.to(self.dtype), shift)

    def product(self, children: Sequence[ScaledMoments]) -> ScaledMoments:
        raise ValueError("there is no fast path for elementwise products")

    def layer_sums(self, stored: tuple[Tensor, Tensor, float], products: Any) -> ScaledMoments:
        (weights, squares, p), count, top = stored, len(products), self.window.top
        pieces, q = zip(weights.chunk(count, 3), squares.chunk(count, 3), products, strict=True), 1 - p
        sums = [self._partition(piece, squared, p, *pair) for piece, squared, pair in pieces]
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
        self, weights: Tensor, squares: Tensor, p: float, left: ScaledMoments, right: ScaledMoments
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The sums of means and of variances, the least at which they are sure, and their scale."""
        terms, ceiling = [(left.square, right.square * p)], torch.full_like(left.mean[:, :, :1], self.window.top)
        if left.variance.numel():
            terms = [(left.square, terms[0][1].add_(right.variance)), (left.variance, right.variance + right.square)]
            ceiling += torch.maximum(left.variance.amax(2, keepdim=True), right.variance.amax(2, keepdim=True))
        # Each factor has lost at most `bottom`, and each squared weight at most bottom², the smallest normal number.
        lost = ceiling.mul_(self.window.bottom)
        floor = lost * (6 + weights.shape[3] * lost) / unit_roundoff(lost.dtype)
        means = outer_sums(weights, [(left.mean, right.mean)])
        return means, outer_sums(squares, terms), floor, left.log_scale + right.log_scale

    def _mix(self, q: float, means: Tensor, variances: Tensor, floors: Tensor, log_scales: Tensor) -> ScaledMoments:
        """The sum over partitions, which lie along the first axis."""
        shift, unit = log_scales.amax(0), self.window.top**-2
        offsets = log_scales - shift

        def total(values: Tensor, power: int) -> Tensor:
            return ((values.double() * unit).log() + power * offsets).logsumexp(0)

        mean, variance = total(means, 1), total(variances, 2)
        sure = ((mean >= total(floors, 1)) & (variance >= total(floors, 2))).all(2, keepdim=True)
        value = self.from_log(mean, (variance - 2 * mean).exp() / q)
        return value._replace(log_scale=torch.where(sure, value.log_scale + math.log(q) + shift, math.nan))
