"""Where a batch's values live on the device.

All the children of a layer have one width, whichever layers they come from. So the regions of each width share a
pool [slots, batch, width], and a kernel finds any child by its slot.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.schemes import BinaryScaled, LogScaled, NoFlo, PowerOfTwo, Scheme
from pcnum.arithmetic.walk import Value
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import require_memory
from pcnum.kernels.gpu.primitives import KINDS


@dataclass(frozen=True)
class Shape:
    """A table's sizes, and the first of its slots in the pool of width `outputs`."""

    regions: int
    inputs: int
    outputs: int
    first: int

    @property
    def slots(self) -> slice:
        return slice(self.first, self.first + self.regions)


class Wiring:
    """A circuit's structure, without padding: region r of layer n has children[n][bounds[n][r] : bounds[n][r + 1]]."""

    def __init__(self, circuit: Circuit) -> None:
        self.device = circuit.device
        self.shapes: list[Shape] = []
        self.pools: Counter[int] = Counter()  # the number of slots of each width
        for regions, inputs, outputs in (table.logits.shape for table in circuit.tables):
            self.shapes.append(Shape(regions, inputs, outputs, self.pools[outputs]))
            self.pools[outputs] += regions
        slots = np.concatenate([shape.first + np.arange(shape.regions) for shape in self.shapes])
        self.bounds: dict[int, Tensor] = {}
        self.children: dict[int, Tensor] = {}
        for number, layer in enumerate(circuit.layers, start=1):
            real = layer.child_regions >= 0
            self.bounds[number] = self._upload(np.append(0, real.sum(1).cumsum()))
            self.children[number] = self._upload(slots[layer.child_regions[real]])

    def bytes_per_input(self, *, backward: bool) -> int:
        """The size of a `Workspace`, for each input of its batch."""
        leaves, *layers = self.shapes
        values = sum(slots * width for width, slots in self.pools.items())
        products = sum(layer.regions * layer.inputs for layer in layers)
        sums = sum(layer.regions * layer.outputs for layer in layers)
        scales = self.pools.total() + sum(layer.regions for layer in layers)
        words = leaves.regions + values + products + sums + scales
        if backward:
            words += values + 2 * sums  # the flows, and the ratios in both layouts
        return 4 * words

    def _upload(self, indices: np.ndarray) -> Tensor:
        return torch.tensor(indices, dtype=torch.int64, device=self.device)


class Workspace:
    """The buffers of one batch in one scheme. All are contiguous, and none moves.

    `values`, `scales` and `flows` are pools, by width. `products` (p), `product_scales`, `sums` (s = pW) and
    `ratios` (flow / s, also kept transposed) go by the number of their layer.
    """

    def __init__(self, wiring: Wiring, scheme: Scheme, batch: int, *, backward: bool = False) -> None:
        if type(scheme) not in KINDS:
            raise ValueError(f"the GPU kernels do not serve {scheme.name}")
        purpose = f"a batch of {batch:,} inputs at once on the fast path"
        require_memory(batch * wiring.bytes_per_input(backward=backward), purpose, wiring.device)
        self.wiring, self.scheme, self.batch, self.kind = wiring, scheme, batch, KINDS[type(scheme)]
        scale = torch.int32 if isinstance(scheme, PowerOfTwo) else torch.float32

        def empty(regions: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(regions, batch, width, dtype=dtype, device=wiring.device)

        pools, layers = wiring.pools.items(), list(enumerate(wiring.shapes))[1:]
        self.codes = torch.empty(batch, wiring.shapes[0].regions, dtype=torch.int32, device=wiring.device)
        self.values = {width: empty(slots, width) for width, slots in pools}
        self.scales = {width: empty(slots, 1, scale) for width, slots in pools}
        self.products = {number: empty(layer.regions, layer.inputs) for number, layer in layers}
        self.product_scales = {number: empty(layer.regions, 1, scale) for number, layer in layers}
        self.sums = {number: empty(layer.regions, layer.outputs) for number, layer in layers}
        if backward:
            self.flows = {width: empty(slots, width) for width, slots in pools}
            self.ratios = {number: empty(layer.regions, layer.outputs) for number, layer in layers}
            self.transposed = {number: ratio.new_empty(ratio.mT.shape) for number, ratio in self.ratios.items()}

    def value(self, number: int) -> Value:
        """A view of a layer's values, in the scheme's own type."""
        shape = self.wiring.shapes[number]
        stored, scale = self.values[shape.outputs][shape.slots], self.scales[shape.outputs][shape.slots]
        if isinstance(self.scheme, PowerOfTwo):
            return BinaryScaled(stored, scale)
        return LogScaled(stored, scale) if isinstance(self.scheme, NoFlo) else stored

    def log_p(self) -> Tensor:
        """The root's values as logarithms, float64 [batch, heads]."""
        return self.scheme.read(self.value(-1))[0]

    def root_flow(self) -> Tensor:
        """A view [batch, heads] of the flow that the backward pass starts from."""
        root = self.wiring.shapes[-1]
        return self.flows[root.outputs][root.first]
