"""What every scheme is held against: the true values and gradients for a set of inputs."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from tqdm import tqdm

from pcnum.arithmetic.schemes import Exact
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import require_memory
from pcnum.reference.inputs import input_blocks, values_per_input
from pcnum.reference.truth import Truth, true_flows, true_layers

_BYTES_PER_VALUE, _BYTES_PER_WEIGHT = 80, 72  # at the peak, with one scheme's own share


@dataclass(frozen=True)
class TrueLayer:
    """Arrays [regions, inputs, components]. `flow` is the derivative of log p in the logarithm of each value."""

    high: np.ndarray
    low: np.ndarray
    fraction: np.ndarray
    exponent: np.ndarray
    flow: np.ndarray

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*(array[:, rows] for array in vars(self).values()))

    @property
    def truth(self) -> Truth:
        return Truth(self.high, self.low)

    def exact(self, device: torch.device) -> Exact:
        return Exact(*(torch.from_numpy(array).to(device) for array in (self.fraction, self.exponent, self.high)))


@dataclass(frozen=True)
class Standard:
    """For each layer: its true values, and its float64 weights and their expected counts, shaped like the logits."""

    layers: list[TrueLayer]
    weights: list[torch.Tensor]
    counts: list[torch.Tensor]


def establish(circuit: Circuit, x: np.ndarray, reference: str, bits: int, progress: bool) -> Standard:
    """Run the reference once, on what `read_inputs` gives. Every scheme and dtype reads the result."""
    size = _BYTES_PER_VALUE * len(x) * values_per_input(circuit)
    size += _BYTES_PER_WEIGHT * sum(table.logits.numel() for table in circuit.tables)
    require_memory(size, f"probing {len(x):,} inputs")
    arrays = circuit.to_arrays()
    weights = [table.weights().detach() for table in circuit.tables]
    counts, blocks = [np.zeros(weights[0].shape).mT, *(np.zeros(table.mT.shape) for table in weights[1:])], []
    of_leaves: Any = [row.numpy().T for row in circuit.leaves.rows(torch.from_numpy(counts[0].mT))]  # views
    with tqdm(total=len(x), desc=reference, unit="input", disable=not progress) as bar:
        for block in input_blocks(circuit, x, bits):
            truths = true_layers(arrays, block, reference, bits)
            flows = true_flows(arrays, block, truths, [of_leaves, *counts[1:]])
            blocks.append([(t.high, t.low, *t.binary(), flow) for t, flow in zip(truths, flows, strict=True)])
            bar.update(len(block))
    layers = [
        TrueLayer(*(np.concatenate(pieces, 1) for pieces in zip(*layer, strict=True)))
        for layer in zip(*blocks, strict=True)
    ]
    return Standard(layers, weights, [torch.from_numpy(table).mT for table in counts])
