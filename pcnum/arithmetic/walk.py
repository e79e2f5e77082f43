"""The one walk through a circuit's layers, in any arithmetic."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from pcnum.arithmetic.values import Value, assemble, join, map_parts, parts
from pcnum.model.circuit import Circuit
from pcnum.model.layers import ElementwiseLayer, Layer


class Arithmetic(Protocol):
    """What the walk asks of a scheme, or of dropout. It passes on what `outer` and `concatenate` return, unread."""

    def product(self, children: Sequence[Value]) -> Value: ...

    def outer(self, children: Sequence[Value]) -> Any: ...

    def concatenate(self, partitions: Sequence[Any]) -> Any: ...

    def layer_sums(self, stored: Any, products: Any) -> Value: ...


def gather_leaves(table: Tensor, codes: Tensor, one: Tensor | float) -> Tensor:
    """The rows [variables, batch, ...] of `table` that the codes pick, and `one` where they marginalise."""
    variables, categories, *rest = table.shape
    marginalised = codes.T.eq(categories).contiguous()
    rows = codes.T.masked_fill(marginalised, 0) + categories * torch.arange(variables, device=codes.device)[:, None]
    picked = table.flatten(0, 1).index_select(0, rows.reshape(-1)).view(variables, -1, *rest)
    if not marginalised.any():
        return picked
    return torch.where(marginalised.view(*rows.shape, *[1] * len(rest)), one, picked)


def products(scheme: Arithmetic, layer: Layer, earlier: Sequence[Value]) -> Value:
    """Each region's products of its children, given the values of the earlier layers."""
    indices = layer.taken.split([count for _, count in layer.sources])
    taken = [_take(earlier[source], index) for (source, _), index in zip(layer.sources, indices, strict=True)]
    children = _join(taken, layer.arranged)
    sizes = [regions for arity, regions in layer.groups for _ in range(arity)]
    places = (assemble(children, piece) for piece in zip(*(part.split(sizes) for part in parts(children)), strict=True))
    if isinstance(layer, ElementwiseLayer):
        return _join([scheme.product(list(islice(places, arity))) for arity, _ in layer.groups], layer.restored)
    arity = layer.child_regions.shape[-1]
    partitions = [scheme.outer(list(islice(places, arity))) for _ in range(len(sizes) // arity)]
    return scheme.concatenate(partitions) if len(partitions) > 1 else partitions[0]


def apply_layer(scheme: Arithmetic, layer: Layer, stored: Any, earlier: Sequence[Value]) -> Value:
    return scheme.layer_sums(stored, products(scheme, layer, earlier))


def walk(circuit: Circuit, scheme: Arithmetic, leaves: Value, weights: Iterable[Any]) -> Iterator[Value]:
    """Yield the values of layer 0, 1, ... up to the root, from the leaves' value and each layer's stored weights."""
    values = [leaves]
    yield values[-1]
    for layer, stored in zip(circuit.layers, weights, strict=True):
        values.append(apply_layer(scheme, layer, stored, values))
        yield values[-1]


def _take(value: Value, index: Tensor) -> Value:
    return map_parts(lambda part: part.index_select(0, index), value)


def _join(values: Sequence[Value], order: Tensor) -> Value:
    """Concatenate values along their regions and reorder them. A single value is already in order."""
    if len(values) == 1:
        return values[0]
    return _take(join(values, 0), order)
