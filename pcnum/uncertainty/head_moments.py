"""Runs an arithmetic of moments over all the inputs, and redoes more safely the rows that it leaves in doubt."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import strict
from pcnum.arithmetic.trusted import row_blocks
from pcnum.arithmetic.values import join
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows, require_memory
from pcnum.uncertainty import fast_variances
from pcnum.uncertainty.extended_moments import ExtendedArithmetic, log_ratios
from pcnum.uncertainty.mantissas import rows_per_block
from pcnum.uncertainty.rounding import Rounding
from pcnum.uncertainty.treatments import CovarianceArithmetic, Moments, Treatment

_BLOCKS_PER_GROUP = 16  # the leaves and the error estimate of so many blocks are computed together
_EXTENDED_WORDS = 8  # a mantissa, and the digits of its exponent at an input of 1e30


class HeadMoments:
    """What an arithmetic of moments gives at the root, in float64. Each row takes the quickest way that is sure.

    `compute` fills `log_mean` [batch, heads], `spread` [batch, heads, heads] and `typical_errors` [batch]. If a row
    needed an exponent for each value, it also sets `log_ratios`, log(mean[a] / mean[b]), for all rows.
    """

    def __init__(
        self, circuit: Circuit, evidence: Evidence, arithmetic: Treatment, relative_leaf_variance: Any
    ) -> None:
        self.circuit, self.evidence, self.arithmetic, self.rounding = circuit, evidence, arithmetic, Rounding(circuit)
        self.prior, count = LeafPrior(circuit, relative_leaf_variance), len(evidence)
        require_memory(8 * count * circuit.heads**2, f"the covariances of {count:,} inputs", circuit.device)
        self.log_mean = torch.empty(count, circuit.heads, dtype=torch.float64, device=circuit.device)
        self.spread = self.log_mean.new_empty(count, circuit.heads, circuit.heads)
        self.typical_errors = self.log_mean.new_empty(count)
        self.log_ratios: Tensor | None = None
        self.in_doubt = np.ones(count, bool)

    def compute(self, dtype: torch.dtype, *, fast: bool = False) -> None:
        """Try the fast path if asked, then the plain one from `dtype` up, then an exponent for each value."""
        dtypes = self.rounding.dtypes(dtype)
        with strict(self.circuit.device):
            if fast:
                for rows, root in self._fast(dtypes[0]):
                    self._keep(rows, root, self.rounding.error(dtypes[0]))
            for working in dtypes:
                if self.in_doubt.any():
                    self._plain(np.flatnonzero(self.in_doubt), working)
            if self.in_doubt.any():
                self._extended(np.flatnonzero(self.in_doubt))

    def _keep(self, rows: slice | np.ndarray, root: Moments, error: float | Tensor) -> None:
        self.log_mean[rows], self.spread[rows] = root.log_mean[0], self.arithmetic.matrix(root.spread.double())[0]
        self.in_doubt[rows] = self.rounding.in_doubt(root.log_mean[0], error).cpu().numpy()
        self.typical_errors[rows] = self.rounding.typical(error + self.rounding.of_size(root.log_mean[0]))

    def _fast(self, dtype: torch.dtype) -> Iterator[tuple[slice, Moments]]:
        circuit, dropout = self.circuit, self.arithmetic.dropout
        if fast_variances.has_dropout_kernel(circuit, dtype) and not self.prior.table.any():
            yield from fast_variances.kernel_heads(circuit, self.evidence, dropout)
            return
        leaves, stored = circuit.leaves.weights(), fast_variances.store(circuit, dropout, dtype)
        for rows in self.evidence.slices(rows_per_block(circuit)):
            codes = self.evidence.codes(rows)
            logs = log_leaves(circuit, leaves, codes, dtype)
            yield rows, fast_variances.heads(circuit, stored, logs, self.prior.spread(codes))

    def _plain(self, pending: np.ndarray, dtype: torch.dtype) -> None:
        circuit, arithmetic, size = self.circuit, self.arithmetic, self._block(1)
        leaves, stored = circuit.leaves.weights(), arithmetic.store(circuit, dtype)
        for rows in row_blocks(pending, _BLOCKS_PER_GROUP * size):
            codes = self.evidence.codes(rows)
            logs = log_leaves(circuit, leaves, codes, dtype)
            roots, summaries = [], []
            for first in range(0, len(rows), size):
                part = slice(first, first + size)
                values = list(arithmetic.walk(circuit, stored, logs[:, part], self.prior.spread(codes[part])))
                roots.append(values[-1])
                summaries.append([Moments(value.log_mean, value.spread.amax((2, 3), keepdim=True)) for value in values])
            error = self.rounding.of_walk(arithmetic, [join(layer, 1) for layer in zip(*summaries, strict=True)])
            self._keep(rows, join(roots, 1), error)

    def _extended(self, pending: np.ndarray) -> None:
        extended = ExtendedArithmetic(self.circuit, self.arithmetic)
        self.log_ratios = self.log_mean[:, :, None] - self.log_mean[:, None]
        for rows in row_blocks(pending, self._block(_EXTENDED_WORDS)):
            codes = self.evidence.codes(rows)
            root = extended.root(codes, self.prior.spread(codes))
            self.log_mean[rows], self.log_ratios[rows] = ExtendedRange().read(root.mean), log_ratios(root.mean)
            self.spread[rows] = self.arithmetic.matrix(root.spread)
            self.typical_errors[rows] = self.rounding.typical(self.rounding.error(torch.float64))

    def _block(self, words: int) -> int:
        """How many rows to take at once, if each edge takes so many numbers."""
        circuit = self.circuit
        sizes = [words * layer.logits.numel() for layer in circuit.layers]
        if isinstance(self.arithmetic, CovarianceArithmetic):
            sizes += [len(table.logits) * table.logits.shape[2] ** 2 for table in circuit.tables]
        require_memory(8 * (2 * sum(sizes) + 8 * max(sizes)), "the moments of one input", circuit.device)
        return block_rows(max(sizes), circuit.device, MEDIUM)


class LeafPrior:
    """A checked `relative_leaf_variance`."""

    def __init__(self, circuit: Circuit, relative_variance: Any) -> None:
        self.circuit = circuit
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
