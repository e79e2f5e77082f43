"""One Adam step on the plain path, and the choice between it and its fused copies."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.plain import block_size, read_root, walk_from_weights
from pcnum.arithmetic.schemes import Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import require_memory
from pcnum.kernels import use_kernels, why_not_fusable
from pcnum.training.adam import Adam
from pcnum.training.normalising import keep_normalised

Block = TypeVar("Block")


class Stepper(Protocol):
    """Trains one circuit in place, and keeps its optimiser's state up to date."""

    path: str

    def reset(self) -> None:
        """Derive afresh whatever is kept between steps. Call it before the first step, and after changing weights."""

    def step(self, codes: Tensor) -> float:
        """Take a step on the mean of -log p, and return that loss. If it is not finite, change no weight."""


def choose_stepper(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, adam: Adam, path: str) -> Stepper:
    """The fastest training step that `path` allows.

    On the CPU, a scheme or dtype without kernels still has the fused optimiser under its plain walk.
    """
    obstacle = why_not_fusable(circuit)
    if use_kernels(circuit, scheme, dtype, path, obstacle):
        if circuit.device.type == "cuda":
            from pcnum.kernels.gpu.driver import GpuStepper

            return GpuStepper(circuit, scheme, adam)
        from pcnum.kernels.cpu.driver import CpuStepper

        return CpuStepper(circuit, scheme, adam)
    # The fused optimiser keeps float32 weights, and takes a marginalised leaf to be 1.
    suits = (
        dtype != torch.float64 and not isinstance(scheme, ExtendedRange) and type(scheme).marginal is Scheme.marginal
    )
    if path == "auto" and not obstacle and circuit.device.type == "cpu" and suits:
        from pcnum.kernels.cpu.driver import WalkStepper

        return WalkStepper(circuit, scheme, dtype, adam)
    return PlainStepper(circuit, scheme, dtype, adam)


class PlainStepper:
    """A softmax, the walk, autograd, and torch's own Adam."""

    path = "plain"

    def __init__(self, circuit: Circuit, scheme: Scheme, dtype: torch.dtype, adam: Adam) -> None:
        self.circuit, self.scheme, self.dtype, self.adam = circuit, scheme, dtype, adam
        size = 3 * sum(table.logits.numel() * max(table.logits.itemsize, dtype.itemsize) for table in circuit.tables)
        require_memory(size, "a training step on the plain path", circuit.device)
        self.block = block_size(circuit, scheme)

    def reset(self) -> None:
        pass

    @torch.enable_grad()
    def step(self, codes: Tensor) -> float:
        circuit, scheme = self.circuit, self.scheme
        weights = training_weights(circuit, scheme, self.dtype)

        def block_loss(block: Tensor) -> Tensor:
            log_p = read_root(scheme, walk_from_weights(circuit, scheme, self.dtype, weights, block))
            return -log_p.sum() / len(codes)

        loss, gradients = accumulate_gradients(circuit, block_loss, codes.split(self.block))
        if math.isfinite(loss):
            self.adam.apply([table.logits for table in circuit.tables], gradients)
            keep_normalised(circuit)
        return loss


def training_weights(circuit: Circuit, scheme: Scheme, dtype: torch.dtype) -> list[Tensor]:
    """The weights of a training step. `ExtendedRange` must lose none, so it gets them in float64."""
    if isinstance(scheme, ExtendedRange):
        return [table.distributions() for table in circuit.tables]
    return [table.training_weights(dtype) for table in circuit.tables]


def accumulate_gradients(
    circuit: Circuit, block_loss: Callable[[Block], Tensor], blocks: Sequence[Block]
) -> tuple[float, dict[int, Tensor]]:
    """The sum of the blocks' losses, and its gradient in each table that is not frozen, by the table's number.

    Only one block's values are held at a time. If the loss is not finite, the gradients mean nothing.
    """
    trained = {number: table.logits for number, table in enumerate(circuit.tables) if table.logits.requires_grad}
    total = 0.0
    gradients: dict[int, Tensor] = {}
    for block in blocks:
        loss = block_loss(block)
        total += loss.item()
        if not math.isfinite(total):
            break
        # The blocks share the part of the graph that makes the weights.
        new = torch.autograd.grad(loss, list(trained.values()), retain_graph=len(blocks) > 1, materialize_grads=True)
        del loss  # and with it this block's part of the graph
        for number, gradient in zip(trained, new, strict=True):
            if number in gradients:
                gradients[number] += gradient
            else:
                gradients[number] = gradient
    return total, gradients
