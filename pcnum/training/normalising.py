"""Normalising each sum of a circuit, in a way that keeps the circuit's distribution."""

import math

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.schemes import EdgeLogSumExp
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.notices import warn


class _Masses(EdgeLogSumExp):
    """Walks the logarithms of the masses, and moves each input's mass into the weights that it is given."""

    def layer_sums(self, stored: Tensor, products: Tensor) -> Tensor:
        masses = stored.add_(products.mT).logsumexp(1, keepdim=True)
        stored.sub_(masses).masked_fill_(masses == -math.inf, -math.log(stored.shape[1]))  # its parents give it 0
        return masses


@torch.no_grad()
def normalise(circuit: Circuit) -> None:
    """Make every row of weights sum to 1, which divides each head by its mass (Peharz et al., AISTATS 2015)."""
    if circuit.normalised:
        return
    logs = [layer.weights().log() for layer in circuit.layers]
    *_, root = walk(circuit, _Masses(), torch.zeros_like(circuit.leaves.logits[:, :1], dtype=torch.float64), logs)
    if root.min() == -math.inf:
        raise ValueError("the circuit gives every state the probability 0, so there is nothing to train")
    for number, (layer, new) in enumerate(zip(circuit.layers, logs, strict=True), start=1):
        if layer.logits.requires_grad:
            layer.logits.copy_(new)
        elif not torch.allclose(new.exp(), layer.weights(), rtol=1e-6, atol=0):
            raise ValueError(f"layer {number} is frozen, but its weights must be normalised before training")
    if root.abs().max() > 1e-6:
        masses = np.array2string(root.flatten().cpu().numpy(), precision=6).strip("[]")
        warn(f"the logarithm of the circuit's mass is {masses}, and not 0. Training first divides the circuit by it")


def keep_normalised(circuit: Circuit) -> None:
    """After a step on the logits. It changes no softmax."""
    for layer in circuit.layers:
        if not layer.normalised and layer.logits.requires_grad:
            layer.logits.detach().sub_(layer.logits.detach().logsumexp(1, keepdim=True))
