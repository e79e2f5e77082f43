"""Posteriors over classes, by Bayes' rule on the heads: plain, and under dropout in one pass."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import strict
from pcnum.arithmetic.schemes import Scheme
from pcnum.evidence import Evidence
from pcnum.inference import weighted_heads
from pcnum.limits import positive_number
from pcnum.model.arrays import as_numpy
from pcnum.model.circuit import Circuit
from pcnum.uncertainty.log_moments import DAMPING, LogMoments
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.moments import DropoutMoments, LeafPrior, head_moments, working_dtype

_POINTS, _BLOCK_VALUES = 128, 2**19


@dataclass(frozen=True, eq=False)
class Posterior:
    """The `mean` and `variance` of each class's probability, as float64 [batch, classes].

    For Monte Carlo, `undefined` counts each input's passes that dropped every head, and so were left out.
    """

    mean: Tensor
    variance: Tensor
    undefined: Tensor | None = None

    @property
    def outside(self) -> Tensor:
        """True for each input whose mean leaves [0, 1]. Only a Taylor posterior's can."""
        return ~((self.mean >= 0) & (self.mean <= 1)).all(1)

    def clipped(self) -> Tensor:
        """The mean as the TDI paper's code makes it a distribution: negative entries set to 0, then renormalised."""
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
    """Without dropout. `priors` has a weight for each class, by default equal."""
    evidence, circuit = Evidence(circuit, x, observed), circuit.on(device)
    log_weights = log_priors(priors, circuit.heads).to(circuit.device)
    mean = _joint(weighted_heads(circuit, evidence, log_weights, scheme, dtype, path, tf32), None).softmax(1)
    return Posterior(mean, torch.zeros_like(mean))


def taylor_posterior(moments: DropoutMoments, *, priors: Any = None) -> Posterior:
    """The slides' second-order expansion of a ratio, as published. Its mean sums to 1, and may leave [0, 1]."""
    plain, relative = _joint(moments.log_mean, priors).softmax(1), moments.relative_covariance
    with_total = (relative * plain[:, None]).sum(2)  # Cov[A, B] / E[A] E[B]
    of_total = (plain * with_total).sum(1, keepdim=True)  # Var[B] / E[B]²
    return Posterior(
        plain * (1 + (of_total - with_total)), plain**2 * (relative.diagonal(0, 1, 2) - 2 * with_total + of_total)
    )


def lognormal_posterior(moments: DropoutMoments, *, priors: Any = None) -> Posterior:
    """The average posterior of log-normal heads that have these moments."""
    covariance = moments.log1p_relative_covariance
    if not covariance.isfinite().all():
        raise ValueError("no log-normal has a relative covariance of -1 or NaN; take covariance='exact'")
    return _average(_joint(moments.log_mean - covariance.diagonal(0, 1, 2) / 2, priors), covariance)


def dropout_posterior(
    circuit: Circuit, x: Any, p: float = 0.2, masks: str = "edge", *, priors: Any = None, **options: Any
) -> Posterior:
    """An estimate of Monte Carlo dropout's posterior in one pass, which is always a distribution.

    It takes the log heads to be normal, with the moments that `log_moments` gives for these `options`.
    """
    mean, covariance = log_moments(circuit, x, p, masks, **options)
    return _average(_joint(mean, priors), covariance)


@torch.no_grad()
def log_moments(
    circuit: Circuit,
    x: Any,
    p: float = 0.2,
    masks: str = "edge",
    *,
    root: bool = True,
    damping: float = DAMPING,
    dtype: torch.dtype = torch.float32,
    observed: Any = None,
    device: str | torch.device | None = None,
) -> tuple[Tensor, Tensor]:
    """Estimates of the log heads' mean [batch, heads] and covariance under dropout. See `pcnum.uncertainty.log_moments`."""
    evidence, dtype = Evidence(circuit, x, observed), working_dtype(dtype)
    carrier = LogMoments(Dropout(p, masks, root), positive_number("damping", damping))
    circuit = circuit.on(device)
    circuit.check_parameters()
    with strict(circuit.device):
        return head_moments(
            circuit, evidence, np.arange(len(evidence)), carrier, dtype, LeafPrior(circuit, evidence, 0)
        )


def log_priors(priors: Any, classes: int) -> Tensor:
    if classes == 1:
        raise ValueError("a posterior needs a head for each class, and this root has one output")
    weights = np.ones(classes) if priors is None else as_numpy(priors, "priors").astype(np.float64)
    if weights.shape != (classes,) or not ((weights >= 0) & (weights < math.inf)).all() or not weights.any():
        raise ValueError(f"priors must be {classes} finite numbers, none negative and not all 0, not {priors!r}")
    return torch.from_numpy(weights).log()


def _joint(log_heads: Tensor, priors: Any) -> Tensor:
    joint = log_heads + log_priors(priors, log_heads.shape[1]).to(log_heads.device)
    for row in (~joint.amax(1).isfinite()).nonzero()[:1, 0].tolist():
        raise ValueError(f"x[{row}] has probability 0 in every class, or underflows to it, so it has no posterior")
    return joint


def _average(mean: Tensor, covariance: Tensor) -> Posterior:
    """The softmax of a normal vector, over fixed points. A matrix that is no covariance gives way to the nearest."""
    points = _normal_points(mean.shape[1]).to(mean.device)
    first, second, size = torch.empty_like(mean), torch.empty_like(mean), 1 + _BLOCK_VALUES // points.numel()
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
    half = torch.special.ndtri(torch.quasirandom.SobolEngine(dimensions, True, 0).draw(count, dtype=torch.float64)).T
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(half @ half.T / count), half, upper=False)
    return torch.cat([half, -half], 1)
