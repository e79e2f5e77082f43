"""Expected counts: how often the inputs use each edge and category. EM and smoothing start from them."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.gradients import by_size
from pcnum.arithmetic.paths import Task, choose_evaluator, choose_kernel
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.trusted import UNCOMPENSATED, Answer, Tolerance, row_blocks, settle
from pcnum.circuit.circuit import Circuit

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
        self, codes: Tensor, counts: Sequence[Tensor], weight: float, step: int, take: TakeShares | None = None
    ) -> float:
        """Add `weight` times the inputs' mean counts to `counts`, which are shaped like the logits.

        Returns the mean of -log p. If that is not finite, `counts` mean nothing. Computed leaves also give each
        input's part of those counts to `take`. The number of the `step` decides a stochastic format's draws.
        """
        shortcut = None
        if self.kernel:  # which counts the rows that it is sure of as it goes
            log_p = self.kernel.add(codes, counts, weight)
            if self.scheme:
                return -float(log_p.mean())
            shortcut = log_p, torch.zeros_like(log_p)
        log_p, answers = evaluate(
            self.circuit, codes.__getitem__, len(codes), self.scheme, self.dtype, self.asked, shortcut, step
        )
        ones = torch.ones_like(log_p)
        for answer in answers:
            rows = np.array(answer.rows)
            [(_, unit)] = [(rows, 1.0)] if self.scheme else by_size(rows, ones, answer.dtype)
            factor = unit * weight / len(codes)
            evaluator = answer.for_gradients(_sharing(self.circuit, take, factor) if take else self.circuit)
            flows = evaluator.flows((codes[some], ones[some] / unit) for some in row_blocks(rows, evaluator.block))
            for total, flow in zip(counts, flows, strict=True):
                total.add_(flow, alpha=factor)
        return -float(log_p.mean())


def evaluate(
    circuit: Circuit,
    codes: Callable[[np.ndarray], Tensor],
    count: int,
    scheme: Scheme | None,
    dtype: torch.dtype,
    path: str,
    shortcut: tuple[Tensor, Tensor] | None = None,
    step: int = 0,
) -> tuple[Tensor, list[Answer]]:
    """As `settle`, for training, which rounds as its dtype does. A named scheme answers for every row."""
    first = partial(choose_evaluator, scheme=scheme or UNCOMPENSATED, dtype=dtype, path=path, step=step)
    if scheme is None:
        return settle(circuit, codes, count, dtype, first, Tolerance(nats=math.inf), shortcut, normalised=True)
    evaluator = first(circuit)
    log_p = torch.cat([evaluator.root(codes(rows)) for rows in row_blocks(np.arange(count), evaluator.block)])
    return log_p, [Answer(dtype, first, range(count))]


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
