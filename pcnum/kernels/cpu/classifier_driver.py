"""Lays a RAT-SPN out for the kernels of `classifier`, and shares each layer's regions among threads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from pcnum.arithmetic.trusted import FAR
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves import GaussianLeaves
from pcnum.circuit.limits import require_memory
from pcnum.kernels.adam import BETA_1, BETA_2, AdamState
from pcnum.kernels.cpu.classifier import LOST, MANTISSAS, run_adam, run_layer, run_leaves
from pcnum.kernels.cpu.entry import together
from pcnum.kernels.cpu.simd import LANES
from pcnum.kernels.masks import KeyedMask, StepMasks

_MOST_INPUTS = 256  # at a time


class ClassifierKernel:
    """The gradient of the cross-entropy, and Adam's update. No result depends on the number of threads."""

    def __init__(self, circuit: Circuit, batch_size: int) -> None:
        self.circuit, self.threads = circuit, torch.get_num_threads()
        self.batch = batch = _whole_vectors(math.ceil(batch_size / math.ceil(batch_size / _MOST_INPUTS)))
        if batch % 128 == 0:  # rows that lie a power of two apart would evict each other from the cache
            self.batch = batch = batch + LANES
        shapes = [table.logits.shape for table in circuit.tables]
        widest = _whole_vectors(max(outputs for _, _, outputs in shapes))
        products = max(_whole_vectors(inputs) + widest for _, inputs, _ in shapes[1:])
        leaf_rows = sum(shapes[0][1:])  # one for each component, and two for each variable
        size = sum(regions * (2 * outputs + 4) for regions, _, outputs in shapes)
        size += 2 * self.threads * (products + leaf_rows)
        require_memory(4 * size * batch, "a training step on the fast path")
        self.x = _zeros(circuit.variables, batch, dtype=torch.float64)
        self.layers = [
            (_zeros(regions, MANTISSAS + 2 * outputs, batch), _zeros(regions, batch, dtype=torch.float64))
            for regions, _, outputs in shapes
        ]
        self.weights = [_zeros(regions, outputs, _whole_vectors(inputs)) for regions, inputs, outputs in shapes[1:]]
        self.orders = [_zeros(regions, inputs, 3, dtype=torch.int32) for regions, inputs, _ in shapes[1:]]
        self.sources = [layer.sources[0][0] for layer in circuit.layers]
        self.pairs = [
            layer.child_regions.reshape(len(layer.child_regions), -1, 2) - circuit.starts[source]
            for layer, source in zip(circuit.layers, self.sources, strict=True)
        ]
        self.sum_gradients = [torch.zeros_like(layer.logits) for layer in circuit.layers]
        self.logs = [_zeros(leaf_rows * batch, dtype=torch.float64) for _ in range(self.threads)]
        self.rooms = [tuple(_zeros(products * rows) for rows in (widest, batch, batch, widest)) for _ in self.logs]

    def gradients(self, codes: Tensor, classes: Tensor, masks: StepMasks) -> tuple[float, list[Tensor], Tensor]:
        """The batch's mean loss and its gradient in each table, without the rows that underflow could have changed.

        Those rows come last. The next call writes over the gradients.
        """
        leaves = self.circuit.leaves
        assert isinstance(leaves, GaussianLeaves)
        terms = tuple(term.numpy() for term in leaves.terms(leaves.weights()))
        slopes = torch.zeros_like(leaves.logits, dtype=torch.float64)
        arrays = leaves.scopes.clamp_min(0).int().numpy(), terms, slopes.numpy()
        for gradient in self.sum_gradients:
            gradient.zero_()
        loss, doubt = 0.0, torch.zeros(len(codes), dtype=torch.bool, device="cpu")
        for start in range(0, len(codes), self.batch):
            rows = slice(start, start + self.batch)
            count = len(codes[rows])
            self.x[:, :count], self.x[:, count:] = codes[rows].numpy().T, math.nan
            stages = self._stages(arrays, masks, rows)
            for stage, (values, _) in zip(stages, self.layers, strict=True):
                self._share(partial(stage, False), len(values))
            total, doubt[rows] = self._start_flows(classes[rows], 1 / len(codes))
            loss += total
            for stage, (values, _) in zip(stages[::-1], self.layers[::-1], strict=True):
                self._share(partial(stage, True), len(values))
        return loss, [leaves.gradient(slopes), *self.sum_gradients], doubt.nonzero()[:, 0]

    def update(self, adam: AdamState, number: int, gradient: Tensor, lr: float) -> None:
        """`Adam.update`, for one table."""
        logits, steps = self.circuit.tables[number].logits, adam.steps + 1
        tensors = logits.detach(), gradient, adam.first[number], adam.second[number]
        rate, gain = lr / (1 - BETA_1**steps), 1 / math.sqrt(1 - BETA_2**steps)

        def work(thread: int, start: int, stop: int) -> None:
            run_adam(*(tensor[start:stop].view(-1).numpy() for tensor in tensors), rate, gain)

        self._share(work, len(logits))
        torch.autograd.graph.increment_version(logits)

    def _stages(self, leaves: Any, masks: StepMasks, rows: slice) -> list[Callable[[bool, int, int, int], None]]:
        """For each layer, a function that runs some of its regions forward or backward."""
        leaf_keys = self._keys(masks.leaves, rows)

        def leaf_stage(backward: bool, thread: int, start: int, stop: int) -> None:
            run_leaves(start, stop, backward, self.x, leaves, leaf_keys, self.layers[0], self.logs[thread])

        def stage(arguments: tuple[Any, ...], backward: bool, thread: int, start: int, stop: int) -> None:
            run_layer(start, stop, backward, *arguments, self.rooms[thread])

        stages: list[Callable[[bool, int, int, int], None]] = [leaf_stage]
        for index, layer in enumerate(self.circuit.layers):
            tables = (
                self.pairs[index],
                self.orders[index],
                layer.logits.detach().numpy(),
                self.weights[index],
                self.sum_gradients[index].numpy(),
            )
            kept = masks.weights[index].float().numpy() if index in masks.weights else _zeros(0, 0, 0)
            keys = self._keys(masks.products.get(index), rows)
            stages.append(
                partial(stage, (self.layers[self.sources[index]], self.layers[index + 1], tables, kept, keys))
            )
        return stages

    def _keys(self, mask: KeyedMask | None, rows: slice) -> tuple[np.ndarray, np.ndarray, int]:
        inputs = np.zeros(self.batch, np.int32)
        if mask is None:
            return inputs[:0], inputs, 0
        inputs[: len(mask.inputs[rows])] = mask.inputs[rows].numpy()
        return mask.nodes.numpy().ravel(), inputs, mask.threshold

    def _start_flows(self, classes: Tensor, weight: float) -> tuple[float, Tensor]:
        """Give the root its flows. Returns the rows' part of the loss, and which of them are in doubt."""
        values, scale = (torch.from_numpy(part[0]) for part in self.layers[-1])
        heads, count = self.circuit.heads, len(classes)
        sure = (values[LOST, :count] == 0) & (scale[:count].abs() < FAR)
        logs = values[MANTISSAS : MANTISSAS + heads, :count].T.double().log().masked_fill(~sure[:, None], 0)
        flows = values[MANTISSAS + heads :].zero_()
        flows[:, :count] = ((logs.softmax(1) - one_hot(classes, heads)) * sure[:, None] * weight).T
        return weight * float(cross_entropy(logs[sure], classes[sure], reduction="sum")), ~sure

    def _share(self, work: Callable[[int, int, int], None], regions: int) -> None:
        """Call `work(thread, start, stop)` on an equal share of the regions in each thread."""
        threads = min(self.threads, regions)
        together(lambda n: work(n, n * regions // threads, (n + 1) * regions // threads), range(threads))


def _whole_vectors(count: int) -> int:
    return LANES * math.ceil(count / LANES)


def _zeros(*shape: int, dtype: torch.dtype = torch.float32) -> np.ndarray:
    """torch aligns them."""
    return torch.zeros(shape, dtype=dtype, device="cpu").numpy()
