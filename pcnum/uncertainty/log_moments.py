"""The mean and covariance of every value's logarithm under dropout: an approximation, where `treatments` is exact.

A value's own moments are ruled by the rare passes that drop little. A posterior depends on typical passes, and the
moments of the logarithm describe those. A product adds them exactly. For a sum with shares s at its inputs' means:

- The inputs' noise Σ passes through as s Σ sᵀ, and lifts the mean by Jensen's gap, to second order.
- Input i's mask, with all others at their mean q, adds log(1 + s p / q) if it is 1 and log(1 - s) if it is 0. These
  effects are taken to add up.

A drop is a rare large loss, which the next sum partly makes up from its other inputs. A linear step misses that, and
overstates the variance. So the masks' variance is multiplied by `damping`, which was chosen on validation images.

Far from the data, the noise that a region's components share dwarfs the rest, and a softmax sees only the rest. So a
`spread` holds each variance on its diagonal, and beside it Var[a - b] in place of the covariance of a and b.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import scale_of
from pcnum.circuit.limits import positive_number
from pcnum.uncertainty.logarithms import outer_sum
from pcnum.uncertainty.mantissas import Window, window
from pcnum.uncertainty.masks import LayerWeights
from pcnum.uncertainty.treatments import CovarianceArithmetic, Moments, Partitions

DAMPING = 0.7
"""The default factor on the variance that masks add."""


class Shares(NamedTuple):
    """Each input's share s of its sum, [regions, batch, outputs, inputs], and the place of the largest.

    `log_rest` is log(1 - s) for the largest, however near s is to 1, or 0 for a sum with no other input above 0.
    `differences` holds log_rest[a] - log_rest[b] for every pair of sums.
    """

    shares: Tensor
    largest: Tensor
    log_rest: Tensor
    differences: Tensor


@dataclass(frozen=True)
class LogMoments(CovarianceArithmetic):
    """A value is the mean of the logarithm, and its noise. A sum's last input above 0 is never dropped."""

    damping: float = DAMPING

    sensitivity: ClassVar[float] = 0.25  # the most that a variance adds to Jensen's gap

    def __post_init__(self) -> None:
        object.__setattr__(self, "damping", positive_number("damping", self.damping))

    def layer_sums(self, stored: LayerWeights, products: Any) -> Moments:
        partitions = self.partitions(products)
        inputs = torch.cat([outer_sum([factor.log_mean for factor in factors]) for factors in partitions], 2)
        shift = scale_of(inputs, -math.inf, 0)
        total, shares = _shares(stored.weights[:, None] + (inputs - shift).to(stored.weights.dtype)[:, :, None])
        lift, spread = self.noise(shares, partitions, stored.p)
        return Moments(shift + total + stored.p * shares.log_rest + lift, spread)

    def noise(self, shares: Shares, partitions: Partitions, p: float) -> tuple[Tensor, Tensor]:
        """What noise adds to the log means, besides p × `log_rest`, and the spread. It overwrites the shares."""
        lift, spread = _inherited(shares.shares, partitions)
        if not p:
            return lift, spread
        q = 1 - p
        dropped = shares.shares.neg().log1p_().scatter_(3, shares.largest, 0)
        effects = shares.shares.mul_(p / q).log1p_().sub_(dropped)
        lift += math.log1p(-p) + q * effects.sum(3) + dropped.sum(3)
        return lift, spread.add_(self._of_masks(effects, shares), alpha=self.damping * p * q)

    def _of_masks(self, effects: Tensor, shares: Shares) -> Tensor:
        """The spread that masks of variance 1 give. The largest input's `effects` still lack `log_rest`."""
        _, largest, log_rest, differences = shares
        own = effects.gather(3, largest)
        of_largest = log_rest * (log_rest - 2 * own[..., 0])
        if self.dropout.masks == "edge":
            variances = effects.square_().sum(3) + of_largest
            return _with_diagonal(_pair_sums(variances), variances)
        products = effects @ effects.mT
        squares = products.diagonal(0, 2, 3)
        excess = own - effects.gather(3, largest.mT.expand_as(products)).mT  # a's effect less b's, at a's largest input
        apart = log_rest[..., None] * (log_rest[..., None] - 2 * excess)
        both = torch.where(largest == largest.mT, differences * (differences - 2 * excess), apart + apart.mT)
        return _with_diagonal(_pair_sums(squares) - 2 * products + both, squares + of_largest)


def variances_of_differences(spread: Tensor) -> Tensor:
    """From a `LogMoments` spread, Var[a - b] for every pair of components."""
    return _with_diagonal(spread.clone(), spread.new_zeros(()))


def covariances(spread: Tensor) -> Tensor:
    """The covariance matrices that a `LogMoments` spread stands for."""
    return (_pair_sums(spread.diagonal(0, -2, -1)) - variances_of_differences(spread)) / 2


def _pair_sums(values: Tensor) -> Tensor:
    return values[..., :, None] + values[..., None, :]


def _with_diagonal(matrices: Tensor, diagonal: Tensor) -> Tensor:
    matrices.diagonal(0, -2, -1).copy_(diagonal)
    return matrices


def _inherited(shares: Tensor, partitions: Partitions) -> tuple[Tensor, Tensor]:
    """Jensen's gap and the spread that the sums get from their inputs. Partitions and factors are independent."""
    gap = shares.new_zeros(shares.shape[:3])
    if not any(factor.spread.any() for factors in partitions for factor in factors):
        return gap, gap.new_zeros(*gap.shape, gap.shape[2])
    between, linear, masses = gap.new_zeros(*gap.shape, gap.shape[2]), [], []
    for piece, factors in zip(shares.chunk(len(partitions), 3), partitions, strict=True):
        average = torch.zeros_like(gap)
        for place, (_, noise) in enumerate(factors):
            width = noise.shape[2]
            own = piece.unflatten(3, (width**place, width, -1)).sum((3, 5))
            between += own @ variances_of_differences(noise) @ own.mT
            average += (own * noise.diagonal(0, 2, 3)[:, :, None]).sum(3)
        linear.append(average)
        masses.append(own.sum(3))
    variance, mass = torch.stack(linear, 3), torch.stack(masses, 3)  # a partition's part of each, for every sum
    mass = (mass / mass.sum(3, keepdim=True)).nan_to_num_(0)
    elsewhere = mass @ (1 - torch.eye(len(partitions), dtype=mass.dtype, device=mass.device))
    within = between.diagonal(0, 2, 3) / 2
    spread = between - _pair_sums(within)
    for part, weight in zip(variance.unbind(3), mass.unbind(3), strict=True):
        spread.addcmul_(part[..., :, None] - part[..., None, :], weight[..., :, None] - weight[..., None, :])
    return ((variance * elsewhere).sum(3) + within) / 2, _with_diagonal(spread, (variance * mass).sum(3) - within)


def _shares(terms: Tensor) -> tuple[Tensor, Shares]:
    """From a sum's log terms, which it overwrites: its logarithm, and its shares."""
    unit = Window(top=1.0, bottom=window(terms.dtype, 0).bottom)
    first, largest = terms.max(3, keepdim=True)
    second = scale_of(terms.scatter_(3, largest, -math.inf), -math.inf, 0)
    others = unit.exp(terms.sub_(second))
    log_others = others.sum(3, keepdim=True).log() + second
    total, alone = torch.logaddexp(first, log_others), log_others == -math.inf
    shares = unit.flush(others.mul_(unit.exp((second - total).masked_fill_(alone, 0))))
    shares.scatter_(3, largest, (first - total).exp().nan_to_num_(0))
    log_rest = (log_others - total).masked_fill_(alone, 0)
    return total[..., 0], Shares(shares, largest, log_rest[..., 0], log_rest - log_rest.mT)
