"""The one walk through a circuit's layers, in any arithmetic, and the values that it hands from layer to layer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.layers import ElementwiseLayer, Layer
from pcnum.circuit.weights import select

Value = Any
"""A tensor [regions, batch, components], or a tuple of tensors that all begin [regions, batch]."""


def parts(value: Value) -> tuple[Tensor, ...]:
    """The tensors that a value is made of."""
    return (value,) if isinstance(value, Tensor) else tuple(value)


def assemble(like: Value, tensors: Sequence[Tensor]) -> Value:
    """A value of the same type as `like`, made of `tensors`."""
    if isinstance(like, Tensor):
        return tensors[0]
    return like._make(tensors) if hasattr(like, "_make") else tuple(tensors)


def map_parts(function: Callable[[Tensor], Tensor], value: Value) -> Value:
    return assemble(value, [function(part) for part in parts(value)])


def join(values: Sequence[Value], axis: int) -> Value:
    return assemble(values[0], [torch.cat(part, axis) for part in zip(*map(parts, values), strict=True)])


def repeat_components(value: Value, place: int, count: int) -> Value:
    """Spread the components of child `place`, of `count` alike, over an outer product's. A shared scale stays one."""

    def spread(part: Tensor) -> Tensor:
        if part.ndim < 3 or part.shape[2] == 1:
            return part
        start, width, rest = part.shape[:2], part.shape[2], part.shape[3:]
        sizes = (*start, width**place, width, width ** (count - 1 - place), *rest)
        return part[:, :, None, :, None].expand(sizes).flatten(2, 4)

    return map_parts(spread, value)


class Arithmetic(Protocol):
    """What the walk asks of a scheme, or of dropout. It passes on what `outer` and `concatenate` return, unread."""

    def product(self, children: Sequence[Value]) -> Value: ...

    def outer(self, children: Sequence[Value]) -> Any: ...

    def concatenate(self, partitions: Sequence[Any]) -> Any: ...

    def layer_sums(self, stored: Any, products: Any) -> Value: ...


def products(scheme: Arithmetic, layer: Layer, earlier: Sequence[Value]) -> Value:
    """Each region's products of its children, given the values of the earlier layers."""
    return _multiply(scheme, layer, [_take(earlier[source], index) for source, index in layer.indices()])


def _multiply(scheme: Arithmetic, layer: Layer, taken: Sequence[Value]) -> Value:
    """The products of the children that were `taken` from each of the layer's sources."""
    sizes = [regions for arity, regions in layer.groups for _ in range(arity)]
    places = iter(_split(_join(taken, layer.arranged), sizes))
    if isinstance(layer, ElementwiseLayer):
        return _join([scheme.product(list(islice(places, arity))) for arity, _ in layer.groups], layer.restored)
    arity = layer.child_regions.shape[-1]
    partitions = [scheme.outer(list(islice(places, arity))) for _ in range(len(sizes) // arity)]
    return scheme.concatenate(partitions) if len(partitions) > 1 else partitions[0]


def apply_layer(scheme: Arithmetic, layer: Layer, stored: Any, earlier: Sequence[Value]) -> Value:
    return scheme.layer_sums(stored, products(scheme, layer, earlier))


def walk(circuit: Circuit, scheme: Arithmetic, leaves: Value, weights: Iterable[Any]) -> Iterator[Value]:
    """Yield the values of layer 0, 1, ... up to the root, from the leaves' value and each layer's stored weights."""
    readers: dict[int, dict[int, Tensor]] = defaultdict(dict)  # for each layer, who takes which of its regions
    for number, layer in enumerate(circuit.layers, start=1):
        for source, index in layer.indices():
            readers[source][number] = index
    taken: dict[int, list[Value]] = defaultdict(list)
    value = leaves
    yield value
    for number, (layer, stored) in enumerate(zip(circuit.layers, weights, strict=True), start=1):
        for reader, children in _hand_out(value, readers.pop(number - 1)):
            taken[reader].append(children)
        value = scheme.layer_sums(stored, _multiply(scheme, layer, taken.pop(number)))
        yield value


def _hand_out(value: Value, indices: dict[int, Tensor]) -> Iterator[tuple[int, Value]]:
    """Every reader's regions, in one gather.

    The gradient of each gather is as large as the whole value. With one for each reader, a chain's backward pass would
    grow with the square of its length.
    """
    gathered = _take(value, torch.cat(list(indices.values())))
    return zip(indices, _split(gathered, [len(index) for index in indices.values()]), strict=True)


def _take(value: Value, index: Tensor) -> Value:
    return map_parts(lambda part: select(part, index), value)


def _split(value: Value, sizes: list[int]) -> list[Value]:
    """Consecutive runs of the value's regions."""
    if len(sizes) == 1:
        return [value]
    return [assemble(value, piece) for piece in zip(*(part.split(sizes) for part in parts(value)), strict=True)]


def _join(values: Sequence[Value], order: Tensor) -> Value:
    """Concatenate values along their regions and reorder them. A single value is already in order."""
    if len(values) == 1:
        return values[0]
    return _take(join(values, 0), order)
