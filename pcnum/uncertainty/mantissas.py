"""Values as mantissas with one scale a region, and the batch as their last axis: the quickest form for outer products.

A processor is many times slower on subnormal numbers. So a region's largest mantissa is `top`, far above 1, and any
below the square root of the smallest normal number is 0. No product of two is then subnormal.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import CACHED, MEDIUM, block_rows


class Window(NamedTuple):
    """Mantissas are 0, or lie above `bottom`."""

    top: float
    bottom: float

    def flush(self, mantissas: Tensor) -> Tensor:
        """Set those up to `bottom` to 0, in place."""
        return torch.threshold_(mantissas, self.bottom, 0)

    def exp(self, logs: Tensor) -> Tensor:
        """top * e^logs, in place. The exponential is spared the results that would be flushed."""
        return self.flush(logs.clamp_min_(math.log(self.bottom / self.top / 2)).exp_().mul_(self.top))


@cache
def window(dtype: torch.dtype, headroom: int) -> Window:
    """A window whose `top` can grow by 2**headroom, and still be squared."""
    bottom = math.sqrt(torch.finfo(dtype).tiny)
    return Window(2.0**-headroom / bottom, bottom)


def widest_layer(circuit: Circuit) -> int:
    """The most values that one input has in a layer, or in one region's products."""
    return max(max(table.logits[:, 0].numel(), table.logits.shape[1]) for table in circuit.tables)


def rows_per_block(circuit: Circuit) -> int:
    """How many inputs to take at once: a whole number of vector registers, if memory allows."""
    size = block_rows(widest_layer(circuit), circuit.device, MEDIUM // 2)
    return size // 16 * 16 or size


def outer_sums(weights: Tensor, terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """weights @ Σ left ⊗ right, for [regions, passes, outputs, inputs] and [regions, passes, components, batch].

    Factors that have one pass serve all of them. The products are made a few regions at a time, and stay in the cache.
    """
    (left, right), (regions, passes, outputs, inputs) = terms[0], weights.shape
    own, batch = max(left.shape[1], right.shape[1]), left.shape[3]
    weights = weights.reshape(regions * own, -1, inputs)
    step = min(regions, block_rows(own * inputs * batch, left.device, CACHED))
    sums = left.new_empty(regions * own, weights.shape[1], batch)
    room = left.new_empty(step, own, left.shape[2], right.shape[2], batch)
    pieces = (zip(a[:, :, :, None].split(step), b[:, :, None].split(step), strict=True) for a, b in terms)
    for matrix, out, (a, b), *more in zip(weights.split(step * own), sums.split(step * own), *pieces, strict=True):
        products = torch.mul(a, b, out=room if len(a) == step else room[: len(a)])
        for a, b in more:
            products.addcmul_(a, b)
        torch.bmm(matrix, products.view(-1, inputs, batch), out=out)
    return sums.view(regions, passes, outputs, batch)
