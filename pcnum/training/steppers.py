"""One Adam step on the plain path, and the choice between it and its fused copies."""

import math
from typing import Protocol

import torch
from torch import Tensor

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.plain import block_size, read_root, walk_from_weights
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.trusted import UNCOMPENSATED, watched_root
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import require_memory
from pcnum.kernels import use_kernels, why_not_fusable
from pcnum.training.adam import Adam
from pcnum.training.counts import Counter
from pcnum.training.em import CountingAdamStepper
from pcnum.training.normalising import keep_normalised


class Stepper(Protocol):
    """Trains one circuit in place, and keeps its optimiser's state up to date."""

    path: str

    def reset(self) -> None:
        """Derive afresh whatever is kept between steps. Call it before the first step, and after changing weights."""

    def step(self, codes: Tensor) -> float:
        """Take a step on the mean of -log p, and return that loss. If it is not finite, change no weight."""


def choose_stepper(circuit: Circuit, scheme: Scheme | None, dtype: torch.dtype, adam: Adam, path: str) -> Stepper:
    """The fastest training step that `path` allows.

    On the CPU, a named scheme or dtype without kernels still has the fused optimiser under its plain walk.
    """
    if scheme is None:
        safe = CountingAdamStepper(circuit, Counter(circuit, None, dtype, path), None, adam)
        return TrustedStepper(_in_scheme(circuit, UNCOMPENSATED, dtype, adam, path, watch=True), safe)
    return _in_scheme(circuit, scheme, dtype, adam, path, watch=False)


def _in_scheme(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, adam: Adam, path: str, *, watch: bool) -> Stepper:
    """With `watch`, the loss is NaN if any row is in doubt."""
    obstacle = why_not_fusable(circuit)
    if use_kernels(circuit, scheme, dtype, path, obstacle):
        if circuit.device.type == "cuda":
            from pcnum.kernels.gpu.driver import GpuStepper

            return GpuStepper(circuit, scheme, adam, watch=watch)
        from pcnum.kernels.cpu.driver import CpuStepper

        return CpuStepper(circuit, scheme, adam, watch=watch)
    # The fused optimiser keeps float32 weights, and takes a marginalised leaf to be 1.
    suits = (
        dtype != torch.float64 and not isinstance(scheme, ExtendedRange) and type(scheme).marginal is Scheme.marginal
    )
    if path == "auto" and not obstacle and circuit.device.type == "cpu" and suits and not watch:
        from pcnum.kernels.cpu.driver import WalkStepper

        return WalkStepper(circuit, scheme, dtype, adam)
    return PlainStepper(circuit, scheme, dtype, adam, watch=watch)


class TrustedStepper:
    """The default's step. A fused step cannot take in rows from elsewhere, so it declines a batch with any in doubt."""

    def __init__(self, watched: Stepper, safe: Stepper) -> None:
        self.watched, self.safe, self.path = watched, safe, watched.path

    def reset(self) -> None:
        self.watched.reset()

    def step(self, codes: Tensor) -> float:
        loss = self.watched.step(codes)
        if not math.isfinite(loss):
            loss = self.safe.step(codes)
            self.watched.reset()
        return loss


class PlainStepper:
    """A softmax, the walk, autograd, and torch's own Adam."""

    path = "plain"

    def __init__(
        self, circuit: Circuit, scheme: Scheme, dtype: torch.dtype, adam: Adam, *, watch: bool = False
    ) -> None:
        self.circuit, self.scheme, self.dtype, self.adam, self.watch = circuit, scheme, dtype, adam, watch
        size = 3 * sum(table.logits.numel() * max(table.logits.itemsize, dtype.itemsize) for table in circuit.tables)
        require_memory(size, "a training step on the plain path", circuit.device)
        self.block = block_size(circuit, scheme)

    def reset(self) -> None:
        pass

    @torch.enable_grad()
    def step(self, codes: Tensor) -> float:
        circuit, scheme = self.circuit, self.scheme
        weights = training_weights(circuit, scheme, self.dtype, watch=self.watch)

        def block_loss(block: Tensor) -> Tensor:
            values = walk_from_weights(circuit, scheme, self.dtype, weights, block)
            log_p = watched_root(circuit, values, len(block)) if self.watch else read_root(scheme, values)
            return -log_p.sum() / len(codes)

        total, blocks = Gradients(circuit), codes.split(self.block)
        for block in blocks:
            total.add(block_loss(block), last=block is blocks[-1])
        if math.isfinite(total.loss):
            self.adam.apply([table.logits for table in circuit.tables], total.tables)
            keep_normalised(circuit)
        return total.loss


def training_weights(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, *, watch: bool = False) -> list[Tensor]:
    """The weights of a training step. `ExtendedRange` must lose none, so it gets them in float64.

    So do computed leaves under the `watch`, which takes their logarithms to be true.
    """
    if isinstance(scheme, ExtendedRange):
        return [table.distributions() for table in circuit.tables]
    leaves = circuit.leaves.training_weights(torch.float64 if watch and not circuit.leaves.tabulated else dtype)
    return [leaves, *(layer.training_weights(dtype) for layer in circuit.layers)]


class Gradients:
    """A sum of blocks' losses, and its gradient in each table that is not frozen, by the table's number.

    Only one block's values are held at a time. If the loss is not finite, the gradients mean nothing.
    """

    def __init__(self, circuit: Circuit) -> None:
        self.trained = {n: table.logits for n, table in enumerate(circuit.tables) if table.logits.requires_grad}
        self.loss = 0.0
        self.tables: dict[int, Tensor] = {}

    def add(self, loss: Tensor, *, last: bool = False) -> None:
        """The blocks share the part of the graph that makes the weights, so only the `last` may free it."""
        self.loss += loss.item()
        if not math.isfinite(self.loss):
            return
        new = torch.autograd.grad(loss, list(self.trained.values()), retain_graph=not last, materialize_grads=True)
        for number, gradient in zip(self.trained, new, strict=True):
            self.tables[number] = self.tables[number].add_(gradient) if number in self.tables else gradient
