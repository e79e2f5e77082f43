"""Lays a RAT-SPN out for the kernels of `outer`, and shares the inputs among threads."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.leaves import GaussianLeaves
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.kernels.cpu.entry import together
from pcnum.kernels.cpu.outer import REGION, TILE, run_tiles


class OuterKernel:
    """A tree with Gaussian leaves and outer products of pairs, for one call.

    `rates` holds each layer's rate of dropout, `masks` is "edge" or "node", and `window` is the top and the bottom
    between which mantissas are kept. Results are float64, with NaN for the log scale of a row in doubt.
    """

    def __init__(self, circuit: Circuit, rates: Sequence[float], masks: str, window: tuple[float, float]) -> None:
        assert isinstance(circuit.leaves, GaussianLeaves)
        self.circuit = circuit
        self.block = TILE * block_rows(TILE * circuit.variables, room=2 * MEDIUM)
        self.limits = np.array([*window, 1 / unit_roundoff(torch.float32)], np.float32)
        means, precisions, constants = circuit.leaves.terms(circuit.leaves.weights())
        terms = torch.stack([means.mT, -precisions.mT, constants.mT], 3).numpy()
        widths = np.repeat([table.logits.shape[2] for table in circuit.tables], np.diff(circuit.starts))
        self.slots, leaves = _starts((1 + 3 * widths) * TILE), circuit.starts[1]
        counts = np.diff(circuit.starts[1:])
        children = np.concatenate([layer.child_regions.ravel() for layer in circuit.layers])
        inputs = np.repeat([layer.logits.shape[1] for layer in circuit.layers], counts)
        p = np.repeat(rates, counts)
        regions = np.zeros(len(inputs), REGION)
        regions["slot"], regions["outputs"] = self.slots[leaves:-1], widths[leaves:]
        regions["partitions"] = np.repeat([layer.child_regions[0].size // 2 for layer in circuit.layers], counts)
        regions["children"] = _starts(2 * regions["partitions"])[:-1]
        regions["width"] = widths[children[regions["children"]]]
        regions["p"], regions["q"], regions["log_q"] = p, 1 - p, np.log1p(-p)
        regions["weights"] = _starts(inputs * regions["outputs"])[:-1]
        regions["mask_row"] = inputs if masks == "edge" else 0
        regions["mask"] = regions["weights"] if masks == "edge" else _starts(inputs)[:-1]
        weights = torch.cat([layer.weights().float().mT.flatten() for layer in circuit.layers])
        weights = torch.stack([weights, weights.square()])
        self.room = int(((regions["width"] + 2) * regions["width"] * TILE + inputs * regions["outputs"]).max())
        scopes = circuit.leaves.scopes.clamp_min(0).numpy()
        self.layout = (scopes, terms, self.slots[:leaves], regions, self.slots[children], weights.numpy())

    def moments(self, evidence: Evidence, rows: slice) -> tuple[Tensor, Tensor]:
        """The root's log scale [1, 1, batch], and its means, squares and variances [1, 3 × heads, batch]."""
        return self._run(evidence, rows, np.zeros((0, 0), np.uint8), 3)

    def samples(self, evidence: Evidence, rows: slice, masks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The root's log scale [passes, 1, batch] and mantissas [passes, heads, batch], under each layer's masks."""
        return self._run(evidence, rows, torch.cat([mask.flatten(1) for mask in masks], 1).numpy().view(np.uint8), 1)

    def _run(self, evidence: Evidence, rows: slice, masks: np.ndarray, kinds: int) -> tuple[Tensor, Tensor]:
        """The root's log scale, and `kinds` rows for each head."""
        count, passes = rows.stop - rows.start, max(1, len(masks))
        share = TILE * math.ceil(count / TILE / torch.get_num_threads())
        starts = range(0, count, share)
        outs = [np.empty((passes, 1 + kinds * self.circuit.heads, min(share, count - start))) for start in starts]

        def work(thread: int) -> None:
            memory, out = self._memory(), outs[thread]
            for first in range(0, out.shape[2], 4 * TILE):  # the float64 copy of so few inputs stays in the cache
                part, start = out[..., first : first + 4 * TILE], rows.start + starts[thread] + first
                x = evidence.codes(slice(start, start + part.shape[2])).numpy()
                run_tiles(self.layout, x, evidence.observed is not None, masks, self.limits, memory, out, first)

        together(work, range(len(starts)))
        found = torch.from_numpy(np.concatenate(outs, 2))
        return found[:, :1], found[:, 1:]

    def _memory(self) -> tuple[np.ndarray, ...]:
        """One thread's inputs, leaf logarithms, scales, slots and room for products. torch aligns them."""
        columns = torch.zeros(self.circuit.variables, TILE, dtype=torch.float64, device="cpu")
        logs = columns.new_zeros(self.circuit.leaves.logits.shape[2], TILE)
        scales = columns.new_empty(int(self.slots[-1]))
        slots = torch.empty_like(scales, dtype=torch.float32)
        return tuple(part.numpy() for part in (columns, logs, scales, slots, slots.new_empty(self.room)))


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])
