"""Lays a RAT-SPN out for the kernels of `outer`, and shares the inputs among threads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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

_MOST_TURNS = 10  # passes that share the first layer's work


class Plan(NamedTuple):
    """The passes to make: their masks [passes, all the layers' nodes or edges], and a `RepetitionKernel`'s turns."""

    masks: np.ndarray = np.zeros((0, 0), np.uint8)
    turns: np.ndarray = np.zeros((0, 2), np.int64)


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
        self.room = int(((regions["width"] + 2) * regions["width"] * TILE + inputs * regions["outputs"]).max())
        scopes = circuit.leaves.scopes.clamp_min(0).numpy()
        self.layout = (scopes, terms, self.slots[:leaves], regions, self.slots[children], self._weights().numpy())
        self.parts = 0

    def _weights(self) -> Tensor:
        """Each region's [outputs, inputs] in one row, and their squares in another."""
        weights = torch.cat([layer.weights().float().mT.flatten() for layer in self.circuit.layers])
        return torch.stack([weights, weights.square()])

    def moments(self, evidence: Evidence, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The root's log scale [1, 1, batch], and its means, squares and variances [1, 3 × heads, batch]."""
        return self._run(self.layout, evidence, rows, Plan(), 3)

    def samples(self, evidence: Evidence, rows: np.ndarray, masks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The root's log scale [passes, 1, batch] and mantissas [passes, heads, batch], under each layer's masks."""
        return self._run(self.layout, evidence, rows, Plan(_joined(masks)), 1)

    def _run(self, layout: Any, evidence: Evidence, rows: np.ndarray, plan: Plan, kinds: int) -> tuple[Tensor, Tensor]:
        """The root's log scale, and `kinds` rows for each head."""
        count, passes = len(rows), max(1, len(plan.masks))
        share = TILE * math.ceil(count / TILE / torch.get_num_threads())
        starts = range(0, count, share)
        outs = [np.empty((passes, 1 + kinds * self.circuit.heads, min(share, count - start))) for start in starts]

        def work(thread: int) -> None:
            memory, out = self._memory(), outs[thread]
            for first in range(0, out.shape[2], 4 * TILE):  # the float64 copy of so few inputs stays in the cache
                start = starts[thread] + first
                x = evidence.codes(rows[start : start + min(4 * TILE, out.shape[2] - first)]).numpy()
                run_tiles(layout, x, evidence.observed is not None, tuple(plan), self.limits, memory, out, first)

        together(work, range(len(starts)))
        found = torch.from_numpy(np.concatenate(outs, 2))
        return found[:, :1], found[:, 1:]

    def _memory(self) -> tuple[np.ndarray, ...]:
        """One thread's inputs, leaf logarithms, scales, slots, and room for products and parts. torch aligns them."""
        columns = torch.zeros(self.circuit.variables, TILE, dtype=torch.float64, device="cpu")
        logs = columns.new_zeros(self.circuit.leaves.logits.shape[2], TILE)
        scales = columns.new_empty(int(self.slots[-1]))
        slots = torch.empty_like(scales, dtype=torch.float32)
        rooms = slots.new_empty(self.room), slots.new_empty(self.parts)
        return tuple(part.numpy() for part in (columns, logs, scales, slots, *rooms))


class RepetitionKernel(OuterKernel):
    """The same under node masks, for one of the root's partitions at a time. No other region may have several."""

    def __init__(self, circuit: Circuit, rates: Sequence[float], window: tuple[float, float]) -> None:
        super().__init__(circuit, rates, "node", window)
        scopes, terms, slots, regions, children, weights = self.layout
        pairs, owners = circuit.layers[-1].child_regions.reshape(-1, 2), np.full(circuit.starts[-1], -1)
        owners[pairs] = np.arange(len(pairs))[:, None]
        for layer, start in reversed(list(zip(circuit.layers[:-1], circuit.starts[1:], strict=False))):
            owners[layer.child_regions.reshape(-1, 2)] = owners[start : start + len(layer.child_regions), None]
        self.layouts, size = [], regions["width"][-1] ** 2
        for number in range(len(pairs)):
            owners[-1] = number
            leaves, own = owners[: len(slots)] == number, regions[owners[len(slots) :] == number]
            own["partitions"][-1] = 1
            for name, step in (("children", 2), ("mask", size), ("weights", size * circuit.heads)):
                own[name][-1] += number * step
            self.layouts.append((scopes[leaves], terms[leaves], slots[leaves], own, children, weights))
        self.parts = int(leaves.sum()) // 2 * (_MOST_TURNS + 1) * int(regions["outputs"][0]) * TILE

    def _weights(self) -> Tensor:
        """Each region's [inputs, outputs], in one row."""
        return torch.cat([layer.weights().float().flatten() for layer in self.circuit.layers])[None]

    @staticmethod
    def plan(masks: Sequence[Tensor]) -> Plan:
        """Group consecutive passes among which no node of the first layer is dropped twice.

        `turns` holds each pass's turn in its group, from 1, and the group's size. In a group's first pass, the first
        layer's masks give way to the turn in which each node is dropped, or 0.
        """
        marks, dropped = _joined(masks), ~masks[0].flatten(1).numpy()
        turns: list[tuple[int, int]] = []
        while len(turns) < len(marks):
            first, count = len(turns), 0
            own = marks[first, : dropped.shape[1]]
            own[:] = 0
            for nodes in dropped[first : first + _MOST_TURNS]:
                if (nodes & (own > 0)).any():
                    break
                count += 1
                own += nodes * np.uint8(count)
            turns += [(turn, count) for turn in range(1, count + 1)]
        return Plan(marks, np.array(turns, np.int64))

    def repetition(self, number: int, evidence: Evidence, rows: np.ndarray, plan: Plan) -> tuple[Tensor, Tensor]:
        """As `samples`, for one repetition's part of the heads."""
        return self._run(self.layouts[number], evidence, rows, plan, 1)


def _joined(masks: Sequence[Tensor]) -> np.ndarray:
    return torch.cat([mask.flatten(1) for mask in masks], 1).numpy().view(np.uint8)


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])
