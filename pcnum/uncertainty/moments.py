"""Tractable Dropout Inference: the moments of a circuit's heads under dropout, in one pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import as_dtype, dtype_name, strict
from pcnum.evidence import Evidence
from pcnum.kernels import check_path
from pcnum.limits import one_of, require_memory
from pcnum.model.arrays import as_numpy
from pcnum.model.circuit import Circuit
from pcnum.model.leaves import GaussianLeaves
from pcnum.uncertainty import quick
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.quick import has_dropout_kernel
from pcnum.uncertainty.scaled import scaled_block
from pcnum.uncertainty.treatments import TREATMENTS, Carrier, Moments, Paired

_BLOCK_VALUES = {"cpu": 2**20, "cuda": 2**26}  # in the largest tensor of a block
_LEAVES_TOGETHER = 16  # blocks


@dataclass(frozen=True, eq=False)
class DropoutMoments:
    """Float64 `log_mean` [batch, heads], and log(1 + R) [batch, heads, heads], where R = Cov / (mean meanᵀ)."""

    log_mean: Tensor
    log1p_relative_covariance: Tensor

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
    """The heads' moments when each "edge", or each product "node", is dropped with the probability `p`.

    `covariance` is "exact", "ignored", or the Cauchy-Schwarz bound "lower" or "upper". With `root=False` the last layer
    drops nothing. `relative_leaf_variance` is a prior Var / mean² on the leaves: one number, or [regions, components].
    A leaf whose variables are all False in `observed` is exactly 1. It works in blocks, without gradients.
    """
    evidence, dropout = Evidence(circuit, x, observed), Dropout(p, masks, root)
    treatment, dtype = TREATMENTS[one_of("covariance", covariance, TREATMENTS)](dropout), working_dtype(dtype)
    circuit = circuit.on(device)
    circuit.check_parameters()
    prior = LeafPrior(circuit, evidence, relative_leaf_variance)
    fast = covariance == "ignored" and dropout.p > 0 and quick.serves(circuit)
    if check_path(path) == "fast" and not fast:
        raise ValueError("the fast path is for a RAT-SPN with covariance='ignored' and p > 0")
    log_mean, spread = _room(circuit, len(evidence))
    with strict(circuit.device):
        if fast and path != "plain":
            for rows, found in _fast_moments(circuit, evidence, dropout, dtype, prior):
                log_mean[rows], spread[rows] = found.log_mean[0], treatment.matrix(found.spread)[0]
        left = log_mean.isnan().any(1).nonzero()[:, 0]
        if len(left):
            log_mean[left], spread[left] = head_moments(circuit, evidence, left.cpu().numpy(), treatment, dtype, prior)
    return DropoutMoments(log_mean, spread)


def _fast_moments(
    circuit: Circuit, evidence: Evidence, dropout: Dropout, dtype: torch.dtype, prior: "LeafPrior"
) -> Iterator[tuple[slice, Moments]]:
    if has_dropout_kernel(circuit, dtype) and not prior.table.any():
        from pcnum.kernels.cpu.dropout import OuterKernel

        yield from OuterKernel(circuit, dropout).moments(evidence)
        return
    leaves, stored = circuit.leaves.weights(), quick.store(circuit, dropout, dtype)
    for rows in evidence.slices(scaled_block(circuit)):
        codes = evidence.codes(rows)
        yield rows, quick.heads(circuit, stored, log_leaves(circuit, leaves, codes, dtype), prior.spread(codes))


def head_moments(
    circuit: Circuit, evidence: Evidence, rows: np.ndarray, carrier: Carrier, dtype: torch.dtype, prior: "LeafPrior"
) -> tuple[Tensor, Tensor]:
    """What an arithmetic of moments gives at the root for some rows, as float64 vectors and matrices."""
    sizes = [layer.logits.numel() for layer in circuit.layers]  # it builds tensors over every edge
    if isinstance(carrier, Paired):
        sizes += [len(table.logits) * table.logits.shape[2] ** 2 for table in circuit.tables]
    require_memory(8 * (2 * sum(sizes) + 8 * max(sizes)), "the moments of one input", circuit.device)
    size, stored = max(1, _BLOCK_VALUES[circuit.device.type] // max(sizes)), carrier.store(circuit, dtype)
    (means, spreads), leaves = _room(circuit, len(rows)), circuit.leaves.weights()
    for start in range(0, len(rows), _LEAVES_TOGETHER * size):
        codes = evidence.codes(rows[start : start + _LEAVES_TOGETHER * size])
        logs = log_leaves(circuit, leaves, codes, dtype)
        for first in range(0, len(codes), size):
            part, place = slice(first, first + size), slice(start + first, start + first + size)
            *_, root = carrier.walk(circuit, stored, logs[:, part], prior.spread(codes[part]))
            means[place], spreads[place] = root.log_mean[0], carrier.matrix(root.spread.double())[0]
    return means, spreads


def working_dtype(dtype: torch.dtype | str) -> torch.dtype:
    dtype = as_dtype(dtype)
    if dtype.itemsize < 4:
        raise ValueError(f"dropout is computed in float32 or float64, not {dtype_name(dtype)}")
    return dtype


def _room(circuit: Circuit, count: int) -> tuple[Tensor, Tensor]:
    require_memory(8 * count * circuit.heads**2, f"the covariances of {count:,} inputs", circuit.device)
    means = torch.full((count, circuit.heads), torch.nan, dtype=torch.float64, device=circuit.device)
    return means, means.new_zeros(count, circuit.heads, circuit.heads)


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
        leaves, seen = self.circuit.leaves, ~self.evidence.missing(codes).T.to(self.circuit.device)
        if isinstance(leaves, GaussianLeaves):
            seen = (seen[leaves.scopes] & (leaves.scopes >= 0)[..., None]).any(1)
        return torch.from_numpy(np.log1p(self.table)).to(seen.device)[:, None] * seen[..., None]
