"""One Adam step on the plain path: the twin of the fused kernels."""

import math
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from pcnum.arithmetic.plain import block_size, gradient_walk, read_root
from pcnum.arithmetic.schemes import Scheme
from pcnum.limits import require_memory
from pcnum.model.circuit import Circuit

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # Adam's usual constants. They are no part of any scheme.


@dataclass
class Adam:
    """The optimiser's state. The moments are shaped like each table's logits."""

    lr: float
    first: list[Tensor]
    second: list[Tensor]
    steps: int = 0

    @classmethod
    def start(cls, circuit: Circuit, lr: float) -> Self:
        first, second = ([torch.zeros_like(table.logits) for table in circuit.tables] for _ in range(2))
        return cls(lr, first, second)

    def advance(self) -> tuple[float, float]:
        """Count a step. Returns (rate, gain), for the update -rate * first / (gain * sqrt(second) + EPSILON)."""
        self.steps += 1
        return self.lr / (1 - BETA_1**self.steps), 1 / math.sqrt(1 - BETA_2**self.steps)

    @property
    def tables(self) -> dict[str, list[Tensor]]:
        return {"first": self.first, "second": self.second}

    @torch.no_grad()
    def apply(self, logits: list[Tensor], gradients: dict[int, Tensor]) -> None:
        """A step of torch's own Adam, on the tables that `gradients` numbers."""
        self.update(logits, gradients, self.lr)
        self.advance()

    @torch.no_grad()
    def update(self, logits: list[Tensor], gradients: dict[int, Tensor], lr: float) -> None:
        """Part of a step, at a rate of its own. `advance` ends the step."""
        parameters, first, second = ([tables[n] for n in gradients] for tables in (logits, self.first, self.second))
        steps = [torch.full((), float(self.steps), device=table.device, dtype=torch.float32) for table in parameters]
        torch_adam(
            parameters, list(gradients.values()), first, second, [], steps, fused=True, amsgrad=False,
            beta1=BETA_1, beta2=BETA_2, lr=lr, weight_decay=0, eps=EPSILON, maximize=False,
        )  # fmt: skip


class Stepper(Protocol):
    """Trains one circuit in place, and keeps its optimiser's state up to date."""

    path: str

    def reset(self) -> None:
        """Derive afresh whatever is kept between steps. Call it before the first step, and after changing weights."""

    def step(self, codes: Tensor) -> float:
        """Take a step on the mean of -log p, and return that loss. If it is not finite, change no weight."""


def training_weights(circuit: Circuit, dtype: torch.dtype) -> list[Tensor]:
    return [table.training_weights(dtype) for table in circuit.tables]


class PlainStepper:
    """A softmax, the walk, autograd, and torch's own Adam."""

    path = "plain"

    def __init__(self, circuit: Circuit, scheme: Scheme, dtype: torch.dtype, adam: Adam) -> None:
        self.circuit, self.scheme, self.dtype, self.adam = circuit, scheme, dtype, adam
        self.trained = [number for number, table in enumerate(circuit.tables) if table.logits.requires_grad]
        size = 3 * sum(table.logits.numel() * max(table.logits.itemsize, dtype.itemsize) for table in circuit.tables)
        require_memory(size, "a training step on the plain path", circuit.device)

    def reset(self) -> None:
        pass

    def step(self, codes: Tensor) -> float:
        tables = self.circuit.tables
        logits: list[Tensor] = [tables[number].logits for number in self.trained]
        with torch.enable_grad():
            weights = training_weights(self.circuit, self.dtype)
            loss, gradients = 0.0, None
            for block in codes.split(block_size(self.circuit, self.scheme)):
                log_p = read_root(self.scheme, gradient_walk(self.circuit, self.scheme, self.dtype, weights, block))
                share = -log_p.sum() / len(codes)
                loss += share.item()
                if not math.isfinite(loss):
                    return loss
                new = torch.autograd.grad(share, logits, retain_graph=len(block) < len(codes), materialize_grads=True)
                gradients = new if gradients is None else tuple(map(Tensor.add_, gradients, new))
        self.adam.apply([table.logits for table in tables], dict(zip(self.trained, gradients or (), strict=True)))
        return loss
