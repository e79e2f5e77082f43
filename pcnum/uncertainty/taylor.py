"""The TDI paper's second-order expansion of a posterior, and whether rounding has spoilt it.

With the plain posterior π, class a has the mean π[a] - gᵀ R π and the variance gᵀ R g, where g = π[a] (1[a] - π).
The entries of g have both signs, so terms as large as R can cancel, and that magnifies the error of the moments.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.arithmetic.schemes import scale_of
from pcnum.arithmetic.trusted import Tolerance


class Expansion(NamedTuple):
    """`mean` and `variance` are [batch, classes]. `spoilt` is True for a row in which they could miss the tolerance."""

    mean: Tensor
    variance: Tensor
    spoilt: Tensor


def expand(log_joint: Tensor, spread: Tensor, errors: Tensor | float) -> Expansion:
    """From log(prior × mean) [batch, classes], log(1 + R), and each row's rounding error in those logarithms."""
    # R may overflow where π underflows, so each side takes its part of R's size while it is still a logarithm.
    log_plain, half = log_joint.log_softmax(1), spread.diagonal(0, 1, 2) / 2
    log_size = half[:, :, None] + half[:, None]
    relative = torch.where(spread > 1, (spread - log_size).exp() * -(-spread).expm1(), spread.expm1() / log_size.exp())
    own = torch.eye(half.shape[1], dtype=torch.bool, device=half.device)
    log_slopes = log_plain[:, :, None] + torch.where(own, _log_others(log_plain)[:, :, None], log_plain[:, None])
    sizes, log_slope_unit = _scaled(log_slopes + half[:, None])
    slopes = torch.where(own, sizes, -sizes)
    plain, log_plain_unit = _scaled((log_plain + half)[:, None])
    through, uncancelled = slopes @ relative, sizes @ relative.abs()
    log_errors = (errors + unit_roundoff(torch.float64) * (1 + 2 * half.amax(1))).log()

    def times(vectors: Tensor, log_unit: Tensor) -> tuple[Tensor, Tensor]:
        """gᵀ R v, and where its error could pass the tolerance, which is relative for results above 1."""
        values = (through * vectors).sum(2)
        log_values = values.abs().log() + log_unit
        log_terms = (uncancelled * vectors.abs()).sum(2).log() + log_unit
        spoilt = log_errors + log_terms.amax(1) > math.log(Tolerance.nats) + log_values.amax(1).clamp_min(0)
        return values.sign() * log_values.exp(), spoilt

    correction, mean_spoilt = times(plain, log_slope_unit + log_plain_unit)
    variance, variance_spoilt = times(slopes, 2 * log_slope_unit)
    return Expansion(log_plain.exp() - correction, variance, mean_spoilt | variance_spoilt)


def would_be_spoilt(log_mean: Tensor, spread: Tensor, errors: Tensor) -> Tensor:
    """`spoilt` under equal priors. No term exceeds 2 (1 - max π) max R, so most rows need no expansion."""
    log_rest = _log_others(log_mean.log_softmax(1)).amin(1)
    spoilt = (2 * errors).log() + log_rest + spread.amax((1, 2)) > math.log(Tolerance.nats)
    if spoilt.any():
        rows = spoilt.nonzero()[:, 0]
        spoilt[rows] = expand(log_mean[rows], spread[rows], errors[rows]).spoilt
    return spoilt


def _scaled(logs: Tensor) -> tuple[Tensor, Tensor]:
    """Numbers in units of the largest along the last axis, and the logarithm of that unit."""
    shift = scale_of(logs, -math.inf, 0)
    return (logs - shift).exp(), shift[..., 0]


def _log_others(terms: Tensor) -> Tensor:
    """For each term along the last axis, the sum of all the others. The largest term's would cancel as a difference."""
    top, shift = terms.argmax(-1, keepdim=True), scale_of(terms, -math.inf, 0)
    scaled = (terms - shift).exp()
    others = (scaled.sum(-1, keepdim=True) - scaled).log() + shift
    return others.scatter_(-1, top, terms.scatter(-1, top, -math.inf).logsumexp(-1, keepdim=True))
