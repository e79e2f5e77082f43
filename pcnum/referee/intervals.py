"""Intervals around true log-probabilities, and how each kind of rounding widens them. See docs/bounds.md."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import EdgeLogSumExp
from pcnum.circuit.limits import MEDIUM, block_rows

_TRUSTED_SUM = 1e-150  # below it, terms that underflow in float64 could be a share of the sum


class Interval(NamedTuple):
    """The computed logarithm lies in [true - down - drift, true + up + drift]. `down` is inf if it may be lost.

    All are float64 [regions, batch, components], except that `drift`, the error of a scale that a region's components
    share, has one component. Where the truth is 0, so is the computed value, and `up` and `down` mean nothing.
    """

    true: Tensor
    up: Tensor
    down: Tensor
    drift: Tensor

    @classmethod
    def at(cls, true: Tensor) -> Self:
        return cls(true, torch.zeros_like(true), torch.zeros_like(true), torch.zeros_like(true[..., :1]))

    @classmethod
    def joined(cls, partitions: Sequence[Self]) -> Self:
        """Side by side. Their drifts differ, so each becomes an error of its own components."""
        values = [part.widened(part.drift, part.drift)[:3] for part in partitions]
        true, up, down = (torch.cat(side, 2) for side in zip(*values, strict=True))
        return cls(true, up, down, torch.zeros_like(partitions[0].drift))

    @property
    def top(self) -> Tensor:
        """The most that a region's largest logarithm can be, drift aside."""
        return (self.true + self.up).amax(-1, keepdim=True)

    @property
    def bottom(self) -> Tensor:
        """The least that it can be."""
        return (self.true - self.down).amax(-1, keepdim=True)

    def widened(self, up: Tensor | float, down: Tensor | float) -> Self:
        zero = self.true == -math.inf
        up, down = ((old + new).nan_to_num_(math.inf, math.inf) for old, new in ((self.up, up), (self.down, down)))
        return self._replace(up=up.masked_fill_(zero, 0), down=down.masked_fill_(zero, 0))

    def overflowing(self, where: Tensor) -> Self:
        """Where a value may become +inf, nothing is known of any value above it: even times 0, that gives NaN."""
        return self._replace(true=self.true.masked_fill(where, math.nan))

    def times(self, other: Self) -> Self:
        """The exact product."""
        return self._replace(true=self.true + other.true, drift=self.drift + other.drift).widened(other.up, other.down)

    def relative(self, error: float) -> Self:
        """The probability is multiplied by a factor within `error` of 1."""
        return self.widened(math.log1p(error), -math.log1p(-error) if error < 1 else math.inf)

    def absolute(self, log_error: Tensor | float, log_share: Tensor | float = math.inf) -> Self:
        """The probability moves by at most exp(log_error), and by at most exp(log_share) times itself."""
        against_truth = log_error - self.true
        most = torch.as_tensor(log_share, dtype=torch.float64, device=self.true.device)
        gain, loss = (torch.fmin(against_truth + side, most) for side in (-self.up, self.down))
        return self.widened(gain.logaddexp(torch.zeros_like(gain)), -torch.log1p(-loss.exp()))

    def logarithmic(self, error: float, origin: Tensor | float = 0) -> Self:
        """The logarithm moves by at most `error` times its distance from `origin`."""
        distance = self.true - origin
        return self.widened(error * (distance + self.up).abs(), error * (distance - self.down).abs())

    def mixed(self, weights: Tensor) -> Self:
        """The exact weighted sum. Each input's error counts with its share of the sum, and never more than in full."""
        if weights.shape[-1] == 1:  # as in most nodes of a sparse circuit
            return self.at(self.true + weights.mT.log())._replace(drift=self.drift).widened(self.up, self.down)
        largest = self.true.amax(-1, keepdim=True).nan_to_num(neginf=0)
        log_p = self.true - largest
        sums = log_p.exp() @ weights.mT
        true, doubtful = sums.log() + largest, sums < _TRUSTED_SUM * weights.sum(-1).clamp_min(1)[:, None]
        regions = doubtful.flatten(1).any(1).nonzero()[:, 0]
        for some in regions.split(block_rows(weights[0].numel() * sums.shape[1], sums.device, MEDIUM)):
            true[some] = EdgeLogSumExp().weighted_sum(weights[some].log(), self.true[some])

        def mean(terms: Tensor) -> Tensor:
            return (terms @ weights.mT / sums).masked_fill_(doubtful, math.nan)

        gained = mean((log_p + self.up).exp() * -torch.expm1(-self.up))
        lost, kept = mean(log_p.exp() * -torch.expm1(-self.down)), mean((log_p - self.down).exp())
        up = torch.fmin(gained.log1p(), self.up.amax(-1, keepdim=True))
        down = torch.fmin(-torch.where(lost < 0.5, torch.log1p(-lost), kept.log()), self.down.amax(-1, keepdim=True))
        return self.at(true)._replace(drift=self.drift).widened(up, down)
