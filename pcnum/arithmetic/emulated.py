"""The plain path in an emulated format."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic import wide
from pcnum.arithmetic.emulation import CARRIER, Emulated, carrier, in_format, layer_by_layer, unrounded
from pcnum.arithmetic.formats import Format
from pcnum.arithmetic.plain import PlainEvaluator, leaf_values, read_root
from pcnum.arithmetic.precision import Dtype, Precision
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.values import Value
from pcnum.arithmetic.walk import apply_layer, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves.categorical import look_up
from pcnum.circuit.limits import require_memory


class EmulatedEvaluator(PlainEvaluator):
    """An `Evaluator` for a `Precision`. Stochastic draws depend on the seed and the block, so a gradient has the same.

    `tables` are the circuit's float64 weights, if the caller has them already.
    """

    path = "emulated"

    def __init__(
        self, circuit: Circuit, scheme: Scheme, precision: Precision, tables: list[Tensor] | None = None
    ) -> None:
        super().__init__(circuit, scheme, CARRIER)
        check_precision(precision, circuit, scheme)
        self.precision, self.tables = precision, tables
        self.block = max(1, self.block // 4)

    @cached_property
    def stored(self) -> list[Any]:
        size = 32 * sum(self.sizes) + 48 * max(self.sizes)
        require_memory(size, "evaluating this circuit in an emulated format", self.circuit.device)
        with torch.no_grad():
            if self.tables is None:
                self.circuit.check_parameters()
            return self._store(self.tables or [table.weights() for table in self.circuit.tables])

    def _store(self, tables: Sequence[Tensor]) -> list[Any]:
        """The leaves stay in float64, since a few inputs use little of them."""
        leaves = prepared(tables[0], self.precision, 0) if self.circuit.leaves.tabulated else tables[0]
        return [leaves, *(stored(self.scheme, table, self.precision, n) for n, table in enumerate(tables[1:], start=1))]

    def _walk(self, weights: Sequence[Any], codes: Tensor) -> Iterator[Value]:
        salt = zlib.crc32(codes.detach().cpu().contiguous().numpy().data)
        leaves = emulated_leaves(self.circuit, self.scheme, self.precision, weights[0], codes, salt)
        return layer_by_layer(self.precision, walk(self.circuit, self.scheme, leaves, weights[1:]), salt)

    def values(self, codes: Tensor) -> Iterator[Value]:
        return self._walk(self.stored, codes)

    def layer(self, number: int, earlier: Sequence[Value]) -> Value:
        weights = self.stored[number]
        with in_format(self.precision, number):
            return apply_layer(self.scheme, self.circuit.layer(number), weights, earlier)

    def traced_root(self, weights: Sequence[Tensor], codes: Tensor) -> Tensor:
        return read_root(self.scheme, self._walk(self._store(weights), codes))

    def backward(self, root: Tensor, upstream: Tensor, inputs: Iterable[Tensor]) -> None:
        with unrounded(self.precision):
            super().backward(root, upstream, inputs)

    def flows(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """The gradient in a weight of 0 can be beyond float64's range, but its flow is not."""
        return [wide.plain(flow.numbers) if isinstance(flow, Emulated) else flow for flow in super().flows(blocks)]


def check_precision(dtype: Dtype, circuit: Circuit, scheme: Scheme) -> None:
    if not isinstance(dtype, Precision):
        return
    layers = dict(dtype.layers)
    if max(layers, default=0) > len(circuit.inner):
        raise ValueError(f"the precision names layer {max(layers)}, and this circuit's are 0 to {len(circuit.inner)}")
    if type(scheme).store is not Scheme.store and any(part.keep_mass for part in (dtype, *layers.values())):
        raise ValueError(
            f"keep_mass needs a scheme that stores weights as they are, such as PowerOfTwo, not {scheme.name}"
        )


def emulated_leaves(circuit: Circuit, scheme: Scheme, dtype: Dtype, weights: Tensor, codes: Tensor, salt: int) -> Value:
    """`leaf_values` in any format. A table's probabilities are weights, and a computed leaf is a value."""
    if not circuit.leaves.tabulated:
        with in_format(dtype, 0, salt=salt):
            return leaf_values(circuit, scheme, carrier(dtype), weights, codes)
    picked = look_up(weights, codes.to(circuit.device), scheme.marginal(circuit.leaves, weights))
    with in_format(dtype, 0, weights=True, salt=salt):
        kept = scheme.store(picked, carrier(dtype))
    with in_format(dtype, 0, salt=salt):
        return scheme.leaf(kept)


def stored(scheme: Scheme, weights: Tensor, dtype: Dtype, layer: int) -> Value:
    """A layer's float64 weights as the scheme keeps them, in any format."""
    weights = prepared(weights, dtype, layer)
    with in_format(dtype, layer, weights=True):
        return scheme.store(weights, carrier(dtype))


def prepared(weights: Tensor, dtype: Dtype, layer: int) -> Tensor:
    """The weights, rounded already if the layer's precision keeps their mass. A gradient passes through unchanged."""
    if not isinstance(dtype, Precision) or not dtype.of_layer(layer).keep_mass:
        return weights
    return keeping_mass(weights.detach(), dtype.of_layer(layer).weights) + (weights - weights.detach())


def keeping_mass(weights: Tensor, format: Format) -> Tensor:
    """From a row's largest weight down, each goes to the neighbour that leaves the sum so far nearer the truth."""
    ordered, places = weights.movedim(1, 0).contiguous().sort(0, descending=True)
    numbers = wide.pair(ordered) if format.is_wide else ordered
    below, above = (wide.plain(format.rounded(numbers, how=how)) for how in ("zero", "away"))
    owed = torch.zeros_like(ordered[0])
    for exact, low, high in zip(ordered, below, above, strict=True):
        owed += exact
        low.copy_(torch.where(2 * owed > low + high, high, low))
        owed -= low
    return torch.empty_like(below).scatter_(0, places, below).movedim(0, 1).contiguous()
