"""Leaves for real numbers: products of normal densities."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.leaves.base import U64, BatchStatistics, Leaves, Modes
from pcnum.circuit.limits import CACHED, MAX_REAL, block_rows, positive_number
from pcnum.circuit.weights import select

_NEAR_LIMIT = 1e-9  # how near EM takes a variance to a limit, which no finite logit reaches


class Gaussians(NamedTuple):
    """Gaussian leaves as arrays. Each component of a region is a product of one normal density for each variable.

    Args:
        scopes: Each region's variables, [regions, width], padded with -1.
        means: [regions, components, width].
        variances: [regions, components, width].
    Example:
        >>> leaf = pcnum.Gaussians([[0]], means=[[[0.0]]], variances=[[[1.0]]])
        >>> round(pcnum.Circuit.from_arrays(leaf, [([[0]], [[[1.0]]])])([[0.0]]).item(), 4)
        -0.9189
    """

    scopes: np.ndarray
    means: np.ndarray
    variances: np.ndarray


class GaussianLeaves(Leaves):
    """`logits` is [regions, 2 × width, components]: the means, then a free number for each variance.

    That is the variance's logarithm, or with a `variance_range` the logit of its place in that range. `weights()` are
    the float64 means, then the variances.
    """

    kind = "gaussian"
    arrays_type = Gaussians
    fault = "a mean or variance is not finite"

    def __init__(
        self, logits: Tensor, correction: Tensor | None, scopes: Any, variance_range: Sequence[float] | None = None
    ) -> None:
        super().__init__(logits, None, scopes)
        if 2 * self.scopes.shape[1] != logits.shape[1]:
            raise ValueError(f"scopes must have the width {logits.shape[1] / 2:g}, not {self.scopes.shape[1]}")
        if variance_range is not None:
            ends = as_numpy(variance_range, "variance_range")
            if ends.shape != (2,) or not 0 < ends[0] <= ends[1] < math.inf:
                raise ValueError(
                    f"variance_range must be two finite numbers with 0 < low <= high, not {variance_range!r}"
                )
            self.variance_range = float(ends[0]), float(ends[1])

    @classmethod
    def from_arrays(cls, given: Gaussians, first_region: int) -> Self:
        scopes, means, variances = (as_numpy(array, name) for name, array in given._asdict().items())
        if means.ndim != 3 or means.shape != variances.shape or scopes.shape != means.shape[::2] or not means.size:
            raise ValueError(
                "Gaussian leaves need scopes [regions, width], and means and variances [regions, components, width], "
                f"not {list(scopes.shape)}, {list(means.shape)} and {list(variances.shape)}"
            )
        held = scopes[:, None] >= 0
        means, variances = np.where(held, means.astype(float), 0), np.where(held, variances.astype(float), 1)
        bad = ~((np.abs(means) <= MAX_REAL) & (variances >= MAX_REAL**-2) & (variances <= MAX_REAL**2))
        if bad.any():
            place = tuple(np.argwhere(bad)[0])
            raise ValueError(
                f"region {first_region + place[0]} (a leaf), row {place[1]}: the mean is {means[place]} and the "
                f"variance {variances[place]}, but a mean is within ±{MAX_REAL:g}, and a variance from "
                f"{MAX_REAL**-2:g} to {MAX_REAL**2:g}"
            )
        return cls(torch.from_numpy(np.concatenate([means, np.log(variances)], 2)).mT.contiguous(), None, scopes)

    def to_arrays(self, weights: Tensor) -> Gaussians:
        return Gaussians(self.scopes.cpu().numpy().copy(), *np.split(weights.mT.contiguous().cpu().numpy(), 2, 2))

    def settings(self) -> dict[str, Any]:
        return {"scopes": self.scopes, "variance_range": self.variance_range}

    def fingerprint(self) -> dict[str, Tensor]:
        """In the form that stored checkpoints hold."""
        return {"scopes": self.scopes, "range": torch.tensor(self.variance_range or (), device="cpu")}

    def region_sizes(self) -> np.ndarray:
        return np.zeros(len(self.logits), np.int64)

    def weights(self) -> Tensor:
        means, free = self.logits.double().chunk(2, 1)
        return torch.cat([means, self._variances(free)], 1)

    def flows(self, weights: Tensor, gradient: Tensor) -> Tensor:
        """The gradient in the means themselves, and in the logarithms of the variances."""
        gradient.chunk(2, 1)[1].mul_(weights.chunk(2, 1)[1])
        return gradient

    def gradient(self, flows: Tensor) -> Tensor:
        free = self.logits.detach().double().chunk(2, 1)[1]
        if self.variance_range:
            low, high = self.variance_range
            flows.chunk(2, 1)[1].mul_((high - low) * free.sigmoid() * (-free).sigmoid() / self._variances(free))
        return flows.to(self.logits.dtype)

    def maximise(self, flows: Tensor, uses: Tensor, pseudo_count: float, statistics: BatchStatistics) -> None:
        """The pseudo-count stands for inputs that are distributed as the component is now.

        The flows are moments about the present mean, whose squares would cancel if the inputs lie far from it. Here
        every term of the variance is positive.
        """
        means, variances = self.weights().detach().chunk(2, 1)
        others = statistics.others + pseudo_count
        total = statistics.seen + others
        new, old = (statistics.seen / total).nan_to_num(0), (others / total).nan_to_num(1)
        centres, apart = new * statistics.mean + old * means, (statistics.mean - means).square()
        spread = (statistics.squares / total).nan_to_num(0) + old * variances + new * old * apart
        self._set(centres, spread)
        # The parameters' dtype may hold no mean so near. The best variance is the one about the mean that it holds.
        self._set(centres, spread + (self.weights().detach().chunk(2, 1)[0] - centres).square())

    def _set(self, means: Tensor, variances: Tensor) -> None:
        """Take these weights, as far as the limits of a variance allow."""
        if self.variance_range is None:
            free = variances.clamp_min(MAX_REAL**-2).log()
        else:
            low, high = self.variance_range
            free = ((variances - low) / (high - low)).nan_to_num().logit(_NEAR_LIMIT)
        self.logits.detach().copy_(torch.cat([means, free], 1))

    def can_collapse(self) -> np.ndarray:
        return np.full(len(self.logits), self.variance_range is None)

    def invalid(self) -> Tensor:
        means, variances = self.weights().detach().chunk(2, 1)
        return ~(means.isfinite() & (variances > 0) & (variances < math.inf)).all(1)

    def terms(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """μ, 1 / 2σ² and -log σ√(2π), each [regions, width, components]. All are 0 for padding."""
        means, variances = weights.chunk(2, 1)
        held = (self.scopes >= 0)[..., None]
        return means * held, held * 0.5 / variances, held * -0.5 * (2 * math.pi * variances).log()

    def log_values(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """Σ -(x - μ)² / 2σ² - log σ√(2π) over each scope.

        The square is multiplied out into matrix products, which are far quicker, only if what then cancels is below
        the rounding to `dtype` that follows.
        """
        means, precisions, constants = self.terms(weights)
        expand, centres = _cost_of_expanding(means, precisions, dtype) is not None, means.detach().mean(2, keepdim=True)
        if expand:
            means = means - centres
            constants, means = constants - precisions * means.square(), 2 * precisions * means
        columns, missing, found = codes.T.contiguous(), bool(codes.sum().isnan()), []
        step = block_rows(len(codes) * (means.shape[1] if expand else means[0].numel()), codes.device, CACHED)
        tables = (self.scopes.clamp_min(0), centres, means.mT, precisions.mT, constants.mT)
        for scope, centre, mean, precision, constant in zip(*(table.split(step) for table in tables), strict=True):
            # [regions, width, batch]. Padding picks some variable, and gives it no weight.
            picked = select(columns, scope.flatten()).view(*scope.shape, len(codes))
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

    def log_factors(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        means, precisions, constants = (term[:, None] for term in self.terms(weights))
        x = self.inputs(codes)[..., None]
        return (constants - precisions * (x.nan_to_num(0) - means).square()).masked_fill(x.isnan(), 0)

    def precise_log(self, region: int, parameters: list[float], values: list[float]) -> Decimal:
        width, total = self.scopes.shape[1], Decimal(0)
        for value, mean, variance in zip(values[:width], parameters, parameters[width:], strict=False):
            if not math.isnan(value):
                total += (Decimal(value) - Decimal(mean)) ** 2 / Decimal(variance)
                total += Decimal(math.log(2 * math.pi * variance))
        return -total / 2

    def draw(self, chosen: Tensor, rng: torch.Generator) -> Tensor:
        means, variances = chosen.chunk(2, 2)
        return torch.normal(means, variances.sqrt(), generator=rng)

    def modes(self, weights: Tensor) -> Modes:
        means, variances = weights.chunk(2, 1)
        return Modes(means, (2 * math.pi * variances).rsqrt())

    @torch.no_grad()
    def accuracy(self, weights: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        """A sum of n terms in float64, with r = (3n + 16) 2**-53.

        The squares have one sign, so the terms' sizes add up to at most |y| + 2K, where K is the largest
        Σ |log σ√(2π)|. Multiplying the squares out about the centre c adds 8r max Σ (μ - c)² / 2σ².
        """
        means, precisions, constants = self.terms(weights)
        error, width = _rounding(means), means.shape[1]
        sizes = float(constants.abs().sum(1).max())
        return 2 * error, error * (3 * sizes + width) + (_cost_of_expanding(means, precisions, dtype) or 0)

    def cancellation(self, weights: Tensor, codes: Tensor) -> Tensor:
        """It is largest if the squares are multiplied out."""
        means, variances = weights[:, None].chunk(2, 2)
        terms = (self.inputs(codes).abs()[..., None] + means.abs()).square() / variances + variances.log().abs() + 2
        return (self.scopes.shape[1] + 8) * terms.nansum(2).amax(2).sum(0)

    def _variances(self, free: Tensor) -> Tensor:
        if self.variance_range is None:
            return free.exp()
        low, high = self.variance_range
        return low + (high - low) * free.sigmoid()


def _rounding(means: Tensor) -> float:
    return (3 * means.shape[1] + 16) * U64


@torch.no_grad()
def _cost_of_expanding(means: Tensor, precisions: Tensor, dtype: torch.dtype) -> float | None:
    """The error that multiplying out would add, or None if that is too much for `dtype`."""
    spread = float((precisions * (means - means.mean(2, keepdim=True)).square()).sum(1).max())
    error = 8 * _rounding(means) * spread
    return error if dtype != torch.float64 and error < torch.finfo(torch.float32).eps / 2 else None


class StandardisedLeaves(GaussianLeaves):
    """Gaussians for a table's columns, whose logits count in each column's standard deviations from its mean.

    So one learning rate suits every column, and the inputs keep their own units. A variance is the column's own times
    `floor` + exp(free number).
    """

    kind = "standardised gaussian"

    def __init__(
        self, logits: Tensor, correction: Tensor | None, scopes: Any, centres: Any, scales: Any, floor: float
    ) -> None:
        super().__init__(logits, None, scopes)
        self.units, self.floor = np.array([centres, scales], np.float64), positive_number("floor", floor)
        if self.units.shape != (2, len(logits)) or not (np.isfinite(self.units).all() and self.units[1].min() > 0):
            raise ValueError("standardised leaves need a finite centre and a positive scale for each region")

    def settings(self) -> dict[str, Any]:
        centres, scales = self.units.tolist()
        return {"scopes": self.scopes, "centres": centres, "scales": scales, "floor": self.floor}

    fingerprint = Leaves.fingerprint

    def _units(self) -> Tensor:
        """They are no buffer, which `circuit.float()` would round."""
        return torch.tensor(self.units, device=self.logits.device)[..., None, None]

    def weights(self) -> Tensor:
        (means, free), (centres, scales) = self.logits.double().chunk(2, 1), self._units()
        return torch.cat([centres + scales * means, scales.square() * (self.floor + free.exp())], 1)

    def gradient(self, flows: Tensor) -> Tensor:
        (pulls, widenings), free = flows.chunk(2, 1), self.logits.detach().double().chunk(2, 1)[1]
        shares = (free - math.log(self.floor)).sigmoid()  # of the variance that lies above the floor
        return torch.cat([pulls * self._units()[1], widenings * shares], 1).to(self.logits.dtype)

    def _set(self, means: Tensor, variances: Tensor) -> None:
        centres, scales = self._units()
        free = (variances / scales.square() - self.floor).clamp_min(_NEAR_LIMIT).log()
        self.logits.detach().copy_(torch.cat([(means - centres) / scales, free], 1))

    def can_collapse(self) -> np.ndarray:
        return np.zeros(len(self.logits), bool)
