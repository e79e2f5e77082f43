"""The log-densities of Gaussian leaves. Like a table of probabilities, they are float64, and a scheme rounds them."""

import math

import torch
from torch import Tensor

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.circuit.limits import CACHED, block_rows

_U64 = unit_roundoff(torch.float64)


def log_densities(scopes: Tensor, weights: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Σ -(x - μ)² / 2σ² - log σ√(2π) over each scope, as float64 [regions, batch, components]. A NaN is left out.

    `weights` holds the means and variances. The square is multiplied out into matrix products, which are far quicker,
    only if what then cancels is below the rounding to `dtype` that follows.
    """
    means, precisions, constants = gaussian_terms(scopes, weights)
    expand, centres = _cancelling(means, precisions, dtype) is not None, means.detach().mean(2, keepdim=True)
    if expand:
        means = means - centres
        constants, means = constants - precisions * means.square(), 2 * precisions * means
    columns, missing, found = x.T.contiguous(), bool(x.sum().isnan()), []
    step = block_rows(len(x) * (means.shape[1] if expand else means[0].numel()), x.device, CACHED)
    tables = (scopes.clamp_min(0), centres, means.mT, precisions.mT, constants.mT)
    for scope, centre, mean, precision, constant in zip(*(table.split(step) for table in tables), strict=True):
        # [regions, width, batch]. Padding picks some variable, and gives it no weight.
        picked = columns.index_select(0, scope.flatten()).view(*scope.shape, len(x))
        if expand:
            picked = picked - centre
        if missing:
            seen = (picked == picked).double()
            picked = picked.masked_fill(picked.isnan(), 0)
        total = constant @ seen if missing else constant.sum(2, keepdim=True)
        if expand:
            found.append(total.baddbmm(mean, picked).baddbmm(precision, picked * picked, alpha=-1))
        else:
            terms = (picked[:, None] - mean[..., None]).square() * precision[..., None]
            found.append(total - (terms * seen[:, None] if missing else terms).sum(2))
    return torch.cat(found).mT


@torch.no_grad()
def accuracy(scopes: Tensor, weights: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """(r, a) such that a log-density y from `log_densities` is within r |y| + a of the truth. See docs/bounds.md."""
    means, precisions, constants = gaussian_terms(scopes, weights)
    error, width = _rounding(means), means.shape[1]
    sizes = float(constants.abs().sum(1).max())
    return 2 * error, error * (3 * sizes + width) + (_cancelling(means, precisions, dtype) or 0)


def gaussian_terms(scopes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """μ, 1 / 2σ² and -log σ√(2π), each [regions, width, components]. The last two are 0 for padding."""
    means, variances = weights.chunk(2, 1)
    real = (scopes >= 0)[..., None]
    return means * real, real * 0.5 / variances, real * -0.5 * (2 * math.pi * variances).log()


def _rounding(means: Tensor) -> float:
    return (3 * means.shape[1] + 16) * _U64


def _cancelling(means: Tensor, precisions: Tensor, dtype: torch.dtype) -> float | None:
    """The error that multiplying out would add, or None if that is too much for `dtype`."""
    with torch.no_grad():
        spread = float((precisions * (means - means.mean(2, keepdim=True)).square()).sum(1).max())
    error = 8 * _rounding(means) * spread
    return error if dtype != torch.float64 and error < unit_roundoff(torch.float32) else None
