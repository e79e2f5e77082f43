"""Expected counts: how often the inputs use each edge and category. EM and smoothing start from them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.plain import Evaluator
from pcnum.arithmetic.schemes import Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.kernels import use_kernels, why_not_fusable


class Counter(Protocol):
    path: str

    def add(self, codes: Tensor, counts: Sequence[Tensor], weight: float) -> float:
        """Add `weight` times the inputs' mean counts to `counts`, which are shaped like the logits.

        Returns the mean of -log p. If that is not finite, `counts` mean nothing.
        """


def choose_counter(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, path: str) -> Counter:
    """The fastest way to expected counts that `path` allows."""
    if circuit.device.type == "cpu" and use_kernels(circuit, scheme, dtype, path) and not why_not_fusable(circuit):
        from pcnum.kernels.cpu.driver import CpuCounter

        return CpuCounter(circuit, scheme)
    return EvaluatingCounter(lambda: choose_evaluator(circuit, scheme, dtype, path))


class EvaluatingCounter:
    """Counts from any evaluator. The weights change between calls, so each call makes a new one."""

    def __init__(self, evaluator: Callable[[], Evaluator]) -> None:
        self.evaluator, self.path = evaluator, evaluator().path

    def add(self, codes: Tensor, counts: Sequence[Tensor], weight: float) -> float:
        evaluator = self.evaluator()
        blocks = codes.split(evaluator.block)
        roots = [evaluator.root(block) for block in blocks]
        flows = evaluator.flows((block, torch.ones_like(root)) for block, root in zip(blocks, roots, strict=True))
        for total, flow in zip(counts, flows, strict=True):
            total.add_(flow, alpha=weight / len(codes))
        return -float(torch.cat(roots).mean())
