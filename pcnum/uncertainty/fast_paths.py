"""The one place that picks a fast path for dropout, and the kernels' results in the plain paths' terms.

Numba is imported only once a kernel is picked.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.paths import Task, choose_kernel
from pcnum.arithmetic.trusted import Tolerance, row_blocks
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.kernels import is_tree_of_pairs
from pcnum.uncertainty import fast_variances, samplers
from pcnum.uncertainty.error_estimate import ErrorEstimate
from pcnum.uncertainty.fast_variances import LinearMoments, ScaledMoments
from pcnum.uncertainty.mantissas import Window, window
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.samplers import Sampler
from pcnum.uncertainty.treatments import Ignored, LeafPrior, Moments, Treatment

_NEGLIGIBLE = Tolerance.nats / 2  # of a probability; rounding has the other half


def choose_moments(
    circuit: Circuit, treatment: Treatment, prior: LeafPrior, dtype: torch.dtype, path: str
) -> "KernelMoments | LinearMoments | None":
    """The fast path to the moments, if `path` allows it and there is one."""
    dropout = treatment.dropout
    serves = isinstance(treatment, Ignored) and dropout.p > 0 and is_tree_of_pairs(circuit)
    obstacle = None if serves else "the fast path is for a RAT-SPN with covariance='ignored' and p > 0"
    kernel = choose_kernel(Task.DROPOUT, circuit, None, dtype, path, obstacle=obstacle, optional=serves)
    if kernel and not prior.table.any():
        return KernelMoments(circuit, dropout)
    return LinearMoments(circuit, dropout, prior, dtype) if serves and path != "plain" else None


def choose_sampler(
    circuit: Circuit,
    dropout: Dropout,
    dtype: torch.dtype,
    path: str,
    *,
    shared: bool,
    stratified: bool,
    log_priors: Tensor | None,
) -> Sampler | None:
    """The kernel for the passes, if `path` allows it and there is one. With `log_priors`, they are for a posterior."""
    obstacle = None if shared else "the fast path is for a RAT-SPN in float32 on the CPU, with shared masks"
    if not choose_kernel(Task.DROPOUT, circuit, None, dtype, path, obstacle=obstacle):
        return None
    if ErrorEstimate(circuit).first_dtype(dtype) != dtype:  # the kernel would be sure of no row
        return None
    mixes_below_root = any(layer.child_regions[0].size > 2 for layer in circuit.layers[:-1])
    if stratified and dropout.masks == "node" and log_priors is not None and not mixes_below_root:
        return RepetitionSampler(circuit, dropout, log_priors)
    return KernelSampler(circuit, dropout)


@torch.no_grad()
def fast_heads(circuit: Circuit, evidence: Evidence) -> tuple[Tensor, Tensor]:
    """For `Task.DEFAULT_QUERY`: a RAT-SPN's heads in float32, as one pass of the kernel that drops nothing."""
    circuit.check_parameters()
    sampler, estimate = KernelSampler(circuit, Dropout(0, "node", False)), ErrorEstimate(circuit)
    masks = [torch.ones(1, *layer.logits.shape[:2], dtype=torch.bool, device="cpu") for layer in circuit.layers]
    log_p = torch.empty(len(evidence), circuit.heads, dtype=torch.float64, device="cpu")
    for rows in row_blocks(np.arange(len(evidence)), sampler.block):
        log_p[rows] = sampler.log_heads(evidence, rows, masks)[0]
    return log_p, (estimate.error(torch.float32) + estimate.of_size(log_p))[:, None]


class KernelMoments:
    """What `LinearMoments` gives, by the kernel."""

    def __init__(self, circuit: Circuit, dropout: Dropout) -> None:
        from pcnum.kernels.cpu.dropout import OuterKernel

        self.window = window(torch.float32, fast_variances.HEADROOM)
        self.kernel = OuterKernel(circuit, dropout.rates(circuit), dropout.masks, self.window)
        self.block = self.kernel.block

    def root(self, evidence: Evidence, rows: np.ndarray) -> Moments:
        log_scale, values = self.kernel.moments(evidence, rows)
        mean, square, variance = values[:, None].chunk(3, 2)
        return fast_variances.read(ScaledMoments(mean, square, variance, log_scale[:, None]), self.window)


class KernelSampler:
    """What `PlainSampler` gives, by the kernel."""

    def __init__(self, circuit: Circuit, dropout: Dropout) -> None:
        from pcnum.kernels.cpu.dropout import OuterKernel

        self.window = window(torch.float32, samplers.HEADROOM)
        self.kernel = OuterKernel(circuit, dropout.rates(circuit), dropout.masks, self.window)
        self.block = self.kernel.block

    def log_heads(self, evidence: Evidence, rows: np.ndarray, masks: Sequence[Tensor]) -> Tensor:
        return _logarithms(*self.kernel.samples(evidence, rows, masks), self.window)


class RepetitionSampler:
    """The same for a posterior under node masks, but for the repetitions that cannot move it by `_NEGLIGIBLE`.

    Dropout only takes terms away. So a repetition without dropout is at least as large as in any pass, and leaving it
    out moves a pass's posterior by no more than that value over the sum of what is left in.
    """

    def __init__(self, circuit: Circuit, dropout: Dropout, log_priors: Tensor) -> None:
        from pcnum.kernels.cpu.dropout import RepetitionKernel

        self.window, self.log_priors = window(torch.float32, samplers.HEADROOM), log_priors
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
