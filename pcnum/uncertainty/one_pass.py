"""Tractable Dropout Inference: the moments of a circuit's heads under dropout, in one pass."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic.paths import check_path
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import one_of
from pcnum.uncertainty import fast_variances
from pcnum.uncertainty.head_moments import HeadMoments
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.rounding import working_dtype
from pcnum.uncertainty.treatments import TREATMENTS


@dataclass(frozen=True, eq=False)
class DropoutMoments:
    """The moments of a circuit's heads under dropout, as float64 tensors.

    Args:
        log_mean: The logarithm of each head's mean, [batch, heads].
        log1p_relative_covariance: log(1 + R), where R = Cov / (mean meanᵀ), [batch, heads, heads].
        log_ratios: log(mean[a] / mean[b]), [batch, heads, heads]. It is there if some input lies so far out that
            `log_mean` may have lost the heads' differences, and then the posteriors take them from it.
        rounding_errors: The typical rounding error of each input's logarithms, [batch]. `taylor_posterior` magnifies
            it by R, and warns if that could matter.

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
        covariance: "exact", "ignored", or the Cauchy-Schwarz bound "lower" or "upper".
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
    heads = HeadMoments(circuit, evidence, treatment, relative_leaf_variance)
    fast = covariance == "ignored" and dropout.p > 0 and fast_variances.has_fast_path(circuit)
    if check_path(path) == "fast" and not fast:
        raise ValueError("the fast path is for a RAT-SPN with covariance='ignored' and p > 0")
    if covariance == "lower":  # a difference of large numbers, whose cancellation no count of roundings shows
        dtype = torch.float64
    heads.compute(dtype, fast=fast and path != "plain")
    return DropoutMoments(
        heads.log_mean, heads.spread, log_ratios=heads.log_ratios, rounding_errors=heads.typical_errors
    )
