"""Lays a RAT-SPN out for the kernels of `outer`, and shares the inputs among threads."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.gaussians import gaussian_terms
from pcnum.arithmetic.precision import unit_roundoff
from pcnum.evidence import Evidence
from pcnum.kernels.cpu.entry import together
from pcnum.kernels.cpu.outer import REGION, TILE, run_tiles
from pcnum.model.circuit import Circuit
from pcnum.model.leaves import GaussianLeaves
from pcnum.uncertainty import quick, sampled
from pcnum.uncertainty.masks import Dropout, draw_mask, streams
from pcnum.uncertainty.scaled import Window, window
from pcnum.uncertainty.treatments import Moments

_BLOCK_VALUES, _MASKS_AT_ONCE, _OUTPUTS_AT_ONCE = 2**21, 2**24, 2**21


class OuterKernel:
    """One circuit that `quick.serves`, with Gaussian leaves, for one call."""

    def __init__(self, circuit: Circuit, dropout: Dropout) -> None:
        assert isinstance(circuit.leaves, GaussianLeaves)
        self.circuit, self.dropout, self.block = (
            circuit,
            dropout,
            TILE * (1 + _BLOCK_VALUES // circuit.variables // TILE),
        )
        means, precisions, constants = gaussian_terms(circuit.leaves.scopes, circuit.leaves.weights())
        terms = torch.stack([means.mT, -precisions.mT, constants.mT], 3).numpy()
        self.shapes = [layer.logits.mT.shape for layer in circuit.layers]
        widths = np.repeat([table.logits.shape[2] for table in circuit.tables], np.diff(circuit.starts))
        self.slots, leaves = _starts((1 + 3 * widths) * TILE), circuit.starts[1]
        counts = np.diff(circuit.starts[1:])
        children = np.concatenate([layer.child_regions.ravel() for layer in circuit.layers])
        inputs = np.repeat([shape[2] for shape in self.shapes], counts)
        regions = np.zeros(len(inputs), REGION)
        regions["slot"], regions["outputs"] = self.slots[leaves:-1], widths[leaves:]
        regions["partitions"] = np.repeat([layer.child_regions[0].size // 2 for layer in circuit.layers], counts)
        regions["children"] = _starts(2 * regions["partitions"])[:-1]
        regions["width"], regions["p"] = (
            widths[children[regions["children"]]],
            np.repeat(dropout.rates(circuit), counts),
        )
        regions["weights"] = _starts(inputs * regions["outputs"])[:-1]
        regions["mask_row"] = inputs if dropout.masks == "edge" else 0
        regions["mask"] = regions["weights"] if dropout.masks == "edge" else _starts(inputs)[:-1]
        weights = torch.cat([layer.weights().float().mT.flatten() for layer in circuit.layers])
        self.room = int(((regions["width"] + 2) * regions["width"] * TILE + inputs * regions["outputs"]).max())
        self.layout = (
            circuit.leaves.scopes.clamp_min(0).numpy(), terms, self.slots[:leaves], regions, self.slots[children],
            torch.stack([weights, weights.square()]).numpy(),
        )  # fmt: skip

    def moments(self, evidence: Evidence) -> Iterator[tuple[slice, Moments]]:
        """As `quick.heads`."""
        limits = window(torch.float32, quick.HEADROOM)
        for rows in evidence.slices(self.block):
            log_scale, values = self._run(evidence, rows, np.zeros((0, 0), np.uint8), limits, 3)
            mean, square, variance = values[:, None].chunk(3, 2)
            yield rows, quick.read(quick.Scaled(mean, square, variance, log_scale[:, None]), limits)

    def samples(self, evidence: Evidence, passes: int, seed: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """As `sampled_heads`, with the same masks."""
        limits, rates = window(torch.float32, sampled.HEADROOM), self.dropout.rates(self.circuit)
        for rows in evidence.slices(self.block):
            rngs, outputs = streams(self.circuit, seed, 0), (rows.stop - rows.start) * self.circuit.heads
            step = 1 + min(_MASKS_AT_ONCE // self.layout[5].shape[1], _OUTPUTS_AT_ONCE // outputs)
            for first in range(0, passes, step):
                count, layers = min(step, passes - first), zip(rngs, rates, self.shapes, strict=True)
                masks = [draw_mask(rng, self.dropout.masks, p, count, shape).flatten(1) for rng, p, shape in layers]
                log_scale, values = self._run(evidence, rows, torch.cat(masks, 1).numpy().view(np.uint8), limits, 1)
                yield slice(first, first + count), rows, (values.double().log_() + log_scale - math.log(limits.top)).mT

    def _run(
        self, evidence: Evidence, rows: slice, masks: np.ndarray, limits: Window, kinds: int
    ) -> tuple[Tensor, Tensor]:
        """The root's log scale, and `kinds` rows for each head."""
        count, variables = rows.stop - rows.start, self.circuit.variables
        share = TILE * math.ceil(count / TILE / torch.get_num_threads())
        starts, constants = range(0, count, share), np.array([*limits, 1 / unit_roundoff(torch.float32)], np.float32)
        shapes = [(len(masks) or 1, 1 + kinds * self.circuit.heads, min(share, count - start)) for start in starts]
        outs = [np.empty(shape, np.float32) for shape in shapes]

        def work(thread: int) -> None:
            wide = (torch.zeros(size, TILE, dtype=torch.float64) for size in (variables, self.layout[1].shape[1]))
            narrow = (torch.empty(size, dtype=torch.float32) for size in (int(self.slots[-1]), self.room))
            memory, out = tuple(part.numpy() for part in (*wide, *narrow)), outs[thread]
            for first in range(0, out.shape[2], 4 * TILE):  # the float64 copy of so few inputs stays in the cache
                part, start = out[..., first : first + 4 * TILE], rows.start + starts[thread] + first
                x = evidence.codes(slice(start, start + part.shape[2])).numpy()
                run_tiles(self.layout, x, evidence.observed is not None, masks, constants, memory, out, first)

        together(work, range(len(starts)))
        found = torch.from_numpy(np.concatenate(outs, 2))
        return found[:, :1], found[:, 1:]


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])
