"""How small and how large a circuit's values can be, over all inputs and masks: one more arithmetic on the walk.

It follows ProbLP (Shah et al., DAC 2019), and adds how far a value can lie below the largest of its region, which is
what makes a scaled scheme underflow. All sizes are natural logarithms, and none depends on a scheme or a format.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import strict
from pcnum.arithmetic.walk import join, repeat_components, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.layers import Layer
from pcnum.circuit.leaves import Leaves
from pcnum.circuit.limits import MEDIUM, block_rows, require_memory

INF = math.inf


class Range(NamedTuple):
    """What holds of some values on every input. In a product, each field is the sum of its children's.

    A product's unit is the product of its children's largest components. A mixture's is its partitions' largest unit.
    """

    least: Tensor  # of a component where it is not 0; inf if it always is
    most: Tensor
    zeros: Tensor  # 0 if it never is
    gap: Tensor  # the most that it lies below the unit, unless it is 0
    own_gap: Tensor  # the same, below its own partition's unit
    low: Tensor  # for each region: these two enclose 0, and every product of some of the factors that is not 0
    high: Tensor
    factors: Tensor
    scale: Tensor  # the size of a region's scale. Where all its values are 0, it keeps the sum of its children's

    @classmethod
    def of(cls, least: Tensor, most: Tensor, zeros: Tensor, gap: Tensor, scale: Tensor) -> Self:
        low, high, gap = -_largest(-least), _largest(most), gap.masked_fill(most == -INF, 0)
        return cls(
            least, most, zeros.double(), gap, gap, low, high, torch.ones_like(low), scale.maximum(high.maximum(-low))
        )


class Extremes(NamedTuple):
    """The worst that a layer's regions meet, each as [regions, 1, 1]. A leaf counts as a sum of one term."""

    terms: int
    factors: Tensor
    roundings: Tensor  # of a plain sum: one for weights other than 0 and 1, and one for a result that is no mere copy
    lightest: Tensor  # these two enclose 0, and every weight that is not 0
    heaviest: Tensor
    heaviness: Tensor  # of a row of weights in sum, and at least 0
    low: Tensor  # of the products and the sums, as in `Range`
    high: Tensor
    spread: Tensor  # how far a product lies below the unit
    depth: Tensor  # how far a sum lies below the unit
    top_depth: Tensor  # how far a sum lies below the largest product
    gap: Tensor  # how far a sum lies below the largest sum
    scale: Tensor

    @property
    def reach(self) -> Tensor:
        """The size of any logarithm."""
        return torch.maximum(-self.low, self.high)


def _largest(values: Tensor) -> Tensor:
    """Of each region's values, and 0."""
    return values.amax((1, 2), keepdim=True).relu()


class _Ranges(NamedTuple):
    """The arithmetic. It is given each layer itself in place of its weights, and notes its `extremes`."""

    extremes: list[Extremes]

    def product(self, children: Sequence[Range]) -> Range:
        return Range(*(reduce(torch.add, parts) for parts in zip(*children, strict=True)))

    def outer(self, children: Sequence[Range]) -> Range:
        return self.product([repeat_components(child, place, len(children)) for place, child in enumerate(children)])

    def concatenate(self, partitions: Sequence[Range]) -> Range:
        joined = join(partitions, 2)  # ranges do not say how two partitions vary together, so the worst of both meet
        return joined._replace(gap=(_largest(joined.high) - joined.least).relu())

    def layer_sums(self, layer: Layer, products: Range) -> Range:
        weights = layer.weights()
        logs, terms, dead = weights.log(), weights.shape[1], products.most.mT == -INF
        unused = dead | (weights == 0)
        unsure = unused | (products.zeros.mT > 0)

        def least_sum(least: Tensor) -> Tensor:
            """A sum that is not 0 has at least one term, and all the terms that are never 0."""
            one = (logs + least.mT).masked_fill(unused, INF).amin(1, keepdim=True)
            return one.maximum((logs + least.mT).masked_fill(unsure, -INF).logsumexp(1, keepdim=True))

        least, most = least_sum(products.least), (logs + products.most.mT).logsumexp(1, keepdim=True)
        # Some product is the largest, and some lies in the partition that gives the unit. Any may be that one, so
        # these two hold only for rows without a 0. A copy of the first partition, which pads a sum, adds no case.
        children = layer.child_regions.reshape(len(logs), -1, layer.child_regions.shape[-1])
        copies = (children == children[:, :1]).all(2) & (np.arange(children.shape[1]) > 0)
        skipped = dead | torch.tensor(copies.repeat(terms // children.shape[1], 1)[..., None], device=logs.device)
        below_top, below_unit = (
            (gap - logs).masked_fill(skipped, -INF).amax(1, keepdim=True) for gap in (0, products.own_gap.mT)
        )
        depth = below_unit.minimum(-least_sum(-products.gap)).masked_fill(most == -INF, 0)
        # Two sums of the same inputs are no farther apart than their weights. This keeps gaps from growing with depth.
        apart = (logs.amax(2, keepdim=True) - logs).nan_to_num(0, INF).masked_fill(dead, 0).amax(1, keepdim=True)
        heaviness = _largest(logs.logsumexp(1, keepdim=True))
        gap = apart.minimum(heaviness + depth).minimum(most.amax(2, keepdim=True) - least)
        sums = Range.of(least, most, unsure.all(1, keepdim=True), gap, _largest(products.scale))
        inexact = _largest(((weights != 0) & (weights != 1)).double())
        extremes = Extremes(
            terms=terms,
            factors=_largest(products.factors),
            roundings=inexact + (inexact if terms == 1 else 1),
            lightest=-_largest(-logs.nan_to_num(neginf=0)),
            heaviest=_largest(logs),
            heaviness=heaviness,
            low=-_largest(-products.low.minimum(sums.low)),
            high=_largest(products.high.maximum(sums.high)),
            spread=_largest(products.gap),
            depth=_largest(depth),
            top_depth=_largest(depth.minimum(below_top)),
            gap=_largest(sums.gap),
            scale=sums.scale,
        )
        self.extremes.append(extremes)
        return sums


def _cases(leaves: Leaves) -> Tensor:
    """Codes in which every leaf takes each of its values, the marginalised one too."""
    cases = [np.zeros(0) for _ in leaves.sizes]
    for variable, values in zip(leaves.scopes[:, 0].tolist(), leaves.cases(), strict=True):
        cases[variable] = np.union1d(cases[variable], values)
    rows = 1 + max(map(len, cases))
    require_memory(8 * rows * len(cases), "listing the values of this circuit's leaves")
    codes = np.full((rows, len(cases)), leaves.missing)
    for variable, values in enumerate(cases):
        codes[: len(values), variable] = values
    return torch.from_numpy(codes)


def _of_leaves(leaves: Leaves) -> tuple[Range, Extremes]:
    weights, worst = leaves.weights(), torch.tensor(-INF, dtype=torch.float64, device=leaves.logits.device)
    for codes in _cases(leaves).split(block_rows(leaves.logits[:, 0].numel(), weights.device, MEDIUM)):
        logs = leaves.log_values(weights, codes.to(weights.device), torch.float64)
        zero = logs == -INF
        smallness, gap = ((top - logs).masked_fill(zero, -INF) for top in (0, logs.amax(2, keepdim=True)))
        worst = worst.maximum(torch.stack([smallness, logs, zero, gap, ~zero & (logs != 0)]).amax(2, keepdim=True))
    smallness, most, zeros, gap, inexact = worst
    none = torch.zeros_like(most[..., :1])
    value = Range.of(-smallness, most, zeros, gap, none)
    depth = -value.low if leaves.tabulated else none  # a table is stored as it is, and any other leaf is scaled first
    sizes = value.low, value.high, none, depth, depth, _largest(value.gap), value.scale
    return value, Extremes(1, value.factors, _largest(inexact), none, none, none, *sizes)


def extremes_of(circuit: Circuit) -> list[Extremes]:
    """Of the leaves and of each layer."""
    circuit.check_parameters()
    require_memory(64 * max(layer.logits.numel() for layer in circuit.layers), "finding ranges", circuit.device)
    with torch.no_grad(), strict(circuit.device):
        leaves, extremes = _of_leaves(circuit.leaves)
        ranges = _Ranges([extremes])
        for _ in walk(circuit, ranges, leaves, circuit.layers):
            pass
    return ranges.extremes
