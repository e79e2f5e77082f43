"""The mean and covariance of every value's logarithm under dropout: an approximation, where `moments` is exact.

A value's own moments are ruled by the rare passes that drop little. A posterior depends on typical passes, and the
moments of the logarithm describe those. A product adds them exactly. For a sum with shares s at its inputs' means:

- The inputs' noise Σ passes through as s Σ sᵀ, and lifts the mean by Jensen's gap, to second order.
- Input i's mask, with all others at their mean q, adds log(1 + s p / q) if it is 1 and log(1 - s) if it is 0. These
  effects are taken to add up.

A drop is a rare large loss, which the next sum partly makes up from its other inputs. A linear step misses that, and
overstates the variance. So the masks' variance is multiplied by `damping`, which was chosen on validation images.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import scale_of
from pcnum.uncertainty.masks import Sums
from pcnum.uncertainty.scaled import window
from pcnum.uncertainty.treatments import Moments, Paired

DAMPING = 0.7


@dataclass(frozen=True)
class LogMoments(Paired):
    """A value is the mean of the logarithm, and its covariance. A sum's last input above 0 is never dropped."""

    damping: float = DAMPING

    def layer_sums(self, stored: Sums, products: Any) -> Moments:
        partitions, p, q = self.partitions(products), stored.p, 1 - stored.p
        inputs = self.nodes(partitions).log_mean
        shift = scale_of(inputs, -math.inf, 0)
        total, shares, dropped = _shares(stored.weights[:, None] + (inputs - shift)[:, :, None])
        covariance, variances = total.new_zeros(*total.shape, total.shape[2]), torch.zeros_like(total)
        for piece, factors in zip(shares.chunk(len(partitions), 3), partitions, strict=True):
            for place, (_, noise) in enumerate(factors):
                if noise.any():
                    width = noise.shape[2]
                    own = piece.unflatten(3, (width**place, width, -1)).sum((3, 5))
                    covariance += own @ noise @ own.mT
                    variances += (own * noise.diagonal(0, 2, 3)[:, :, None]).sum(3)
        mean = total + shift + (variances - covariance.diagonal(0, 2, 3)) / 2
        if p:
            effects = shares.mul_(p / q).log1p_().sub_(dropped)
            mean += math.log(q) + q * effects.sum(3) + dropped.sum(3)
            own = effects @ effects.mT if self.dropout.masks == "node" else effects.square().sum(3).diag_embed()
            covariance += self.damping * p * q * own
        return Moments(mean, covariance)


def _shares(terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From a sum's log terms: its logarithm, each share s, and log(1 - s), which is right however near s is to 1."""
    unit = window(terms.dtype, 0)._replace(top=1.0)
    first, top = terms.max(3, keepdim=True)
    second = scale_of(terms.scatter_(3, top, -math.inf), -math.inf, 0)
    others = unit.exp(terms.sub_(second))
    rest = others.sum(3, keepdim=True).log() + second
    total, alone = torch.logaddexp(first, rest), rest == -math.inf
    shares = unit.flush(others.mul_(unit.exp((second - total).masked_fill_(alone, 0))))
    dropped = shares.neg().log1p_().scatter_(3, top, (rest - total).masked_fill_(alone, 0))
    return total[..., 0], shares.scatter_(3, top, (first - total).exp().nan_to_num_(0)), dropped
