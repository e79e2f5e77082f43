"""Monte Carlo dropout: the walk with sampled masks, many passes at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import round_to
from pcnum.arithmetic.schemes import scale_of
from pcnum.arithmetic.walk import walk
from pcnum.evidence import Evidence
from pcnum.model.circuit import Circuit
from pcnum.uncertainty.masks import Dropout, Factored, draw_mask, streams
from pcnum.uncertainty.scaled import AT_ONCE, Window, outer_sums, scaled_block, widest, window

HEADROOM = 1  # bit


class Passes(NamedTuple):
    """mantissa * exp(log_scale), [regions, passes, components, batch]. The leaves have one pass, which serves all."""

    mantissa: Tensor
    log_scale: Tensor


@dataclass(frozen=True)
class Sampled(Factored):
    """NoFlo on masked weights [regions, passes, outputs, inputs].

    As there, a component vanishes if it is too far below its region's largest: 86 nats in float32, and 707 in float64.
    """

    window: Window

    def from_log(self, logs: Tensor, dtype: torch.dtype) -> Passes:
        shift = scale_of(logs.mT, -math.inf, 0).mT
        return Passes(self.window.exp((logs - shift).to(dtype)), (shift - math.log(self.window.top)).to(dtype))

    def rescale(self, values: Tensor, log_scale: Tensor) -> Passes:
        # Any scale is right. This one keeps the factor finite where all values are 0, or nearly.
        factor = self.window.top / values.amax(2, keepdim=True).clamp_min_(self.window.bottom)
        return Passes(self.window.flush(values.mul_(factor)), log_scale - factor.log_())

    def product(self, children: Sequence[Passes]) -> Passes:
        return reduce(lambda a, b: self.rescale(a.mantissa * b.mantissa, a.log_scale + b.log_scale), children)

    def layer_sums(self, stored: Tensor, products: Any) -> Passes:
        partitions = self.partitions(products)
        pieces = zip(stored.chunk(len(partitions), 3), partitions, strict=True)
        sums = [self._partition(weights, factors) for weights, factors in pieces]
        if len(sums) == 1:
            return self.rescale(*sums[0])
        return self.from_log(torch.stack([self.read(piece) for piece in sums]).logsumexp(0), stored.dtype)

    def read(self, value: Passes) -> Tensor:
        return value.mantissa.double().log() + value.log_scale

    def _partition(self, weights: Tensor, factors: Sequence[Passes]) -> Passes:
        if len(factors) == 1:
            return Passes(weights @ factors[0].mantissa, factors[0].log_scale)
        left, right = reduce(self._outer, factors[:-1]), factors[-1]
        return Passes(outer_sums(weights, [(left.mantissa, right.mantissa)]), left.log_scale + right.log_scale)

    def _outer(self, a: Passes, b: Passes) -> Passes:
        return self.rescale(
            (a.mantissa[:, :, :, None] * b.mantissa[:, :, None]).flatten(2, 3), a.log_scale + b.log_scale
        )


def sampled_heads(
    circuit: Circuit, evidence: Evidence, dropout: Dropout, passes: int, seed: int, shared: bool, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield some passes, some rows, and their float64 log heads [passes, rows, heads], until all are done."""
    arithmetic, room = Sampled(window(dtype, HEADROOM)), AT_ONCE[circuit.device.type]
    leaves, *tables = (table.weights() for table in circuit.tables)
    weights = [round_to(table, dtype).mT.contiguous() for table in tables]
    # Where children come from several layers, the walk joins their values, and each needs every pass.
    joined = any(len(layer.sources) > 1 for layer in circuit.layers)

    def masked(table: Tensor, p: float, rng: np.random.Generator, count: int) -> Tensor:
        if not p:
            return table[:, None].expand(-1, count, -1, -1)
        kept = draw_mask(rng, dropout.masks, p, count, table.shape).transpose(0, 1)
        return table[:, None] * kept.to(table.device, table.dtype, memory_format=torch.contiguous_format)

    for rows in evidence.slices(scaled_block(circuit) if shared else 1):
        logs = log_leaves(circuit, leaves, evidence.codes(rows), dtype)
        start, rngs = (
            arithmetic.from_log(logs.mT.contiguous()[:, None], dtype),
            streams(circuit, seed, 0 if shared else rows.start + 1),
        )
        together = max(1, 4 * room // max(widest(circuit) * logs.shape[1], *map(Tensor.numel, weights)))
        for first in range(0, passes, together):
            count = min(together, passes - first)
            stored = (masked(*layer, count) for layer in zip(weights, dropout.rates(circuit), rngs, strict=True))
            value = Passes(*(part.expand(-1, count, -1, -1) for part in start)) if joined else start
            *_, root = walk(circuit, arithmetic, value, stored)
            yield slice(first, first + count), rows, arithmetic.read(root)[0].mT
