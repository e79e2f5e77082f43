"""One training step's dropout, in the form that the plain path and the kernels share."""

from typing import NamedTuple

import torch
from torch import Tensor


class KeyedMask(NamedTuple):
    """A mask for each node and input, made of one random odd int32 key for each node and one for each input.

    Drawing every entry would take longer than the training step. So an entry comes from the leading bits of the two
    keys' product, which wraps around (multiply-shift hashing), and a kernel makes the entries as it goes.
    """

    nodes: Tensor
    inputs: Tensor
    p: float

    @property
    def threshold(self) -> int:
        return int(self.p * 2**32) - 2**31

    def stays(self) -> Tensor:
        """True for what is not dropped: [regions, inputs, ...] for `nodes` [regions, ...]."""
        inputs = self.inputs.view(-1, *[1] * (self.nodes.ndim - 1))
        return self.nodes[:, None] * inputs >= self.threshold

    def of(self, rows: slice | Tensor, device: str | torch.device = "cpu") -> "KeyedMask":
        """The same mask for some of the inputs."""
        return KeyedMask(self.nodes.to(device), self.inputs[rows].to(device), self.p)


class StepMasks(NamedTuple):
    """What a step drops. The two dictionaries are by the layer's index, and a layer is in one of them at most."""

    weights: dict[int, Tensor]  # alike for the batch: True for what stays, [regions, outputs or 1, inputs]
    products: dict[int, KeyedMask]  # on nodes [regions, products]
    leaves: KeyedMask | None  # on nodes [regions, width, components]
