"""What a trace keeps: a ledger, and what each tensor would hold in other runs of the same code, called worlds.

In the world `SHADOW`, every operation is computed in float64. The world of a cause differs from that in this alone.
Worlds are kept for each storage, laid out as it is. So views and writes need no care, and all is freed with the tensor.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pcnum.arithmetic.operators import widen
from pcnum.referee.tracing.report import Line

SHADOW, UNGUARDED = "shadow", "without any guard"


class Cause(NamedTuple):
    """One way in which a line errs. It `is_estimated` if float64 errs so too, so that nothing wider can measure it."""

    line: Line
    symptom: str
    operation: str = ""
    is_estimated: bool = False


World = Cause | str


@dataclass(eq=False, repr=False)
class Operation:
    """One step of the traced code, with its `row` of `Trace.table` and the steps that made its `operands`."""

    line: Line
    inside: str
    idiom: str  # its operator's name, or what that does with its constant, such as "square" or "1 - x"
    index: int
    dtype: torch.dtype
    operands: list["Operation"]
    formula: int  # the same for values that were computed alike, and 0 for those that were given
    is_log: bool
    may_hide: bool  # a round value may stand for one that float64 cannot tell from it, as 1.0 does for erf(7)
    was_signed: bool  # as a ReLU's result was, so that a value near 0 has no leading digits to keep
    row: dict
    spoiled: Cause | None = None  # what made the first NaN or infinity, if the result holds one


@dataclass
class Shadow:
    """A world that is missing from `buffers` is like `SHADOW`, and if that is missing too, like the real run."""

    layout: tuple[torch.dtype, int]
    buffers: dict[World, Tensor] = field(default_factory=dict)
    made_by: Operation | None = None
    is_blank: bool = False  # from `torch.empty`, until an operation of torch writes to it

    def read(self, tensor: Tensor, world: World) -> Tensor:
        buffer = self.buffers.get(world, self.buffers.get(SHADOW))
        return tensor if buffer is None else buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Ledger:
    """All that a trace has gathered so far."""

    def __init__(self, evaluations: float) -> None:
        self.by_storage = WeakIdKeyDictionary()
        self.operations: list[Operation] = []
        self.causes: dict[Cause, tuple[float, Operation]] = {}  # how strongly each has shown itself at most, and where
        self.unseen: dict[str, Line] = {}
        self.suspects: set[World] = {SHADOW, UNGUARDED}  # the worlds that are followed even in a large run
        self.follows_all, self.evaluations_left = True, evaluations
        self.last_read: list[Tensor] = []  # the last tensors that were compared, were refused, or left torch

    def follows(self, world: World) -> bool:
        return self.follows_all or world in self.suspects

    def shadow_of(self, tensor: Tensor) -> Shadow | None:
        storage = tensor.untyped_storage()
        found = self.by_storage.get(storage)
        return found if found and found.layout == (tensor.dtype, storage.nbytes()) else None

    def write(self, tensor: Tensor, worlds: dict[World, Tensor]) -> Shadow:
        """Keep what an operation has put into `tensor`, which may be a part of its storage. It takes over `worlds`."""
        storage = tensor.untyped_storage()
        shadow = self.by_storage[storage] = self.shadow_of(tensor) or Shadow((tensor.dtype, storage.nbytes()))
        shadow.is_blank, count = False, storage.nbytes() // tensor.element_size()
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
            shadow.read(tensor, world).copy_(values)
        return shadow


def is_shared(tensor: Tensor) -> bool:
    """With NumPy, which fixes a storage's size. NumPy may write there at any time, so such a tensor has no worlds."""
    return not tensor.untyped_storage().resizable()
