"""The part of Adam that the fused kernels read and write. Training adds the rest."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # Adam's usual constants. They are no part of any scheme.


@dataclass
class AdamState:
    """The learning rate, the two moments of each table's logits, and the number of steps so far."""

    lr: float
    first: list[Tensor]
    second: list[Tensor]
    steps: int = 0

    @classmethod
    def start(cls, circuit: Circuit, lr: float) -> Self:
        first = [torch.zeros_like(table.logits) for table in circuit.tables]
        second = [torch.zeros_like(table.logits) for table in circuit.tables]
        return cls(lr, first, second)

    def advance(self) -> tuple[float, float]:
        """Count a step. Returns (rate, gain), for the update -rate * first / (gain * sqrt(second) + EPSILON)."""
        self.steps += 1
        return self.lr / (1 - BETA_1**self.steps), 1 / math.sqrt(1 - BETA_2**self.steps)
