"""The mean and covariance of every value under dropout, for each of the paper's treatments of covariance.

With R = Cov / (mean meanᵀ), a value is log(mean) and log(1 + R), and a product adds both. With the shares
s[a, i] = W[a, i] mean[i] / Σ_j W[a, j] mean[j] and q = 1 - p, sums a and b have

    R[a, b] = Σ_ij s[a, i] s[b, j] R[i, j] + (p / q) Σ_i s[a, i] s[b, i] (1 + R[i, i]),

where edge masks have the second term only if a = b. No term is negative, so nothing cancels. A mean of 0 has R = 0.

The paper differs in two ways. It drops edges, so it lacks the second term for a ≠ b, which the node masks of its code
need. And its variance of a product is a difference of nearly equal numbers, which cancels in float32.

R is relative because a mean can be as small as e^-1000, and log(1 + R) is held because R overflows in a deep circuit.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, ExtendedRange, normalised, relative_logs
from pcnum.arithmetic.precision import round_to, unit_roundoff
from pcnum.arithmetic.schemes import scale_of
from pcnum.arithmetic.trusted import ExtendedEvaluator, Tolerance
from pcnum.arithmetic.walk import map_parts, walk
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import LARGE, block_rows
from pcnum.uncertainty.masks import Dropout, FactoredProducts

_EXTENDED = ExtendedRange()
_CANCELLED = 2.0**-40  # the share of a variance that rounding can leave when another is subtracted from it


class Moments(NamedTuple):
    """`log_mean` is [regions, batch, components]. `spread`, log(1 + R), has a last axis that its treatment defines."""

    log_mean: Tensor
    spread: Tensor


Partitions = Sequence[Sequence[Moments]]


class LayerWeights(NamedTuple):
    """One layer's log weights [regions, outputs, inputs], and its rate of dropout."""

    weights: Tensor
    p: float


class LeafPrior:
    """A checked `relative_leaf_variance`."""

    def __init__(self, circuit: Circuit, relative_variance: Any) -> None:
        self.circuit = circuit
        given, shape = as_numpy(relative_variance, "relative_leaf_variance"), circuit.leaves.logits.shape[::2]
        if given.shape not in ((), shape):
            raise ValueError(
                f"relative_leaf_variance must be one number or have the shape {list(shape)}, not {list(given.shape)}"
            )
        if not (np.isfinite(given) & (given >= 0)).all():
            raise ValueError("relative_leaf_variance must be finite and not negative")
        self.table = np.broadcast_to(given.astype(np.float64), shape)

    def spread(self, codes: Tensor) -> Tensor | None:
        """The leaves' log(1 + R) as [regions, batch, components], or None if that is 0 throughout."""
        if not self.table.any():
            return None
        seen = ~self.circuit.leaves.inputs(codes.to(self.circuit.device)).isnan().all(2)
        return torch.from_numpy(np.log1p(self.table)).to(seen.device)[:, None] * seen[..., None]


@dataclass(frozen=True)
class Treatment(FactoredProducts, ABC):
    """The paper's moments, with one way to treat the covariances of a sum's inputs.

    Unless it says otherwise, it carries variances alone: `spread` is [..., 1].
    """

    dropout: Dropout

    def store(self, circuit: Circuit, dtype: torch.dtype) -> list[LayerWeights]:
        """Each layer's log weights in `dtype`, with its rate of dropout."""
        layers = zip(circuit.layers, self.dropout.rates(circuit), strict=True)
        return [LayerWeights(round_to(layer.weights().log(), dtype).mT.contiguous(), p) for layer, p in layers]

    def walk(
        self, circuit: Circuit, stored: Sequence[LayerWeights], log_leaves: Tensor, spread: Tensor | None
    ) -> Iterator[Moments]:
        """Every layer's moments, from the leaves' logarithms and log(1 + R). Leaves are independent.

        The means keep the dtype of `log_leaves`. Shares and spreads have that of the stored weights.
        """
        dtype = stored[0].weights.dtype
        spread = torch.zeros_like(log_leaves, dtype=dtype) if spread is None else round_to(spread, dtype)
        return walk(circuit, self, Moments(log_leaves, self.independent(spread)), stored)

    def independent(self, spread: Tensor) -> Tensor:
        """The spread of components that are independent, from each one's own."""
        return spread[..., None]

    def diagonal(self, spread: Tensor) -> Tensor:
        """Each component's own spread, without the covariances."""
        return spread

    def product(self, children: Sequence[Moments]) -> Moments:
        return Moments(*(reduce(torch.add, part) for part in zip(*children, strict=True)))

    def nodes(self, partitions: Partitions) -> Moments:
        """The mean and the variance of every product node."""
        means = [_outer_sum([factor.log_mean for factor in factors]) for factors in partitions]
        spreads = [_outer_sum([self.diagonal(factor.spread) for factor in factors]) for factors in partitions]
        return Moments(torch.cat(means, 2), torch.cat(spreads, 2))

    def layer_sums(self, stored: LayerWeights, products: Any) -> Moments:
        partitions = self.partitions(products)
        nodes = self.nodes(partitions)
        # The shift comes off in float64, so that the shares' dtype rounds only distances from the largest input.
        shift = scale_of(nodes.log_mean, -math.inf, 0)
        terms = stored.weights[:, None] + (nodes.log_mean - shift).to(stored.weights.dtype)[:, :, None]
        total = terms.logsumexp(3)
        shares = terms.sub_(total.masked_fill(total == -math.inf, 0)[..., None])  # a sum of 0 has shares of 0
        spread = self.spread(shares, nodes.spread, _log_odds(stored.p), partitions)
        return Moments(total + shift + math.log1p(-stored.p), spread)

    @abstractmethod
    def spread(self, shares: Tensor, nodes: Tensor, log_odds: float, partitions: Partitions) -> Tensor:
        """The sums' spread, from log shares [regions, batch, outputs, inputs], the nodes' spread, and log(p / q)."""

    @abstractmethod
    def matrix(self, spread: Tensor) -> Tensor:
        """The spread of every pair of components."""


def _log_odds(p: float) -> float:
    return math.log(p) - math.log1p(-p) if p else -math.inf


def softplus(values: Tensor) -> Tensor:
    """log(1 + e^x), without the threshold of torch's own."""
    return torch.logaddexp(values, values.new_zeros(()))


def log_expm1(values: Tensor) -> Tensor:
    """log(e^x - 1), the inverse of `softplus`."""
    return values + (-(-values).expm1()).log()


def _outer_sum(factors: Sequence[Tensor]) -> Tensor:
    """The logarithm of an outer product along axis 2, the last factor changing fastest."""
    return reduce(lambda a, b: (a[:, :, :, None] + b[:, :, None]).flatten(2, 3), factors)


def _alone(shares: Tensor, spread: Tensor, log_odds: float) -> Tensor:
    """log R of sums whose inputs are uncorrelated."""
    return (2 * shares + torch.logaddexp(log_expm1(spread), log_odds + spread)[:, :, None]).logsumexp(3)


def _crossed(shares: Tensor, spread: Tensor) -> Tensor:
    """log Σ s[i] s[j] √(R[i] R[j]) over i ≠ j: the most that covariances can add to a sum's R, or take from it."""
    terms = shares + log_expm1(spread)[:, :, None] / 2
    first, largest = terms.max(3, keepdim=True)
    second = scale_of(terms.scatter_(3, largest, -math.inf), -math.inf, 0)
    others = terms.sub_(second).exp_()
    total = others.sum(3, keepdim=True)
    among_others = total.square() - others.square_().sum(3, keepdim=True)  # what cancels here is small beside `total`
    return (first + second + (2 * total + (second - first).clamp_max(0).exp() * among_others).log())[..., 0]


def _geometric_means(spread: Tensor) -> Tensor:
    half = log_expm1(spread) / 2
    return half[..., :, None] + half[..., None, :]


class Ignored(Treatment):
    """Every covariance is taken as 0, as if each sum had its own copy of its inputs: the paper's copy-paste.

    Dropout makes no covariance negative, so this is a lower bound too, and a tighter one than `Lower`.
    """

    def spread(self, shares: Tensor, nodes: Tensor, log_odds: float, partitions: Partitions) -> Tensor:
        return softplus(_alone(shares, nodes[..., 0], log_odds))[..., None]

    def matrix(self, spread: Tensor) -> Tensor:
        return spread[..., 0].diag_embed()


class Upper(Treatment):
    """Every covariance is the largest that the Cauchy-Schwarz inequality allows."""

    def spread(self, shares: Tensor, nodes: Tensor, log_odds: float, partitions: Partitions) -> Tensor:
        inherited = 2 * (shares + log_expm1(nodes).mT / 2).logsumexp(3)
        return softplus(torch.logaddexp(inherited, log_odds + (2 * shares + nodes.mT).logsumexp(3)))[..., None]

    def matrix(self, spread: Tensor) -> Tensor:
        return softplus(_geometric_means(spread[..., 0]))


class Lower(Treatment):
    """Every covariance is the smallest that it allows. That takes the upper bounds, so `spread` is (lower, upper).

    Two more facts tighten it: a variance is not negative, and values that are not negative have R ≥ -1.
    """

    def independent(self, spread: Tensor) -> Tensor:
        return torch.stack([spread, spread], 3)

    def spread(self, shares: Tensor, nodes: Tensor, log_odds: float, partitions: Partitions) -> Tensor:
        low, high = nodes.unbind(3)
        own, crossed = _alone(shares, low, -math.inf), _crossed(shares, high)
        inherited = torch.where(own > crossed, own + (-(crossed - own).expm1()).log(), -math.inf)
        lower = softplus(torch.logaddexp(inherited, log_odds + (2 * shares + low[:, :, None]).logsumexp(3)))
        # What rounding leaves of the difference matters only where the masks add no variance that would dwarf it.
        if ((crossed < own + _CANCELLED) & (own + math.log(_CANCELLED / Tolerance.nats) > lower)).any():
            raise ValueError(
                "the lower bound is a difference of variances that are too large for float64 to resolve it; "
                "covariance='ignored' gives a tighter lower bound, without a difference"
            )
        upper = Upper(self.dropout).spread(shares, high[..., None], log_odds, partitions)
        return torch.cat([lower[..., None], upper], 3)

    def matrix(self, spread: Tensor) -> Tensor:
        bound = _geometric_means(spread[..., 1])
        return torch.where(bound < 0, (-bound.exp()).log1p(), -math.inf).diagonal_scatter(spread[..., 0], 0, -2, -1)


class Exact(Treatment):
    """Every covariance, from the structure. The regions form a tree, so only a region's own components have any."""

    def store(self, circuit: Circuit, dtype: torch.dtype) -> list[LayerWeights]:
        if not circuit.is_tree:
            raise ValueError(
                "covariances can be carried only if the regions form a tree, and this circuit's partitions share some; "
                "take covariance='ignored', a bound, or Monte Carlo"
            )
        return super().store(circuit, dtype)

    def independent(self, spread: Tensor) -> Tensor:
        return spread.diag_embed()

    def diagonal(self, spread: Tensor) -> Tensor:
        return spread.diagonal(0, 2, 3)[..., None]

    def matrix(self, spread: Tensor) -> Tensor:
        return spread

    def spread(self, shares: Tensor, nodes: Tensor, log_odds: float, partitions: Partitions) -> Tensor:
        """Scaled by √(1 + R[i, i]), and each sum by its largest term, it is all matrix products of numbers up to 1."""
        terms = shares + nodes.mT / 2
        shift = scale_of(terms, -math.inf, 0)
        terms, log_scale = (terms - shift).exp_(), shift + shift.mT
        own = terms @ terms.mT if self.dropout.masks == "node" else terms.square().sum(3).diag_embed()
        pieces = zip(terms.chunk(len(partitions), 3), partitions, strict=True)
        inherited = reduce(torch.add, (_inherited(piece, factors) for piece, factors in pieces))
        # `inherited` is symmetric but for rounding, and a covariance matrix must be so exactly.
        spread = softplus(((inherited + inherited.mT) / 2 + math.exp(log_odds) * own).log() + log_scale)
        # Terms have underflowed unseen where two sums vary hugely, and hardly together.
        lost = math.log(terms.shape[3] ** 2 * (1 + math.exp(log_odds)) * torch.finfo(terms.dtype).tiny)
        doubtful = (log_scale + lost > spread + math.log(unit_roundoff(terms.dtype))).nonzero()
        if len(doubtful):
            for entries in doubtful.split(block_rows(terms.shape[3] ** 2, terms.device, LARGE // 2)):
                spread[entries.unbind(1)] = self._by_terms(entries, shares, nodes, log_odds, partitions)
        return spread

    def _by_terms(self, entries: Tensor, shares: Tensor, nodes: Tensor, log_odds: float, groups: Partitions) -> Tensor:
        """The spread at `entries` (region, row, a, b), with a logarithm for every term: slow, but none underflows."""
        region, row, a, b = entries.unbind(1)
        first, second = shares[region, row, a], shares[region, row, b]
        total = log_odds + (first + second + nodes[region, row, :, 0]).logsumexp(1)
        if self.dropout.masks == "edge":
            total.masked_fill_(a != b, -math.inf)
        for left, right, factors in zip(first.chunk(len(groups), 1), second.chunk(len(groups), 1), groups, strict=True):
            pairs = reduce(_kronecker_sum, (factor.spread[region, row] for factor in factors))
            total = torch.logaddexp(total, (left[:, :, None] + right[:, None] + log_expm1(pairs)).logsumexp((1, 2)))
        return softplus(total)


def _kronecker_sum(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, :, None, :, None] + b[:, None, :, None, :]).flatten(3).flatten(1, 2)


def _inherited(terms: Tensor, factors: Sequence[Moments]) -> Tensor:
    """terms R termsᵀ for one partition, a factor at a time: R = R₁ ⊗ (1 + R₂) + 1 ⊗ R₂, with each factor scaled."""

    def through(values: Tensor, matrix: Tensor) -> Tensor:
        """Apply a matrix to the last factor's axis, and make that the first."""
        turned = values.reshape(*terms.shape[:2], -1, matrix.shape[2]) @ matrix
        return turned.view(*terms.shape[:3], -1, matrix.shape[2]).mT.flatten(3)

    if not any(factor.spread.any() for factor in factors):
        return terms.new_zeros(*terms.shape[:3], terms.shape[2])
    varying, constant = None, terms
    for place, (_, spread) in reversed(list(enumerate(factors))):
        half = spread.diagonal(0, 2, 3) / 2
        log_scale = half[..., :, None] + half[..., None, :]
        whole = (spread - log_scale).exp()
        new = through(constant, whole * -(-spread).expm1())
        varying = new if varying is None else new + through(varying, whole)
        if place:
            constant = through(constant, (-log_scale).exp())
    assert varying is not None
    return varying @ terms.mT


TREATMENTS: dict[str, type[Treatment]] = {"exact": Exact, "upper": Upper, "lower": Lower, "ignored": Ignored}


class ExtendedMoments(NamedTuple):
    """`Moments` whose mean is an `Extended` value."""

    mantissa: Tensor
    exponent: Tensor
    spread: Tensor

    @property
    def mean(self) -> Extended:
        """The mantissa and the exponent together."""
        return Extended(self.mantissa, self.exponent)


class ExtendedTreatment(FactoredProducts):
    """What `treatment` defines, with an exponent for each mean: the slowest way, which no far input can spoil.

    The means' ratios are then exact. The shares and spreads are the treatment's own, in float64.
    """

    def __init__(self, circuit: Circuit, treatment: Treatment) -> None:
        self.circuit, self.treatment, self.evaluator = circuit, treatment, ExtendedEvaluator(circuit)

    def root(self, codes: Tensor, spread: Tensor | None) -> ExtendedMoments:
        """The heads' moments, from the inputs and the leaves' log(1 + R)."""
        mantissa, exponent = self.evaluator.leaves(self.evaluator.stored[0], codes)
        spread = self.treatment.independent(torch.zeros_like(mantissa) if spread is None else spread)
        leaves = ExtendedMoments(mantissa, exponent, spread)
        layers = zip(self.evaluator.stored[1:], self.treatment.dropout.rates(self.circuit), strict=True)
        *_, root = walk(self.circuit, self, leaves, layers)
        return ExtendedMoments(*(part[0] for part in root))

    def product(self, children: Sequence[ExtendedMoments]) -> ExtendedMoments:
        spread = torch.stack([child.spread for child in children]).sum(0)
        return ExtendedMoments(*_EXTENDED.product([child.mean for child in children]), spread)

    def layer_sums(self, stored: tuple[Extended, float], products: Any) -> ExtendedMoments:
        (weights, p), partitions = stored, self.partitions(products)
        nodes = _EXTENDED.concatenate([_EXTENDED.outer([factor.mean for factor in factors]) for factors in partitions])
        weights = map_parts(lambda part: part.transpose(1, 2)[:, None], weights)
        terms = _EXTENDED.product([weights, map_parts(lambda part: part[:, :, None], nodes)])
        rounded = [
            [Moments(_EXTENDED.read(factor.mean), factor.spread) for factor in factors] for factors in partitions
        ]
        total, log_shares = _total(terms)
        spread = self.treatment.spread(log_shares, self.treatment.nodes(rounded).spread, _log_odds(p), rounded)
        return ExtendedMoments(*normalised(total.mantissa * (1 - p), total.exponent), spread)


def _total(terms: Extended) -> tuple[Extended, Tensor]:
    """The sums along the last axis, and the logarithms of the terms' shares. A sum of 0 has shares of 0."""
    logs = relative_logs(terms)
    first, place = logs.max(3, keepdim=True)
    logs -= first.masked_fill(first == -math.inf, 0)
    times = logs.exp().sum(3, keepdim=True).clamp_min(1)  # the largest term, unless all are 0
    exponent = terms.exponent.take_along_dim(place[..., None], 3)
    return normalised((terms.mantissa.gather(3, place) * times)[..., 0], exponent[:, :, :, 0]), logs - times.log()
