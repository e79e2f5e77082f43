"""Tractable Dropout Inference: the moments of a circuit's heads under dropout, in one pass."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, ExtendedRange
from pcnum.arithmetic.paths import check_path
from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import as_dtype, dtype_name, strict
from pcnum.arithmetic.trusted import row_blocks
from pcnum.arithmetic.values import join
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows, one_of, require_memory
from pcnum.uncertainty import quick
from pcnum.uncertainty.doubt import Rounding
from pcnum.uncertainty.far import far_carrier, log_ratios
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.scaled import scaled_block
from pcnum.uncertainty.treatments import TREATMENTS, Carrier, Moments, Paired

_LEAVES_TOGETHER = 16  # blocks
_WORDS_FOR_FAR = 8  # a mantissa, and the digits of its exponent at an input of 1e30


@dataclass(frozen=True, eq=False)
class DropoutMoments:
    """The moments of a circuit's heads under dropout, as float64 tensors.

    Args:
        log_mean: The logarithm of each head's mean, [batch, heads].
        log1p_relative_covariance: log(1 + R), where R = Cov / (mean meanᵀ), [batch, heads, heads].
        log_ratios: log(mean[a] / mean[b]), [batch, heads, heads]. It is there if some input lies so far out that
            `log_mean` may have lost the heads' differences, and then the posteriors take them from it.

    Example:
        >>> moments = pcnum.DropoutMoments(torch.zeros(1, 2), torch.eye(2).log1p()[None])
        >>> moments.relative_covariance.round().tolist()
        [[[1.0, 0.0], [0.0, 1.0]]]
    """

    log_mean: Tensor
    log1p_relative_covariance: Tensor
    log_ratios: Tensor | None = field(default=None, kw_only=True)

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
        covariance: "exact", "ignored", or the Cauchy-Schwarz bound "lower" or "upper".
        dtype: float32 or float64, the format to try first.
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
    heads = HeadMoments(circuit, evidence, treatment, relative_leaf_variance)
    fast = covariance == "ignored" and dropout.p > 0 and quick.serves(circuit)
    if check_path(path) == "fast" and not fast:
        raise ValueError("the fast path is for a RAT-SPN with covariance='ignored' and p > 0")
    if covariance == "lower":  # a difference of large numbers, whose cancellation no count of roundings shows
        dtype = torch.float64
    heads.compute(dtype, fast=fast and path != "plain")
    return DropoutMoments(heads.log_mean, heads.spread, log_ratios=heads.log_ratios)


class HeadMoments:
    """What an arithmetic of moments gives at the root, in float64. Each row takes the quickest way that is sure."""

    def __init__(self, circuit: Circuit, evidence: Evidence, carrier: Carrier, relative_leaf_variance: Any) -> None:
        self.circuit, self.evidence, self.carrier, self.rounding = circuit, evidence, carrier, Rounding(circuit)
        self.prior, count = LeafPrior(circuit, evidence, relative_leaf_variance), len(evidence)
        require_memory(8 * count * circuit.heads**2, f"the covariances of {count:,} inputs", circuit.device)
        self.log_mean = torch.empty(count, circuit.heads, dtype=torch.float64, device=circuit.device)
        self.spread = self.log_mean.new_empty(count, circuit.heads, circuit.heads)
        self.log_ratios: Tensor | None = None
        self.in_doubt = np.ones(count, bool)

    def compute(self, dtype: torch.dtype, *, fast: bool = False) -> None:
        dtypes = self.rounding.dtypes(dtype)
        with strict(self.circuit.device):
            if fast:
                for rows, root in self._fast(dtypes[0]):
                    self._keep(rows, root, self.rounding.error(dtypes[0]))
            for working in dtypes:
                if self.in_doubt.any():
                    self._plain(np.flatnonzero(self.in_doubt), working)
            if self.in_doubt.any():
                self._far(np.flatnonzero(self.in_doubt))

    def _keep(self, rows: slice | np.ndarray, root: Moments, error: float | Tensor) -> None:
        self.log_mean[rows], self.spread[rows] = root.log_mean[0], self.carrier.matrix(root.spread.double())[0]
        self.in_doubt[rows] = self.rounding.in_doubt(root.log_mean[0], error).cpu().numpy()

    def _fast(self, dtype: torch.dtype) -> Iterator[tuple[slice, Moments]]:
        circuit, dropout = self.circuit, self.carrier.dropout
        if quick.has_dropout_kernel(circuit, dtype) and not self.prior.table.any():
            yield from quick.kernel_heads(circuit, self.evidence, dropout)
            return
        leaves, stored = circuit.leaves.weights(), quick.store(circuit, dropout, dtype)
        for rows in self.evidence.slices(scaled_block(circuit)):
            codes = self.evidence.codes(rows)
            logs = log_leaves(circuit, leaves, codes, dtype)
            yield rows, quick.heads(circuit, stored, logs, self.prior.spread(codes))

    def _plain(self, left: np.ndarray, dtype: torch.dtype) -> None:
        circuit, carrier, size = self.circuit, self.carrier, self._block(1)
        leaves, stored = circuit.leaves.weights(), carrier.store(circuit, dtype)
        for rows in row_blocks(left, _LEAVES_TOGETHER * size):
            codes = self.evidence.codes(rows)
            logs = log_leaves(circuit, leaves, codes, dtype)
            roots, extents = [], []
            for first in range(0, len(rows), size):
                part = slice(first, first + size)
                values = list(carrier.walk(circuit, stored, logs[:, part], self.prior.spread(codes[part])))
                roots.append(values[-1])
                extents.append([Moments(value.log_mean, value.spread.amax((2, 3), keepdim=True)) for value in values])
            error = self.rounding.of_logarithms(carrier, [join(layer, 1) for layer in zip(*extents, strict=True)])
            self._keep(rows, join(roots, 1), error)

    def _far(self, left: np.ndarray) -> None:
        carrier = far_carrier(self.circuit, self.carrier)
        self.log_ratios = self.log_mean[:, :, None] - self.log_mean[:, None]
        for rows in row_blocks(left, self._block(_WORDS_FOR_FAR)):
            codes = self.evidence.codes(rows)
            root = carrier.root(codes, self.prior.spread(codes))
            mean = Extended(root.mantissa[0], root.exponent[0])
            self.log_mean[rows], self.log_ratios[rows] = ExtendedRange().read(mean), log_ratios(mean)
            self.spread[rows] = self.carrier.matrix(root.spread)[0]

    def _block(self, words: int) -> int:
        """How many rows to take at once, if each edge takes so many numbers."""
        circuit = self.circuit
        sizes = [words * layer.logits.numel() for layer in circuit.layers]
        if isinstance(self.carrier, Paired):
            sizes += [len(table.logits) * table.logits.shape[2] ** 2 for table in circuit.tables]
        require_memory(8 * (2 * sum(sizes) + 8 * max(sizes)), "the moments of one input", circuit.device)
        return block_rows(max(sizes), circuit.device, MEDIUM)


def working_dtype(dtype: torch.dtype | str) -> torch.dtype:
    dtype = as_dtype(dtype)
    if dtype.itemsize < 4:
        raise ValueError(f"dropout is computed in float32 or float64, not {dtype_name(dtype)}")
    return dtype


class LeafPrior:
    """A checked `relative_leaf_variance`."""

    def __init__(self, circuit: Circuit, evidence: Evidence, relative_variance: Any) -> None:
        self.circuit, self.evidence = circuit, evidence
        given, shape = as_numpy(relative_variance, "relative_leaf_variance"), circuit.leaves.logits.shape[::2]
        if given.shape not in ((), shape):
            raise ValueError(
                f"relative_leaf_variance must be one number or have the shape {list(shape)}, not {list(given.shape)}"
            )
        if not (np.isfinite(given) & (given >= 0)).all():
            raise ValueError("relative_leaf_variance must be finite and not negative")
        self.table = np.broadcast_to(given.astype(np.float64), shape)

    def spread(self, codes: Tensor) -> Tensor | None:
        """The leaves' log(1 + R) as [regions, batch, components], or None if that is 0 throughout."""
        if not self.table.any():
            return None
        seen = ~self.circuit.leaves.inputs(codes.to(self.circuit.device)).isnan().all(2)
        return torch.from_numpy(np.log1p(self.table)).to(seen.device)[:, None] * seen[..., None]
