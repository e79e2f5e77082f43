"""What a trace keeps: a ledger, and what each tensor would hold in other runs of the same code, called worlds.

In the world `SHADOW`, every operation is computed in float64. The world of a line differs from that in this line alone.
Worlds are kept for each storage, laid out as it is. So views and writes need no care, and all is freed with the tensor.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pcnum.arithmetic.operators import widen
from pcnum.referee.tracing.report import Line

SHADOW, UNGUARDED = "shadow", "without any guard"
World = Line | str


@dataclass
class Shadow:
    """A world that is missing from `buffers` is like `SHADOW`, and if that is missing too, like the real run.

    `spoiled` is the line that made the first NaN or +inf, if the tensor may hold one. `is_blank` is true from
    `torch.empty` until an operation of torch writes to it.
    """

    dtype: torch.dtype
    size: int
    buffers: dict[World, Tensor] = field(default_factory=dict)
    is_log: bool = False
    is_blank: bool = False
    spoiled: Line | None = None

    def read(self, tensor: Tensor, world: World) -> Tensor | None:
        buffer = self.buffers.get(world, self.buffers.get(SHADOW))
        return None if buffer is None else buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Shadows:
    def __init__(self) -> None:
        self.by_storage = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> Shadow | None:
        storage = tensor.untyped_storage()
        found = self.by_storage.get(storage)
        return found if found and (found.dtype, found.size) == (tensor.dtype, storage.nbytes()) else None

    def forget(self, tensor: Tensor) -> None:
        self.by_storage.pop(tensor.untyped_storage(), None)

    def write(self, tensor: Tensor, worlds: dict[World, Tensor]) -> Shadow:
        """Keep what an operation has put into `tensor`, which may be a part of its storage. It takes over `worlds`."""
        storage = tensor.untyped_storage()
        shadow = self.of(tensor) or Shadow(tensor.dtype, storage.nbytes())
        self.by_storage[storage] = shadow
        count = storage.nbytes() // tensor.element_size()
        is_whole = tensor.numel() == count
        for world in dict.fromkeys([*worlds, *shadow.buffers]):
            values = worlds.get(world, worlds.get(SHADOW))
            values = widen(tensor).clone() if values is None else values
            if is_whole and world in worlds and values.stride() == tensor.stride() and not values.storage_offset():
                shadow.buffers[world] = values
                continue
            if is_whole or world not in shadow.buffers:
                start = shadow.buffers.get(SHADOW, tensor).as_strided((count,), (1,), 0)
                shadow.buffers[world] = start.to(values.dtype, copy=True)
            shadow.buffers[world].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(values)
        return shadow


def is_shared(tensor: Tensor) -> bool:
    """With NumPy, which fixes a storage's size. NumPy may write there at any time, so such a tensor has no worlds."""
    return not tensor.untyped_storage().resizable()


@dataclass
class LineSummary:
    """What a line did. `symptoms` has the operator and the module that first showed each.

    `first` and `last` are the steps at which it had one, and `lifted` is the most that its guard moved a value.
    """

    module: str
    symptoms: dict[str, tuple[str, str]] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    first: int = 0
    last: int = 0
    lifted: float = 0.0


class Ledger:
    """All that a trace has gathered so far."""

    def __init__(self, evaluations: float) -> None:
        self.shadows = Shadows()
        self.rows: list[dict[str, Any]] = []  # one for each operation that computed
        self.lines: dict[Line, LineSummary] = {}
        self.calls: Counter[tuple[Line, str]] = Counter()
        self.unseen: dict[str, Line] = {}
        self.suspects: set[World] = {UNGUARDED}  # the worlds that are followed even in a large run
        self.guards: set[World] = {UNGUARDED}
        self.follows_all, self.evaluations_left = True, evaluations
        self.last_export: Tensor | None = None  # the last tensor whose values left torch
