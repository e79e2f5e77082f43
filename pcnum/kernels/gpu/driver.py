"""The GPU's copies of `PlainEvaluator` and `PlainStepper`. A step is replayed as a CUDA graph."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.trusted import watched_root
from pcnum.arithmetic.walk import Value, map_parts, parts
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import block_rows, require_memory
from pcnum.kernels.gpu.backward import backward
from pcnum.kernels.gpu.forward import apply_layer, forward
from pcnum.kernels.gpu.primitives import ROWS, capture
from pcnum.kernels.gpu.update import adam_update, add_counts, normalise
from pcnum.kernels.gpu.workspace import Wiring, Workspace
from pcnum.kernels.step import Adam

_BYTES_PER_VALUE = 32  # with which `block_rows` gives the workspace at most an eighth of the free memory
_BLOCK_INPUTS = 4096  # counts are summed in float32 within a block

_GRAPHS = 2  # an epoch has two batch sizes: the usual one, and the last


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


class GpuStepper:
    """A `Stepper` for contiguous float32 parameters.

    Every step starts from the logits and the moments alone. Only graphs are kept between steps, and they hold
    addresses, not values; they are dropped if a tensor moves. So nothing can go stale.
    """

    path = "fast"

    def __init__(self, circuit: Circuit, scheme: Scheme, adam: Adam, *, watch: bool = False) -> None:
        self.watched = circuit if watch else None
        self.tables, self.scheme, self.adam, self.wiring = circuit.tables, scheme, adam, Wiring(circuit)
        shapes = self.wiring.shapes
        size = 4 * sum(layer.regions * layer.inputs * layer.outputs for layer in shapes[1:])
        size += 8 * sum(table.regions * table.outputs for table in shapes)
        require_memory(size, "a training step on the fast path", circuit.device)
        empty = partial(torch.empty, dtype=torch.float32, device=circuit.device)
        self.normalisers = [empty(table.regions, 2, table.outputs) for table in shapes]
        self.weights = [empty(layer.regions, layer.inputs, layer.outputs) for layer in shapes[1:]]
        self.rates, self.loss = empty(2), empty((), dtype=torch.float64)
        self.graphs: dict[int, tuple[Workspace, Callable[[], None]]] = {}
        self.addresses: list[tuple[int, tuple[int, ...]]] = []

    def reset(self) -> None:
        self._state()

    @torch.no_grad()
    def step(self, codes: Tensor) -> float:
        state, batch = self._state(), len(codes)
        self.rates.copy_(torch.tensor(self.adam.rates(self.adam.lr), dtype=torch.float32, device="cpu"))
        if batch in self.graphs:
            space, replay = self.graphs[batch]
            space.codes.copy_(codes)
            replay()
        else:
            self._first_step(codes, state)
        loss = self.loss.item()
        if math.isfinite(loss):
            self.adam.advance()
            torch.autograd.graph.increment_version([logits for logits, _, _ in state])
        return loss

    def _first_step(self, codes: Tensor, state: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Run the kernels one by one, which compiles them, and record them for the later batches of this size."""
        if len(self.graphs) == _GRAPHS:
            self.graphs.popitem()
        space = Workspace(self.wiring, self.scheme, len(codes), backward=True)
        space.codes.copy_(codes)
        space.root_flow().fill_(1 / len(codes))
        work = partial(_enqueue_step, space, state, self.normalisers, self.weights, self.rates, self.loss, self.watched)
        work()
        self.graphs[len(codes)] = space, capture(work, self.wiring.device)

    def _state(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each table's logits and moments. If any has moved, the graphs are dropped."""
        logits: list[Tensor] = [table.logits for table in self.tables]
        state = list(zip(logits, self.adam.first, self.adam.second, strict=True))
        addresses = [(tensor.data_ptr(), tensor.stride()) for tensors in state for tensor in tensors]
        if addresses != self.addresses:
            for tensors, table in zip(state, self.wiring.shapes, strict=True):
                wanted = (torch.float32, self.wiring.device, (table.regions, table.inputs, table.outputs), True)
                if any((t.dtype, t.device, t.shape, t.is_contiguous()) != wanted for t in tensors):
                    raise ValueError("the fused optimiser needs contiguous float32 logits and moments, on one device")
            self.graphs.clear()
            self.addresses = addresses
        return state


def _enqueue_step(
    space: Workspace,
    state: list[tuple[Tensor, Tensor, Tensor]],
    normalisers: list[Tensor],
    weights: list[Tensor],
    rates: Tensor,
    loss: Tensor,
    watched: Circuit | None,
) -> None:
    """A whole step. It never waits for the device, and all that differs between steps is read from tensors."""
    for (logits, _, _), normaliser, softmax in zip(state, normalisers, [None, *weights], strict=True):
        normalise(logits, normaliser, softmax)
    tables = [state[0][0], *weights]
    forward(space, tables, normalisers[0])
    log_p = watched_root(watched, map(space.value, range(len(tables))), space.batch) if watched else space.log_p()
    torch.div(log_p.sum(), -space.batch, out=loss)
    backward(space, tables)
    for number, tensors in enumerate(state):
        adam_update(space, number, tensors, normalisers[number], rates, loss)
