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
from pcnum.circuit.limits import LARGE, MAX_PASSES, MAX_SEED, block_rows, one_of, share, whole_number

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


def _stratified(rng: np.random.Generator, masks: str, p: float, shape: Sequence[int]) -> Iterator[np.ndarray]:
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


@dataclass(frozen=True)
class Passes:
    """The options of `dropout_samples` that decide its masks."""

    dropout: Dropout
    count: int
    seed: int
    shared: bool
    stratified: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", whole_number("passes", self.count, most=MAX_PASSES))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, 0, MAX_SEED))

    def masks(self, circuit: Circuit, row: int, most: int) -> Iterator[tuple[slice, list[Tensor]]]:
        """Some passes at a time, but no more than `most`, with each layer's masks for the input in this `row`.

        Each layer has a generator of its own, so that the masks depend on neither the blocks' sizes nor the device.
        """
        kind, shapes = self.dropout.masks, [layer.logits.mT.shape for layer in circuit.layers]
        size = sum(shape.numel() // (1 if kind == "edge" else shape[1]) for shape in shapes)
        step, stream = min(most, block_rows(size, room=2 * LARGE)), 0 if self.shared else row + 1
        rngs = [np.random.default_rng([self.seed, number, stream]) for number in range(len(shapes))]
        layers = list(zip(rngs, self.dropout.rates(circuit), shapes, strict=True))
        rounds = [_stratified(rng, kind, p, shape) for rng, p, shape in layers]
        for first in range(0, self.count, step):
            count = min(step, self.count - first)
            if self.stratified:
                masks = [torch.from_numpy(np.stack(list(itertools.islice(layer, count)))) for layer in rounds]
            else:
                masks = [draw_mask(rng, kind, p, count, shape) for rng, p, shape in layers]
            yield slice(first, first + count), masks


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
