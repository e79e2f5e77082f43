"""Posteriors over classes, by Bayes' rule on the heads: plain, and under dropout in one pass."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.arithmetic.queries import weighted_heads
from pcnum.arithmetic.schemes import Scheme, scale_of
from pcnum.arithmetic.trusted import Tolerance
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.circuit.notices import warn
from pcnum.uncertainty.logarithms import log_others
from pcnum.uncertainty.one_pass import DropoutMoments

_POINTS = 128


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
        and a RuntimeWarning says if they cancel so far that the rounding of the moments could matter.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.9, 0.1], [0.3, 0.7]]], [([[0]], [np.eye(2)])])
        >>> pcnum.taylor_posterior(pcnum.dropout_moments(circuit, [[0]], p=0.2)).mean.round(decimals=3).tolist()
        [[0.727, 0.273]]
    """
    # With the plain posterior π, class a has the mean π[a] - gᵀ R π and the variance gᵀ R g, where g = π[a] (1[a] - π).
    # R may overflow where π underflows, so each side takes its part of R's size while it is still a logarithm.
    log_plain = _joint(moments.log_mean, moments.log_ratios, priors).log_softmax(1)
    spread = moments.log1p_relative_covariance.double()
    half = spread.diagonal(0, 1, 2) / 2
    log_size = half[:, :, None] + half[:, None]
    relative = torch.where(spread > 1, (spread - log_size).exp() * -(-spread).expm1(), spread.expm1() / log_size.exp())
    own = torch.eye(half.shape[1], dtype=torch.bool, device=half.device)
    log_slopes = log_plain[:, :, None] + torch.where(own, log_others(log_plain)[:, :, None], log_plain[:, None])
    slopes, log_slope_size = _scaled(log_slopes + half[:, None])
    slopes = torch.where(own, slopes, -slopes)
    plain, log_plain_size = _scaled((log_plain + half)[:, None])
    through = slopes @ relative
    mean = log_plain.exp() - _times_exp((through * plain).sum(2), log_slope_size + log_plain_size)
    terms = _times_exp((slopes.abs() @ relative.abs() * plain).sum(2), log_slope_size + log_plain_size)
    errors = unit_roundoff(torch.float64) * (1 + 2 * half.amax(1))
    if moments.rounding_errors is not None:
        errors = errors + moments.rounding_errors
    _warn_of_rows(
        errors * terms.amax(1) > Tolerance.nats * mean.abs().amax(1).clamp_min(1),
        "the expansion's terms cancel so far that rounding may have changed its mean by more than 1e-4; "
        "take the moments in float64, a smaller p, or lognormal_posterior",
    )
    return Posterior(mean, _times_exp((through * slopes).sum(2), 2 * log_slope_size))


def _scaled(logs: Tensor) -> tuple[Tensor, Tensor]:
    """Numbers in units of the largest along the last axis, and the logarithm of that unit."""
    shift = scale_of(logs, -math.inf, 0)
    return (logs - shift).exp(), shift[..., 0]


def _times_exp(values: Tensor, logs: Tensor) -> Tensor:
    return values.sign() * (values.abs().log() + logs).exp()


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


def _warn_of_rows(affected: Tensor, message: str) -> None:
    rows = affected.nonzero()
    if len(rows):
        where = f"at {len(rows):,} of {len(affected):,} inputs, first x[{int(rows[0])}]"
        warn(f"{where}, {message}", RuntimeWarning)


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
