"""The one walk through a circuit's layers, in any scheme."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import Scheme, Value
from pcnum.model.circuit import Circuit
from pcnum.model.layers import ElementwiseLayer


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


def gather_leaves(table: Tensor, codes: Tensor, one: Tensor | float) -> Tensor:
    """The rows [variables, batch, components] of `table` that the codes pick, and `one` where they marginalise."""
    variables, categories, components = table.shape
    marginalised = codes.T.eq(categories)
    rows = codes.T.masked_fill(marginalised, 0) + categories * torch.arange(variables, device=codes.device)[:, None]
    picked = table.reshape(-1, components).index_select(0, rows.reshape(-1)).view(variables, -1, components)
    return torch.where(marginalised[..., None], one, picked) if marginalised.any() else picked


def products(scheme: Scheme, layer: ElementwiseLayer, earlier: Sequence[Value]) -> Value:
    """Each region's product of its children, given the values of the earlier layers."""
    indices = layer.taken.split([count for _, count in layer.sources])
    taken = [_take(earlier[source], index) for (source, _), index in zip(layer.sources, indices, strict=True)]
    children = _join(taken, layer.arranged)
    sizes = [regions for arity, regions in layer.groups for _ in range(arity)]
    places = (assemble(children, piece) for piece in zip(*(part.split(sizes) for part in parts(children)), strict=True))
    return _join([scheme.product(list(islice(places, arity))) for arity, _ in layer.groups], layer.restored)


def apply_layer(scheme: Scheme, layer: ElementwiseLayer, stored: Tensor, earlier: Sequence[Value]) -> Value:
    """One layer's values. `stored` is shaped like the layer's logits."""
    return scheme.weighted_sum(stored.mT, products(scheme, layer, earlier))


def walk(circuit: Circuit, scheme: Scheme, leaves: Tensor, weights: Sequence[Tensor]) -> Iterator[Value]:
    """Yield the values of layer 0, 1, ... up to the root, from the gathered leaves and each layer's stored weights."""
    values = [scheme.leaf(leaves)]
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
    return _take(assemble(values[0], [torch.cat(part) for part in zip(*map(parts, values), strict=True)]), order)
