"""Evaluation and gradients by the kernels: the copy of `PlainEvaluator`."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.values import Value, map_parts, parts
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import block_rows, require_memory
from pcnum.kernels.gpu.backward import backward
from pcnum.kernels.gpu.forward import apply_layer, forward
from pcnum.kernels.gpu.launch import ROWS
from pcnum.kernels.gpu.update import add_counts
from pcnum.kernels.gpu.workspace import Wiring, Workspace

_BYTES_PER_VALUE = 32  # with which `block_rows` gives the workspace at most an eighth of the free memory
_BLOCK_INPUTS = 4096  # counts are summed in float32 within a block


class GpuEvaluator:
    """An `Evaluator` in float32, whose weights are the circuit's float64 weights, rounded once."""

    path = "fast"

    def __init__(self, circuit: Circuit, scheme: Scheme) -> None:
        self.circuit, self.scheme, self.wiring = circuit, scheme, Wiring(circuit)
        self.sizes = [table.logits.numel() for table in circuit.tables]
        values = self.wiring.bytes_per_input(backward=True) // _BYTES_PER_VALUE
        self.block = min(_BLOCK_INPUTS, block_rows(values, circuit.device))
        if self.block > ROWS:
            self.block -= self.block % ROWS  # whole tiles

    @cached_property
    def stored(self) -> list[Tensor]:
        size = 4 * sum(self.sizes) + 24 * max(self.sizes)
        require_memory(size, "evaluating this circuit on the fast path", self.circuit.device)
        self.circuit.check_parameters()
        with torch.no_grad():
            return [table.weights().float().contiguous() for table in self.circuit.tables]

    def root(self, codes: Tensor) -> Tensor:
        return self._walk(codes).log_p()

    def values(self, codes: Tensor) -> list[Value]:
        space = self._walk(codes)
        return [space.value(number) for number in range(len(self.sizes))]

    @torch.no_grad()
    def layer(self, number: int, earlier: Sequence[Value]) -> Value:
        weights = self.stored[number]
        space = Workspace(self.wiring, self.scheme, parts(earlier[0])[0].shape[1])
        for source, _ in self.circuit.layers[number - 1].sources:
            for place, given in zip(parts(space.value(source)), parts(earlier[source]), strict=True):
                place.copy_(given)
        apply_layer(space, number, weights)
        return map_parts(Tensor.clone, space.value(number))  # a view would keep every layer's memory

    @torch.no_grad()
    def flows(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        stored = self.stored
        require_memory(8 * sum(self.sizes), "this circuit's gradient on the fast path", self.circuit.device)
        counts = [torch.zeros_like(weights, dtype=torch.float64) for weights in stored]
        for codes, upstream in blocks:
            self._add_block(codes, upstream, counts)
        return counts

    def _add_block(self, codes: Tensor, upstream: Tensor, counts: list[Tensor]) -> None:
        space = self._walk(codes, backward=True)
        upstream = upstream.to(self.circuit.device, torch.float64).masked_fill(space.log_p().isneginf(), 0)
        factor = upstream.abs().sum()  # flows are linear in it, so float32's range need not hold `upstream`
        space.root_flow().copy_(upstream / factor.masked_fill(factor == 0, 1))
        backward(space, self.stored)
        for number, weights in enumerate(self.stored):
            add_counts(space, number, weights, factor, counts[number])

    def _walk(self, codes: Tensor, *, backward: bool = False) -> Workspace:
        stored = self.stored
        space = Workspace(self.wiring, self.scheme, len(codes), backward=backward)
        space.codes.copy_(codes)
        forward(space, stored)
        return space
