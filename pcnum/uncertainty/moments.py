"""Tractable Dropout Inference: the moments of a circuit's heads under dropout, in one pass."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, ExtendedRange, log_ratio
from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import strict
from pcnum.arithmetic.trusted import Rung, climb
from pcnum.arithmetic.walk import join
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows, one_of, require_memory
from pcnum.uncertainty import taylor
from pcnum.uncertainty.error_estimate import ErrorEstimate
from pcnum.uncertainty.fast_paths import choose_moments
from pcnum.uncertainty.masks import Dropout, working_dtype
from pcnum.uncertainty.treatments import TREATMENTS, Exact, ExtendedTreatment, LeafPrior, Moments, Treatment

_BLOCKS_PER_GROUP = 16  # the leaves and the error estimate of so many blocks are computed together
_EXTENDED_WORDS = 8  # a mantissa, and the digits of its exponent at an input of 1e30


@dataclass(frozen=True, eq=False)
class DropoutMoments:
    """The moments of a circuit's heads under dropout, as float64 tensors.

    Args:
        log_mean: The logarithm of each head's mean, [batch, heads].
        log1p_relative_covariance: log(1 + R), where R = Cov / (mean meanᵀ), [batch, heads, heads].
        log_ratios: log(mean[a] / mean[b]), [batch, heads, heads]. It is there if some input lies so far out that
            `log_mean` may have lost the heads' differences, and then the posteriors take them from it.
        rounding_errors: The typical rounding error of each input's logarithms, [batch]. `taylor_posterior` magnifies
            it by R, and refuses an input for which that could matter.

    Example:
        >>> moments = pcnum.DropoutMoments(torch.zeros(1, 2), torch.eye(2).log1p()[None])
        >>> moments.relative_covariance.round().tolist()
        [[[1.0, 0.0], [0.0, 1.0]]]
    """

    log_mean: Tensor
    log1p_relative_covariance: Tensor
    log_ratios: Tensor | None = field(default=None, kw_only=True)
    rounding_errors: Tensor | None = field(default=None, kw_only=True)

    @property
    def relative_covariance(self) -> Tensor:
        """R itself, which is infinite past 1e308."""
        return self.log1p_relative_covariance.expm1()


@torch.no_grad()
def dropout_moments(
    circuit: Circuit,
    x: Any,
    p: float = 0.2,
    masks: str = "edge",
    covariance: str = "exact",
    dtype: torch.dtype = torch.float64,
    *,
    root: bool = True,
    observed: Any = None,
    relative_leaf_variance: Any = 0.0,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> DropoutMoments:
    """The mean and covariance of the heads under dropout, in one pass and without gradients.

    Every logarithm is within 1e-4 or 1e-6 of its size, in either dtype: a row in doubt is computed again more safely.

    Args:
        circuit: The circuit.
        x: Its inputs, as in `log_likelihood`.
        p: The probability of a drop, in [0, 1).
        masks: "edge" drops each edge. "node" drops a product for all the sums of its region.
        covariance: "exact", "ignored", or the Cauchy-Schwarz bound "lower" or "upper". "exact" needs regions that
            form a tree. "ignored" is a tighter lower bound than "lower", which is refused where huge variances cancel.
        dtype: float32 or float64, the format to try first. The lower bound is always computed in float64.
        root: With False, the last layer drops nothing.
        observed: As in `log_likelihood`. A leaf whose variables are all False is exactly 1.
        relative_leaf_variance: A prior Var / mean² on the leaves: one number, or [regions, components].
        device: Where to compute; by default where the circuit is.
        path: "plain", "fast" or "auto". The fast path is for a RAT-SPN with covariance="ignored".

    Returns:
        A `DropoutMoments`.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> moments = pcnum.dropout_moments(circuit, [[1]], p=0.2)
        >>> round(moments.log_mean.exp().item(), 4), round(moments.relative_covariance.item(), 4)
        (0.6, 0.25)
    """
    evidence, dropout = Evidence(circuit, x, observed), Dropout(p, masks, root)
    treatment, dtype = TREATMENTS[one_of("covariance", covariance, TREATMENTS)](dropout), working_dtype(dtype)
    circuit = circuit.on(device)
    circuit.check_parameters()
    if covariance == "lower":  # a difference of large numbers, whose cancellation no count of roundings shows
        dtype = torch.float64
    run = _OnePass(circuit, evidence, treatment, LeafPrior(circuit, relative_leaf_variance))
    dtype = run.estimate.first_dtype(dtype)
    with strict(circuit.device):
        climb(len(evidence), dtype, run.plain, run.extended, run.fast(dtype, path))
    return DropoutMoments(run.log_mean, run.spread, log_ratios=run.log_ratios, rounding_errors=run.errors)


class _OnePass:
    """One call's moments of the heads, as in `DropoutMoments`, and the rungs of the ladder that fill them in."""

    def __init__(self, circuit: Circuit, evidence: Evidence, treatment: Treatment, prior: LeafPrior) -> None:
        self.circuit, self.evidence, self.treatment, self.prior = circuit, evidence, treatment, prior
        self.estimate, count = ErrorEstimate(circuit), len(evidence)
        require_memory(8 * count * circuit.heads**2, f"the covariances of {count:,} inputs", circuit.device)
        self.log_mean = torch.empty(count, circuit.heads, dtype=torch.float64, device=circuit.device)
        self.spread = self.log_mean.new_empty(count, circuit.heads, circuit.heads)
        self.errors = self.log_mean.new_empty(count)
        self.log_ratios: Tensor | None = None

    def fast(self, dtype: torch.dtype, path: str) -> Rung | None:
        fast, error = choose_moments(self.circuit, self.treatment, self.prior, dtype, path), self.estimate.error(dtype)
        if fast is None:
            return None
        return Rung(fast.block, lambda rows: self._keep(rows, fast.root(self.evidence, rows), error, dtype))

    def plain(self, dtype: torch.dtype) -> Rung:
        circuit, treatment, size = self.circuit, self.treatment, self._block(1)
        leaves, stored = circuit.leaves.weights(), treatment.store(circuit, dtype)

        def answer(rows: np.ndarray) -> np.ndarray:
            codes = self.evidence.codes(rows)
            logs = log_leaves(circuit, leaves, codes, dtype)
            roots, summaries = [], []
            for first in range(0, len(rows), size):
                part = slice(first, first + size)
                values = list(treatment.walk(circuit, stored, logs[:, part], self.prior.spread(codes[part])))
                roots.append(values[-1])
                # The estimate reads only a region's largest spread, and whole covariances would fill the memory.
                summaries.append([Moments(value.log_mean, value.spread.amax((2, 3), keepdim=True)) for value in values])
            error = self.estimate.of_walk([join(layer, 1) for layer in zip(*summaries, strict=True)])
            return self._keep(rows, join(roots, 1), error, dtype)

        return Rung(_BLOCKS_PER_GROUP * size, answer)

    def extended(self, dtype: torch.dtype) -> Rung:
        extended = ExtendedTreatment(self.circuit, self.treatment)
        # The rows that are already sure are small enough for a difference of their logarithms.
        self.log_ratios = log_ratios = self.log_mean[:, :, None] - self.log_mean[:, None]

        def answer(rows: np.ndarray) -> bool:
            codes = self.evidence.codes(rows)
            root = extended.root(codes, self.prior.spread(codes))
            column, row = (Extended(root.mantissa.unsqueeze(axis), root.exponent.unsqueeze(axis)) for axis in (2, 1))
            self.log_mean[rows], log_ratios[rows] = ExtendedRange().read(root.mean), log_ratio(column, row)
            self.spread[rows] = self.treatment.matrix(root.spread)
            self.errors[rows] = self.estimate.error(dtype) * self.estimate.typical_share
            return True

        return Rung(self._block(_EXTENDED_WORDS), answer)

    def _keep(self, rows: np.ndarray, root: Moments, error: float | Tensor, dtype: torch.dtype) -> np.ndarray:
        """Store the root's moments, which are off by at most `error` nats, and say which rows are sure."""
        log_mean, spread = root.log_mean[0], self.treatment.matrix(root.spread.double())[0]
        errors = (error + self.estimate.of_size(log_mean)) * self.estimate.typical_share
        self.log_mean[rows], self.spread[rows], self.errors[rows] = log_mean, spread, errors
        in_doubt = self.estimate.in_doubt(log_mean, error)
        if dtype == torch.float32:  # `taylor_posterior` has no circuit, so only here can a row still get more digits
            in_doubt |= taylor.would_be_spoilt(log_mean, spread, errors)
        return ~in_doubt.cpu().numpy()

    def _block(self, words: int) -> int:
        """How many rows to take at once, if each edge takes so many numbers."""
        circuit = self.circuit
        sizes = [words * layer.logits.numel() for layer in circuit.layers]
        if isinstance(self.treatment, Exact):
            sizes += [len(table.logits) * table.logits.shape[2] ** 2 for table in circuit.tables]
        require_memory(8 * (2 * sum(sizes) + 8 * max(sizes)), "the moments of one input", circuit.device)
        return block_rows(max(sizes), circuit.device, MEDIUM)
