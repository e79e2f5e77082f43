"""Monte Carlo dropout: sampled passes, and the posterior that averages them."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import strict
from pcnum.arithmetic.trusted import Rung, climb
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows, require_memory
from pcnum.uncertainty.error_estimate import ErrorEstimate
from pcnum.uncertainty.fast_paths import choose_sampler
from pcnum.uncertainty.masks import Dropout, Passes, working_dtype
from pcnum.uncertainty.posteriors import Posterior, checked_log_priors
from pcnum.uncertainty.samplers import ExtendedSampler, PlainSampler, Sampler


@torch.no_grad()
def dropout_samples(
    circuit: Circuit,
    x: Any,
    p: float = 0.2,
    masks: str = "edge",
    passes: int = 100,
    *,
    root: bool = True,
    seed: int = 0,
    shared: bool = True,
    stratified: bool = False,
    dtype: torch.dtype = torch.float64,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> Tensor:
    """The log heads in each pass of Monte Carlo dropout, to within 1e-4 nats or 1e-6 of their size.

    Args:
        circuit, x, p, masks: As in `dropout_moments`.
        passes: How many sets of masks to draw.
        root: With False, the last layer drops nothing.
        seed: It alone decides the masks, whatever the dtype, device and path.
        shared: Whether all inputs get the same masks. Masks of its own for each input take far longer.
        stratified: With True, the passes come in rounds of ⌊1 / p⌋, in which nothing is dropped twice. Each pass is
            still ordinary dropout, but they are not independent, and their average settles sooner.
        dtype, observed, device: As in `dropout_moments`.
        path: "plain", "fast" or "auto". The fast path is for a RAT-SPN in float32 on the CPU, with shared masks.

    Returns:
        Float64 [passes, batch, heads]. A head that loses every path is -inf.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> pcnum.dropout_samples(circuit, [[1]], p=0.5, passes=20).exp().round(decimals=4).unique().tolist()
        [0.0, 0.75]
    """
    evidence, circuit = Evidence(circuit, x, observed), circuit.on(device)
    run = _MonteCarlo(circuit, evidence, Passes(Dropout(p, masks, root), passes, seed, shared, stratified), dtype, path)
    shape = (run.passes.count, len(evidence), circuit.heads)
    require_memory(8 * math.prod(shape), f"keeping {passes:,} passes of {len(evidence):,} inputs", circuit.device)
    heads = torch.empty(shape, dtype=torch.float64, device=circuit.device)
    with strict(circuit.device):
        for some, rows, values in run.blocks():
            heads[some, rows] = values
    return heads


@torch.no_grad()
def monte_carlo_posterior(
    circuit: Circuit,
    x: Any,
    p: float = 0.2,
    masks: str = "edge",
    passes: int = 100,
    *,
    priors: Any = None,
    root: bool = True,
    seed: int = 0,
    shared: bool = True,
    stratified: bool = False,
    dtype: torch.dtype = torch.float64,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> Posterior:
    """The mean and variance of the posterior over the passes of `dropout_samples`, which are not kept.

    Args:
        circuit, x, p, masks, passes: As in `dropout_samples`.
        priors: A weight for each class, by default equal.
        stratified: As in `dropout_samples`. It has the same limit, and needs fewer passes; take a multiple of ⌊1 / p⌋.
            With node masks it also has a faster kernel.
        root, seed, shared, dtype, observed, device, path: As in `dropout_samples`.

    Returns:
        A `Posterior`, whose `undefined` counts the passes that dropped every head.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.9, 0.1], [0.3, 0.7]]], [([[0]], [np.eye(2)])])
        >>> pcnum.monte_carlo_posterior(circuit, [[0]], p=0.2, passes=5000).mean.round(decimals=1).tolist()
        [[0.7, 0.3]]
        >>> pcnum.monte_carlo_posterior(circuit, [[0]], passes=2000, stratified=True).mean.round(decimals=1).tolist()
        [[0.7, 0.3]]
    """
    evidence, circuit = Evidence(circuit, x, observed), circuit.on(device)
    prior = checked_log_priors(priors, circuit.heads).to(circuit.device)
    settings = Passes(Dropout(p, masks, root), passes, seed, shared, stratified)
    run = _MonteCarlo(circuit, evidence, settings, dtype, path, prior)
    mean, squares = (prior.new_zeros(len(evidence), circuit.heads) for _ in range(2))
    defined = prior.new_zeros(len(evidence), 1)
    with strict(circuit.device):
        for _, rows, heads in run.blocks():
            values = heads.softmax(2)
            # Welford's update, a block at a time. A pass that drops every head has NaN here, and counts for nothing.
            offsets = (values - mean[rows]).nan_to_num_(0)
            defined[rows] += (~values[..., :1].isnan()).sum(0)
            mean[rows] += (offsets.sum(0) / defined[rows]).nan_to_num_(0)
            squares[rows] += (offsets * (values - mean[rows])).nansum(0)
    never = (defined == 0).nonzero()
    if len(never):
        raise ValueError(
            f"x[{int(never[0, 0])}] has probability 0 in every class in all {passes:,} passes, so it has no posterior; "
            "try more passes, a smaller p or root=False"
        )
    return Posterior(mean / mean.sum(1, keepdim=True), squares / defined, passes - defined[:, 0].long())


def dropout_posterior(
    circuit: Circuit,
    x: Any,
    p: float = 0.2,
    masks: str = "edge",
    *,
    passes: int = 60,  # whole rounds at most rates, and as near to the limit as 100 ordinary ones in tdi-passes
    priors: Any = None,
    root: bool = True,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> Posterior:
    """The posterior under dropout, by the estimator that we recommend: stratified passes of Monte Carlo dropout.

    It approximates nothing. A posterior from the heads' moments does, and is often no nearer to the limit than the
    plain one, because their Var / mean² is far above 1.

    Args:
        circuit, x, p, masks: As in `dropout_moments`.
        passes: How many passes to average. The noise falls with the square root of their number.
        priors, root, seed, dtype, observed, device, path: As in `monte_carlo_posterior`.

    Returns:
        A `Posterior`, whose mean is always a distribution.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.9, 0.1], [0.3, 0.7]]], [([[0]], [[[0.9, 0.1], [0.1, 0.9]]])])
        >>> pcnum.dropout_posterior(circuit, [[0]], p=0.2).mean.round(decimals=1).tolist()
        [[0.6, 0.4]]
    """
    place: dict[str, Any] = {"dtype": dtype, "observed": observed, "device": device, "path": path}
    return monte_carlo_posterior(
        circuit, x, p, masks, passes, priors=priors, root=root, seed=seed, stratified=True, **place
    )


class _MonteCarlo:
    """One call's passes. What a sampler leaves in doubt climbs the ladder under the same masks.

    With `log_priors` [heads], it gives the log heads plus those, less a constant for each pass and row.
    """

    def __init__(
        self,
        circuit: Circuit,
        evidence: Evidence,
        passes: Passes,
        dtype: torch.dtype,
        path: str,
        log_priors: Tensor | None = None,
    ) -> None:
        self.circuit, self.evidence, self.passes, self.log_priors = circuit, evidence, passes, log_priors
        dtype = working_dtype(dtype)
        circuit.check_parameters()
        size = 40 * sum(table.logits.numel() for table in circuit.tables)  # bytes: the copies that one pass makes
        require_memory(size, "masking this circuit's weights", circuit.device)
        self.estimate = ErrorEstimate(circuit)
        self.dtype = self.estimate.first_dtype(dtype)
        self.kernel = choose_sampler(circuit, passes, dtype, path, log_priors)
        # Each block of passes climbs the ladder anew, and making a sampler converts all the weights.
        self.plain = cache(partial(PlainSampler, circuit, passes.dropout))
        self.extended = cache(partial(ExtendedSampler, circuit, log_priors))

    def blocks(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield some passes, some rows, and their float64 log heads [passes, rows, heads], until all are done."""
        sampler = self.kernel or self.plain(self.dtype)
        # Shared masks start again from the seed for each block of rows, so that they need not be kept.
        for rows in self.evidence.slices(sampler.block if self.passes.shared else 1):
            most = block_rows((rows.stop - rows.start) * self.circuit.heads, room=2 * MEDIUM)
            for some, masks in self.passes.masks(self.circuit, rows.start, most):
                yield some, rows, self._log_heads(np.arange(rows.start, rows.stop), masks)

    def _log_heads(self, rows: np.ndarray, masks: Sequence[Tensor]) -> Tensor:
        """Float64 [passes, rows, heads]. A row climbs while any pass of it is in doubt, and takes only those along."""
        device = self.circuit.device
        in_doubt = torch.ones(len(masks[0]), len(rows), dtype=torch.bool, device=device)
        logs = torch.empty(*in_doubt.shape, self.circuit.heads, dtype=torch.float64, device=device)

        def answer(sampler: Sampler, dtype: torch.dtype, some: np.ndarray) -> np.ndarray:
            nonlocal logs, in_doubt
            if len(some) == len(rows) and in_doubt.all():  # the usual case, where indexing would only copy
                logs, in_doubt = self._sample(sampler, dtype, rows, masks)
            else:
                passes = in_doubt[:, some].any(1).nonzero()
                found, doubt = self._sample(sampler, dtype, rows[some], [mask[passes[:, 0].cpu()] for mask in masks])
                places = passes, torch.as_tensor(some, device=device)
                logs[places] = torch.where(in_doubt[places][..., None], found, logs[places])
                in_doubt[places] &= doubt
            return ~in_doubt.any(0).cpu().numpy()[some]

        def rung(sampler: Sampler, dtype: torch.dtype) -> Rung:
            return Rung(sampler.block, partial(answer, sampler, dtype))

        def scaled(dtype: torch.dtype) -> Rung | None:
            if self.kernel and dtype == torch.float32:  # the kernel's twin would doubt the same passes
                return None
            return rung(self.plain(dtype), dtype)

        kernel = rung(self.kernel, torch.float32) if self.kernel else None
        climb(len(rows), self.dtype, scaled, lambda dtype: rung(self.extended(), dtype), kernel)
        return logs

    def _sample(
        self, sampler: Sampler, dtype: torch.dtype, rows: np.ndarray, masks: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """One sampler's log heads with the priors, and which of them [passes, rows] are in doubt."""
        logs = sampler.log_heads(self.evidence, rows, masks)
        if isinstance(sampler, ExtendedSampler):  # it takes the priors in before it rounds to logarithms
            return logs, torch.zeros_like(logs[..., 0], dtype=torch.bool)
        in_doubt = self.estimate.in_doubt(logs, self.estimate.error(dtype))
        if self.log_priors is not None:
            logs += self.log_priors
        return logs, in_doubt
