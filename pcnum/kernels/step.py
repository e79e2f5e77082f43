"""What the plain path and the kernels share of a training step: Adam, and the masks of dropout."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from pcnum.circuit.circuit import Circuit

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # Adam's usual constants. They are no part of any scheme.


@dataclass
class Adam:
    """The learning rate, the two moments of each table's logits, and the number of steps so far.

    The fused kernels read and write the moments themselves. In the plain path's methods, `logits` lists every table's
    logits, and `gradients` holds those of the trained tables, by their number.
    """

    lr: float
    first: list[Tensor]
    second: list[Tensor]
    steps: int = 0

    @classmethod
    def start(cls, circuit: Circuit, lr: float) -> Self:
        first = [torch.zeros_like(table.logits) for table in circuit.tables]
        second = [torch.zeros_like(table.logits) for table in circuit.tables]
        return cls(lr, first, second)

    @property
    def tables(self) -> dict[str, list[Tensor]]:
        """What a checkpoint stores."""
        return {"first": self.first, "second": self.second}

    def rates(self, lr: float) -> tuple[float, float]:
        """The next step's (rate, gain), for the update -rate * first / (gain * sqrt(second) + EPSILON)."""
        return lr / (1 - BETA_1 ** (self.steps + 1)), 1 / math.sqrt(1 - BETA_2 ** (self.steps + 1))

    def advance(self) -> tuple[float, float]:
        """Count a step, and return its `rates`."""
        rates = self.rates(self.lr)
        self.steps += 1
        return rates

    def apply(self, logits: list[Tensor], gradients: dict[int, Tensor]) -> None:
        """Take a whole step."""
        self.update(logits, gradients, self.lr)
        self.advance()

    @torch.no_grad()
    def update(self, logits: list[Tensor], gradients: dict[int, Tensor], lr: float) -> None:
        """Take part of a step by torch's own Adam, at a rate of its own. `advance` ends the step."""
        parameters = [logits[number] for number in gradients]
        first = [self.first[number] for number in gradients]
        second = [self.second[number] for number in gradients]
        # The fused update pairs values by their place in memory, and on the CPU it does not check the layouts.
        if not all(tensor.is_contiguous() for tensor in (*parameters, *first, *second)):
            raise ValueError("Adam needs contiguous logits and moments")
        steps = [torch.full((), float(self.steps), device=table.device, dtype=torch.float32) for table in parameters]
        torch_adam(
            params=parameters,
            grads=[gradient.contiguous() for gradient in gradients.values()],
            exp_avgs=first,
            exp_avg_sqs=second,
            max_exp_avg_sqs=[],
            state_steps=steps,
            fused=True,
            amsgrad=False,
            beta1=BETA_1,
            beta2=BETA_2,
            lr=lr,
            weight_decay=0,
            eps=EPSILON,
            maximize=False,
        )


class KeyedMask(NamedTuple):
    """A mask for each node and input, made of one random odd int32 key for each node and one for each input.

    Drawing every entry would take longer than the training step. So an entry comes from the leading bits of the two
    keys' product, which wraps around (multiply-shift hashing), and a kernel makes the entries as it goes.
    """

    nodes: Tensor
    inputs: Tensor
    p: float

    @property
    def threshold(self) -> int:
        """A product of odd keys is spread evenly over int32, so the share `p` of them lies below this."""
        return int(self.p * 2**32) - 2**31

    def stays(self) -> Tensor:
        """True for what is not dropped: [regions, inputs, ...] for `nodes` [regions, ...]."""
        inputs = self.inputs.view(-1, *[1] * (self.nodes.ndim - 1))
        return self.nodes[:, None] * inputs >= self.threshold

    def of(self, rows: slice | Tensor, device: str | torch.device = "cpu") -> "KeyedMask":
        """The same mask for some of the inputs."""
        return KeyedMask(self.nodes.to(device), self.inputs[rows].to(device), self.p)


class StepMasks(NamedTuple):
    """What a step drops. The two dictionaries are by the layer's index, and a layer is in one of them at most."""

    weights: dict[int, Tensor]  # alike for the batch: True for what stays, [regions, outputs or 1, inputs]
    products: dict[int, KeyedMask]  # on nodes [regions, products]
    leaves: KeyedMask | None  # on nodes [regions, width, components]
