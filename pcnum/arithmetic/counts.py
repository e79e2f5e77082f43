"""Expected counts: how often the inputs use each edge and category. EM and smoothing start from them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from pcnum.arithmetic.plain import Evaluator


class Counter(Protocol):
    path: str

    def add(self, codes: Tensor, counts: Sequence[Tensor], weight: float) -> float:
        """Add `weight` times the inputs' mean counts to `counts`, which are shaped like the logits.

        Returns the mean of -log p. If that is not finite, `counts` mean nothing.
        """


class EvaluatingCounter:
    """Counts from any evaluator. The weights change between calls, so each call makes a new one."""

    def __init__(self, evaluator: Callable[[], Evaluator]) -> None:
        self.evaluator, self.path = evaluator, evaluator().path

    def add(self, codes: Tensor, counts: Sequence[Tensor], weight: float) -> float:
        evaluator = self.evaluator()
        blocks = codes.split(evaluator.block)
        roots = [evaluator.root(block) for block in blocks]
        for total, flows in zip(
            counts, evaluator.flows(zip(blocks, map(torch.ones_like, roots), strict=True)), strict=True
        ):
            total.add_(flows, alpha=weight / len(codes))
        return -float(torch.cat(roots).mean())
