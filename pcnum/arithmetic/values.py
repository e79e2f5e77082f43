"""A value is whatever a scheme holds for a layer. These functions handle one without knowing its scheme."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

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
