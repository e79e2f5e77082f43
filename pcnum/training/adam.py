"""Adam on the plain path: torch's own update, on the state that the kernels share."""

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from pcnum.kernels.adam import BETA_1, BETA_2, EPSILON, AdamState


class Adam(AdamState):
    """`logits` lists every table's logits, and `gradients` holds those of the trained tables, by their number."""

    @property
    def tables(self) -> dict[str, list[Tensor]]:
        """What a checkpoint stores."""
        return {"first": self.first, "second": self.second}

    def apply(self, logits: list[Tensor], gradients: dict[int, Tensor]) -> None:
        """Take a whole step."""
        self.update(logits, gradients, self.lr)
        self.advance()

    @torch.no_grad()
    def update(self, logits: list[Tensor], gradients: dict[int, Tensor], lr: float) -> None:
        """Take part of a step, at a rate of its own. `advance` ends the step."""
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
