"""Dropout's settings and masks, and the products that its arithmetics share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import as_dtype, dtype_name, is_narrow
from pcnum.arithmetic.walk import Value
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import one_of, share

MASKS = ("edge", "node")


@dataclass(frozen=True)
class Dropout:
    """Each edge, or each product node of a region, is dropped with the probability `p`. Nothing is divided by 1 - p."""

    p: float
    masks: str
    root: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "p", share("p", self.p))
        one_of("masks", self.masks, MASKS)

    def rates(self, circuit: Circuit) -> list[float]:
        """p in each layer above the leaves."""
        if not circuit.normalised:
            raise ValueError("dropout needs normalised weights, and this circuit's stand as they were given")
        return [self.p] * (len(circuit.layers) - 1) + [self.p if self.root else 0.0]


def working_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """`dtype`, if it is one that the dropout functions compute in."""
    dtype = as_dtype(dtype)
    if is_narrow(dtype):
        raise ValueError(f"dropout is computed in float32 or float64, not {dtype_name(dtype)}")
    return dtype


def draw_mask(rng: np.random.Generator, masks: str, p: float, passes: int, shape: Sequence[int]) -> Tensor:
    """True for what stays of weights [regions, outputs, inputs], in each pass. The outputs share a node's mask."""
    regions, outputs, inputs = shape
    size = (passes, regions, outputs if masks == "edge" else 1, inputs)
    return torch.from_numpy(rng.random(size, np.float32) >= p if p else np.ones(size, bool))


def stratified_masks(rng: np.random.Generator, masks: str, p: float, shape: Sequence[int]) -> Iterator[np.ndarray]:
    """As `draw_mask`, one pass after another, in rounds of ⌊1 / p⌋ passes that take turns to drop each node or edge.

    Each draws one uniform number for a whole round, and is dropped in turn t if that lies in [t p, (t + 1) p). So any
    one pass has the masks of ordinary dropout, and the limit is the same. The average settles sooner, because much of
    its noise comes from important nodes that happen to be dropped too often or too seldom.
    """
    regions, outputs, inputs = shape
    while True:
        draws = rng.random((regions, outputs if masks == "edge" else 1, inputs), np.float32)
        for turn in itertools.takewhile(lambda turn: (turn + 1) * p <= 1, itertools.count()):
            yield (draws < turn * p) | (draws >= (turn + 1) * p)


def mask_generators(circuit: Circuit, seed: int, stream: int) -> list[np.random.Generator]:
    """A generator for each layer, so that the masks depend on neither the sizes of the blocks nor the device."""
    return [np.random.default_rng([seed, number, stream]) for number in range(len(circuit.layers))]


class FactoredProducts:
    """An arithmetic that leaves an outer product as its factors, for the sums to take in."""

    def outer(self, children: Sequence[Value]) -> list[list[Value]]:
        return [list(children)]

    def concatenate(self, partitions: Sequence[list[list[Value]]]) -> list[list[Value]]:
        return [factors for (factors,) in partitions]

    @staticmethod
    def partitions(products: Any) -> list[list[Value]]:
        """The factors of each partition. An elementwise product is one partition with one factor."""
        return products if isinstance(products, list) else [[products]]
