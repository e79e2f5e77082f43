"""One step of training: a batch's expected counts, and Adam on the plain path, from those counts, or fused."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.paths import Task, choose_evaluator, choose_kernel
from pcnum.arithmetic.plain import block_size, read_root, walk_from_weights
from pcnum.arithmetic.precision import is_narrow
from pcnum.arithmetic.queries import by_size
from pcnum.arithmetic.schemes import EdgeLogSumExp, Scheme
from pcnum.arithmetic.trusted import UNCOMPENSATED, Answer, Tolerance, is_far, row_blocks, settle, watched_root
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import require_memory
from pcnum.circuit.weights import SoftmaxTable
from pcnum.kernels.step import Adam

TakeShares = Callable[[Tensor, Tensor], None]
"""Takes some inputs' codes, and each input's count in each component of the leaves, [regions, inputs, components]."""


Spread = Callable[[Tensor], Tensor]


class Counter:
    """Counts in a named scheme or the default, by the fastest way that `path` allows."""

    def __init__(self, circuit: Circuit, scheme: Scheme | None, dtype: torch.dtype, path: str) -> None:
        self.circuit, self.scheme, self.dtype, self.asked = circuit, scheme, dtype, path
        first = scheme or UNCOMPENSATED
        kernel = choose_kernel(Task.COUNT, circuit, first, dtype, path, optional=True)
        self.kernel = kernel(circuit, first, watch=scheme is None) if kernel else None
        self.path = "fast" if self.kernel else choose_evaluator(circuit, first, dtype, path).path

    def add(
        self,
        codes: Tensor,
        counts: Sequence[Tensor],
        weight: float,
        step: int,
        take: TakeShares | None = None,
        watched: Tensor | None = None,
    ) -> float:
        """Add `weight` times the inputs' mean counts to `counts`, which are shaped like the logits.

        Returns the mean of -log p. If that is not finite, `counts` mean nothing. Computed leaves also give each
        input's part of those counts to `take`. The number of the `step` decides a stochastic format's draws.
        `watched` is as in `settle`.
        """
        counted = np.zeros(len(codes), bool)
        if self.kernel:  # which counts the rows that it is sure of as it goes
            watched = log_p = self.kernel.add(codes, counts, weight)
            counted = ~log_p[:, 0].isnan().numpy()
            if self.scheme or counted.all():
                return -float(log_p.mean())
        log_p, answers = evaluate(
            self.circuit, codes.__getitem__, len(codes), self.scheme, self.dtype, self.asked, watched, step
        )
        ones = torch.ones_like(log_p)
        for answer in answers:
            rows = np.array([row for row in answer.rows if not counted[row]], np.int64)
            for group, unit in [(rows, 1.0)] if self.scheme else by_size(rows, ones, answer.dtype):
                factor = unit * weight / len(codes)
                evaluator = answer.for_gradients(_sharing(self.circuit, take, factor) if take else self.circuit)
                blocks = ((codes[some], ones[some] / unit) for some in row_blocks(group, evaluator.block))
                for total, flow in zip(counts, evaluator.flows(blocks), strict=True):
                    total.add_(flow, alpha=factor)
        return -float(log_p.mean())


def evaluate(
    circuit: Circuit,
    codes: Callable[[np.ndarray], Tensor],
    count: int,
    scheme: Scheme | None,
    dtype: torch.dtype,
    path: str,
    watched: Tensor | None = None,
    step: int = 0,
) -> tuple[Tensor, list[Answer]]:
    """As `settle`, for training, which rounds as its dtype does. A named scheme answers for every row."""
    if scheme is None and _trains_on_logs(circuit, dtype):
        log_p, answers = evaluate(circuit, codes, count, EdgeLogSumExp(), torch.float64, path)
        if not is_far(log_p).any():
            return log_p, answers
    first = partial(choose_evaluator, scheme=scheme or UNCOMPENSATED, dtype=dtype, path=path, step=step)
    if scheme is None:
        return settle(circuit, codes, count, dtype, first, Tolerance(nats=math.inf), normalised=True, watched=watched)
    evaluator = first(circuit)
    log_p = torch.cat([evaluator.root(codes(rows)) for rows in row_blocks(np.arange(count), evaluator.block)])
    return log_p, [Answer(dtype, first, range(count))]


def _trains_on_logs(circuit: Circuit, dtype: torch.dtype) -> bool:
    """Whether the default begins with float64 logarithms on every edge, which need no watch, since none underflows.

    In a graph of single nodes, a shared scale saves no exponential, and its watch would be a second walk.
    """
    return circuit.is_sparse and not circuit.is_categorical_elementwise and not is_narrow(dtype)


def _sharing(circuit: Circuit, take: TakeShares, factor: float) -> Circuit:
    """A twin whose backward pass calls `take`. In any scheme, a leaf's count is the gradient in its logarithm."""

    def log_values(weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        logs = circuit.leaves.log_values(weights, codes, dtype)
        logs.register_hook(lambda gradient: take(codes, gradient.double() * factor))
        return logs

    twin, leaves = copy.copy(circuit), copy.copy(circuit.leaves)
    vars(leaves)["log_values"] = log_values
    vars(twin)["_modules"] = circuit._modules | {"leaves": leaves}
    return twin


class Stepper(Protocol):
    """Trains one circuit in place, and keeps its optimiser's state up to date."""

    path: str

    def reset(self) -> None:
        """Derive afresh whatever is kept between steps. Call it before the first step, and after changing weights."""

    def step(self, codes: Tensor) -> float:
        """Take a step on the mean of -log p, and return that loss. If it is not finite, change no weight."""


def choose_stepper(circuit: Circuit, scheme: Scheme | None, dtype: torch.dtype, adam: Adam, path: str) -> Stepper:
    """The fastest training step that `path` allows. Without a scheme it watches, and is NaN if any row is in doubt."""
    first, watch = scheme or UNCOMPENSATED, scheme is None
    stepper: Stepper
    if fused := choose_kernel(Task.STEP, circuit, first, dtype, path):
        stepper = fused(circuit, first, adam, watch=watch)
    elif scheme and (fused := choose_kernel(Task.UPDATE, circuit, scheme, dtype, path)):
        stepper = fused(circuit, scheme, dtype, adam)
    elif watch and _trains_on_logs(circuit, dtype):
        stepper = PlainStepper(circuit, EdgeLogSumExp(), torch.float64, adam, watch=True)
    else:
        stepper = PlainStepper(circuit, first, dtype, adam, watch=watch)
    if scheme:
        return stepper
    return TrustedStepper(stepper, CountingAdamStepper(circuit, Counter(circuit, None, dtype, path), None, adam))


class TrustedStepper:
    """The default's step. A fused step cannot take in rows from elsewhere, so it declines a batch with any in doubt."""

    def __init__(self, watched: Stepper, safe: "CountingAdamStepper") -> None:
        self.watched, self.safe, self.path = watched, safe, watched.path

    def reset(self) -> None:
        self.watched.reset()

    def step(self, codes: Tensor) -> float:
        loss = self.watched.step(codes)
        if not math.isfinite(loss):
            loss = self.safe.step(codes, getattr(self.watched, "watched_log_p", None))
            self.watched.reset()
        return loss


class PlainStepper:
    """A softmax, the walk, autograd, and torch's own Adam."""

    path = "plain"
    watched_log_p: Tensor | None = None  # of the last batch, under `PowerOfTwo`'s watch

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
        is_scaled = self.watch and scheme is UNCOMPENSATED
        total, blocks, roots = Gradients(circuit), codes.split(self.block), []
        for block in blocks:
            values = walk_from_weights(circuit, scheme, self.dtype, weights, block)
            log_p = watched_root(circuit, values, len(block)) if is_scaled else read_root(scheme, values)
            roots.append(log_p.detach())
            total.add(-log_p.sum() / len(codes), last=block is blocks[-1])
        self.watched_log_p = torch.cat(roots) if is_scaled else None
        # Where no logarithm underflows, the gradient in a subnormal weight can still overflow.
        if self.watch and (is_far(torch.cat(roots)).any() or not total.is_finite()):
            return math.nan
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

    def is_finite(self) -> bool:
        return math.isfinite(self.loss + sum(gradient.sum() for gradient in self.tables.values()))


class CountingAdamStepper:
    """Adam, on the gradient that the counts give, smoothed or not: weight * (the row's total count) - count."""

    def __init__(self, circuit: Circuit, counter: Counter, spread: Spread | None, adam: Adam) -> None:
        self.circuit, self.counter, self.spread, self.adam, self.path = circuit, counter, spread, adam, counter.path
        self.finite = True

    def reset(self) -> None:
        pass

    def step(self, codes: Tensor, watched: Tensor | None = None) -> float:
        logits: list[Tensor] = [table.logits for table in self.circuit.tables]
        counts = [torch.zeros_like(table) for table in logits]
        loss = self.counter.add(codes, counts, 1, self.adam.steps, watched=watched) if self.finite else math.nan
        if math.isfinite(loss):
            if self.spread:
                counts[0] = self.spread(counts[0]).masked_fill_(logits[0] == -math.inf, 0)
            self.finite = all(count.sum(1).isfinite().all() for count in counts)
            gradients = {}
            for number, (table, count) in enumerate(zip(self.circuit.tables, counts, strict=True)):
                if table.logits.requires_grad and isinstance(table, SoftmaxTable):
                    totals = count.sum(1, keepdim=True)
                    gradients[number] = count.neg_().addcmul_(table.logits.softmax(1), totals)
                elif table.logits.requires_grad:
                    gradients[number] = table.gradient(count.double().neg_())
            self.adam.apply(logits, gradients)
            keep_normalised(self.circuit)
        return loss


def keep_normalised(circuit: Circuit) -> None:
    """After a step on the logits. It changes no softmax."""
    for layer in circuit.layers:
        if not layer.normalised and layer.logits.requires_grad:
            layer.logits.detach().sub_(layer.logits.detach().logsumexp(1, keepdim=True))
