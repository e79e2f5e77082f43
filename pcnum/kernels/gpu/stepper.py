"""One Adam step by the kernels, replayed as a CUDA graph: the copy of `PlainStepper`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.trusted import watched_root
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import require_memory
from pcnum.kernels.adam import AdamState
from pcnum.kernels.gpu.backward import backward
from pcnum.kernels.gpu.forward import forward
from pcnum.kernels.gpu.launch import capture
from pcnum.kernels.gpu.update import adam_update, normalise
from pcnum.kernels.gpu.workspace import Wiring, Workspace

_GRAPHS = 2  # an epoch has two batch sizes: the usual one, and the last


class GpuStepper:
    """A `Stepper` for contiguous float32 parameters.

    Every step starts from the logits and the moments alone. Only graphs are kept between steps, and they hold
    addresses, not values; they are dropped if a tensor moves. So nothing can go stale.
    """

    path = "fast"

    def __init__(self, circuit: Circuit, scheme: Scheme, adam: AdamState, *, watch: bool = False) -> None:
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
        self.rates.copy_(torch.tensor(replace(self.adam).advance(), dtype=torch.float32, device="cpu"))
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
