"""Posteriors over classes, by Bayes' rule on the heads: plain, and from dropout's moments.

Those from moments only approximate Monte Carlo dropout. A head's moments are ruled by the rare passes that drop little,
while a posterior depends on the typical passes.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.queries import weighted_heads
from pcnum.arithmetic.schemes import Scheme
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.uncertainty.moments import DropoutMoments, dropout_moments
from pcnum.uncertainty.taylor import expand

AUTHORS_DROPOUT: dict[str, Any] = {"masks": "node", "root": False}  # what the TDI paper's code drops
_POINTS = 128  # of the log-normal posterior: fixed, so that it is the same in every call


@dataclass(frozen=True, eq=False)
class Posterior:
    """The `mean` and `variance` of each class's probability, as float64 [batch, classes].

    Args:
        mean, variance: Over the masks of dropout. Without dropout the variance is 0.
        undefined: For Monte Carlo, each input's count of passes that dropped every head, and so were left out.

    Example:
        >>> found = pcnum.Posterior(torch.tensor([[1.5, -0.5]]), torch.zeros(1, 2))
        >>> found.outside.tolist(), found.clipped().tolist()
        ([True], [[1.0, 0.0]])
    """

    mean: Tensor
    variance: Tensor
    undefined: Tensor | None = None

    @property
    def outside(self) -> Tensor:
        """True for each input whose mean leaves [0, 1]. Only a Taylor posterior's can."""
        return ~((self.mean >= 0) & (self.mean <= 1)).all(1)

    def clipped(self) -> Tensor:
        """The mean as the TDI paper's code makes it a distribution: negative entries set to 0, then renormalised.

        Returns:
            A distribution over the classes for each input, [batch, classes].
        Example:
            >>> pcnum.Posterior(torch.tensor([[1.25, -0.25]]), torch.zeros(1, 2)).clipped().tolist()
            [[1.0, 0.0]]
        """
        if not self.mean.isfinite().all():
            raise ValueError("the mean has overflowed float64, so it cannot be renormalised; take dropout_posterior")
        kept = self.mean.relu()
        return kept / kept.sum(1, keepdim=True)


def posterior(
    circuit: Circuit,
    x: Any,
    *,
    priors: Any = None,
    scheme: Scheme | None = None,
    dtype: torch.dtype = torch.float32,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
    tf32: bool = False,
) -> Posterior:
    """Each class's probability by Bayes' rule on the heads, without dropout.

    Args:
        circuit: A circuit with a head for each class.
        x: Its inputs, as in `log_likelihood`.
        priors: A weight for each class, by default equal.
        scheme, dtype, observed, device, path, tf32: As in `log_likelihood`.

    Returns:
        A `Posterior` whose variance is 0.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.9, 0.1], [0.3, 0.7]]], [([[0]], [np.eye(2)])])
        >>> pcnum.posterior(circuit, [[0]]).mean.round(decimals=4).tolist()
        [[0.75, 0.25]]
    """
    evidence, circuit = Evidence(circuit, x, observed), circuit.on(device)
    log_weights = checked_log_priors(priors, circuit.heads).to(circuit.device)
    mean = _possible(weighted_heads(circuit, evidence, log_weights, scheme, dtype, path, tf32)).softmax(1)
    return Posterior(mean, torch.zeros_like(mean))


def taylor_posterior(moments: DropoutMoments, *, priors: Any = None) -> Posterior:
    """The TDI paper's second-order expansion of a ratio, as published.

    Args:
        moments: From `dropout_moments`.
        priors: A weight for each class, by default equal.

    Returns:
        A `Posterior` whose mean sums to 1, and may leave [0, 1]. Its terms are as large as the relative covariance R,
        and a ValueError refuses an input at which they cancel beyond the digits of the moments.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.9, 0.1], [0.3, 0.7]]], [([[0]], [np.eye(2)])])
        >>> pcnum.taylor_posterior(pcnum.dropout_moments(circuit, [[0]], p=0.2)).mean.round(decimals=3).tolist()
        [[0.727, 0.273]]
    """
    errors = 0.0 if moments.rounding_errors is None else moments.rounding_errors
    joint = _joint(moments.log_mean, moments.log_ratios, priors)
    mean, variance, spoilt = expand(joint, moments.log1p_relative_covariance.double(), errors)
    if spoilt.any():
        raise ValueError(
            f"at {int(spoilt.sum()):,} of {len(spoilt):,} inputs, first x[{int(spoilt.nonzero()[0])}], the expansion's "
            "terms cancel beyond the digits of the moments; take those in float64, a smaller p, or dropout_posterior"
        )
    return Posterior(mean, variance)


def tdi_posterior(
    circuit: Circuit,
    x: Any,
    p: float = 0.2,
    *,
    priors: Any = None,
    dtype: torch.dtype = torch.float32,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> Posterior:
    """The posterior by Tractable Dropout Inference, in one pass, with the settings of its authors' code.

    That code drops product nodes, drops nothing at the root, and ignores covariances. It sets the negative entries
    of the Taylor expansion to 0, and renormalises. For other settings, take `dropout_moments` and `taylor_posterior`.

    Args:
        circuit, x, p: As in `dropout_moments`.
        priors: A weight for each class, by default equal.
        dtype, observed, device, path: As in `dropout_moments`.

    Returns:
        A `Posterior` whose mean is a distribution. Its variance is the paper's Equation 14, whose last term divides
        by the square of the sum of the heads' means; the authors' code divides by the sum of their squares.

    Example:
        >>> circuit = pcnum.rat_spn(8, classes=2, depth=2, sums=2, leaves=2)
        >>> pcnum.tdi_posterior(circuit, np.zeros((3, 8)), p=0.2).mean.sum(1).round(decimals=6).tolist()
        [1.0, 1.0, 1.0]
    """
    found = unclipped_tdi(circuit, x, p, priors, dtype=dtype, observed=observed, device=device, path=path)
    return Posterior(found.clipped(), found.variance)


def unclipped_tdi(circuit: Circuit, x: Any, p: float, priors: Any, **options: Any) -> Posterior:
    """`tdi_posterior` before its repair, so that it still shows where the expansion left [0, 1]."""
    moments = dropout_moments(circuit, x, p, covariance="ignored", **AUTHORS_DROPOUT, **options)
    return taylor_posterior(moments, priors=priors)


def lognormal_posterior(moments: DropoutMoments, *, priors: Any = None) -> Posterior:
    """The average posterior of log-normal heads that have these moments.

    Args:
        moments: From `dropout_moments`.
        priors: A weight for each class, by default equal.

    Returns:
        A `Posterior`, whose mean is always a distribution.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.9, 0.1], [0.3, 0.7]]], [([[0]], [np.eye(2)])])
        >>> pcnum.lognormal_posterior(pcnum.dropout_moments(circuit, [[0]], p=0.2)).mean.round(decimals=2).tolist()
        [[0.73, 0.27]]
    """
    covariance = moments.log1p_relative_covariance.double()
    if not covariance.isfinite().all():
        raise ValueError("no log-normal has a relative covariance of -1 or NaN; take covariance='exact'")
    return _average(_joint(moments.log_mean, moments.log_ratios, priors) - covariance.diagonal(0, 1, 2) / 2, covariance)


def checked_log_priors(priors: Any, classes: int) -> Tensor:
    """The logarithms of a user's priors, or zeros for None."""
    if classes == 1:
        raise ValueError("a posterior needs a head for each class, and this root has one output")
    weights = np.ones(classes) if priors is None else as_numpy(priors, "priors").astype(np.float64)
    if weights.shape != (classes,) or not ((weights >= 0) & (weights < math.inf)).all() or not weights.any():
        raise ValueError(f"priors must be {classes} finite numbers, none negative and not all 0, not {priors!r}")
    return torch.from_numpy(weights).log()


def _joint(log_heads: Tensor, log_ratios: Tensor | None, priors: Any) -> Tensor:
    """The log heads plus the log priors. With `log_ratios`, they are relative to the best head that has a prior."""
    prior = checked_log_priors(priors, log_heads.shape[1]).to(log_heads.device)
    joint = _possible(log_heads + prior)
    if log_ratios is None:
        return joint
    out = joint == -math.inf
    behind = log_ratios.masked_fill(out[:, :, None], -math.inf).amax(1).masked_fill(out, math.inf)
    # The best head is the one that is least behind any other. `log_heads` may have lost the digits that tell.
    return log_ratios.take_along_dim(behind.argmin(1)[:, None, None], 2)[..., 0] + prior


def _possible(joint: Tensor) -> Tensor:
    impossible = (~joint.amax(1).isfinite()).nonzero()
    if len(impossible):
        raise ValueError(
            f"x[{int(impossible[0])}] has probability 0 in every class, or underflows to it, so it has no posterior"
        )
    return joint


def _average(mean: Tensor, covariance: Tensor) -> Posterior:
    """The softmax of a normal vector, over fixed points. A matrix that is no covariance gives way to the nearest."""
    points = _normal_points(mean.shape[1]).to(mean.device)
    first, second = torch.empty_like(mean), torch.empty_like(mean)
    size = block_rows(points.numel(), mean.device, MEDIUM // 2)
    for rows in torch.arange(len(mean), device=mean.device).split(size):
        centred = covariance[rows] - covariance[rows].mean(1, keepdim=True)  # a softmax ignores what all heads share
        values, vectors = torch.linalg.eigh(centred - centred.mean(2, keepdim=True))
        samples = (mean[rows, :, None] + (vectors * values.relu().sqrt()[:, None]) @ vectors.mT @ points).softmax(1)
        first[rows] = samples.mean(2)
        second[rows] = (samples - first[rows, :, None]).square().mean(2)
    return Posterior(first, second)


@cache
def _normal_points(dimensions: int) -> Tensor:
    """[dimensions, points]: a Sobol sequence and its mirror image, with mean 0 and covariance 1 exactly."""
    count = max(_POINTS, 1 << (4 * dimensions).bit_length())
    with torch.device("cpu"):
        uniform = torch.quasirandom.SobolEngine(dimensions, True, 0).draw(count, dtype=torch.float64)
    half = torch.special.ndtri(uniform).T
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(half @ half.T / count), half, upper=False)
    return torch.cat([half, -half], 1)
