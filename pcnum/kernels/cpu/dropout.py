"""A RAT-SPN under dropout in float32, a tile of inputs at a time. The plain twins are in `pcnum.uncertainty`.

A region's slot has rows of TILE floats: what underflow may have cost its values, then each component's mean, its
square, and its variance. Moments use no first row, and passes with masks no squares or variances. The region's log
scale is at the same place in `scales`, in float64. `limits` holds the window's top and bottom, and 1 / u.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.compiled import entry_point, together
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.leaves import GaussianLeaves
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.kernels.cpu.matrix import multiply
from pcnum.kernels.cpu.simd import (
    FLUSHING,
    LANES,
    Lanes,
    Pointer,
    double,
    doubles,
    exp,
    floats,
    fma,
    inlined,
    kernel,
    larger,
    load,
    load_within,
    log,
    single,
    store,
    store_within,
    swap_underflow,
    where,
)

TILE = 4 * LANES  # inputs: the width of the widest tile of a matrix product
_AT_ONCE = 64  # products that stay in the first-level cache
REGION = np.dtype(
    [(name, np.int64) for name in ("slot", "outputs", "width", "partitions", "children", "weights", "mask", "mask_row")]
    + [("log_q", np.float64), ("p", np.float32), ("q", np.float32)],
    align=True,
)
"""Offsets into the other arrays. `width` is each child's, and `mask_row` the mask's stride from output to output."""

_MOST_TURNS = 10  # passes that share the first layer's work


@inlined
def _flush(values: Lanes, limits: Any) -> Lanes:
    """Below the window a value becomes 0, so that no product of two is subnormal."""
    return where(values < limits[1], 0.0, values)


@inlined
def _exp_of_double(logs: Lanes) -> Lanes:
    """In float32, corrected for the rounding of its argument."""
    rounded = single(logs)
    found = exp(rounded)
    return where(found > 0.0, fma(found, single(logs - double(rounded)), found), found)


@kernel
def _leaf(
    x: Pointer, scope: Any, terms: Any, missing: bool, logs: Pointer, slot: Pointer, scale: Pointer, limits: Any
) -> None:
    """`terms` is [components, width, 3]: the mean, minus half the precision, and the normaliser's logarithm."""
    components = terms.shape[0]
    for lane in range(0, TILE, 2 * LANES):
        for component in range(components):
            first, second, constants = double(0.0), double(0.0), 0.0
            for place in range(len(scope)):
                row, term = x + (scope[place] * TILE + lane), terms[component, place]
                a, b = load(row, 0) - term[0], load(row, LANES) - term[0]
                if missing:
                    first = where(a < math.inf, fma(a * term[1], a, first) + term[2], first)
                    second = where(b < math.inf, fma(b * term[1], b, second) + term[2], second)
                else:
                    first, second, constants = (
                        fma(a * term[1], a, first),
                        fma(b * term[1], b, second),
                        constants + term[2],
                    )
            store(logs, component * TILE + lane, first + constants)
            store(logs, component * TILE + lane + LANES, second + constants)
    for lane in range(0, TILE, LANES):
        shift = load(logs, lane)
        for component in range(1, components):
            shift = larger(load(logs, component * TILE + lane), shift)
        store(scale, lane, shift)
        store(slot, lane, single(0.0))
        for component in range(components):
            ratio = _exp_of_double(load(logs, component * TILE + lane) - shift)
            mean = _flush(ratio * limits[0], limits)
            store(slot, (1 + component) * TILE + lane, mean)
            store(slot, (1 + components + component) * TILE + lane, _flush(mean * ratio, limits))


@inlined
def _of_pair(rows: Pointer, children: Any, partition: int, lane: int) -> Lanes:
    """The sum of the first rows of a partition's two children."""
    return load(rows + children[2 * partition], lane) + load(rows + children[2 * partition + 1], lane)


@inlined
def _common_scale(scales: Pointer, children: Any, partitions: int, lane: int) -> Lanes:
    scale = double(-math.inf)
    for partition in range(partitions):
        own = _of_pair(scales, children, partition, lane)
        scale = larger(scale, own)  # a NaN stays
        scale = where(own < math.inf, scale, own)
    return scale


@inlined
def _log_factor(scales: Pointer, region: Any, children: Any, partition: int, lane: int) -> Lanes:
    """What brings a partition's products to the region's common scale."""
    return _of_pair(scales, children, partition, lane) - load(scales + region.slot, lane)


@inlined
def _largest(rows: Pointer, count: int, lane: int) -> Lanes:
    found = load(rows, lane)
    for row in range(1, count):
        found = larger(load(rows, row * TILE + lane), found)
    return found


@inlined
def _sums(weights: Pointer, region: Any, partition: int, products: Pointer, out: Pointer) -> None:
    size = region.width * region.width
    matrix, shape = (weights + partition * size, size * region.partitions, 1), (region.outputs, size, TILE)
    multiply(matrix, (products, TILE), (out, TILE), shape, partition > 0, (products, 0))


@kernel
def _means(region: Any, children: Any, weights: Pointer, values: Pointer, scales: Pointer, products: Pointer) -> None:
    """The region's scale, and its sums of the children's means before they are rescaled."""
    slot, width = values + region.slot, region.width
    for lane in range(0, TILE, LANES):
        store(scales + region.slot, lane, _common_scale(scales, children, region.partitions, lane))
    for partition in range(region.partitions):
        left, right = values + children[2 * partition], values + children[2 * partition + 1]
        if region.partitions > 1:
            for lane in range(0, TILE, LANES):
                factor = _exp_of_double(_log_factor(scales, region, children, partition, lane))
                for i in range(width):
                    store(products, (width * width + i) * TILE + lane, load(left, (1 + i) * TILE + lane) * factor)
            left = products + (width * width - 1) * TILE
        for i in range(width):
            row = left + (1 + i) * TILE
            a, b, c, d = load(row, 0), load(row, LANES), load(row, 2 * LANES), load(row, 3 * LANES)
            for j in range(width):
                source, target = right + (1 + j) * TILE, products + (i * width + j) * TILE
                store(target, 0, a * load(source, 0))
                store(target, LANES, b * load(source, LANES))
                store(target, 2 * LANES, c * load(source, 2 * LANES))
                store(target, 3 * LANES, d * load(source, 3 * LANES))
        _sums(weights, region, partition, products, slot + TILE)


@kernel
def _sampled(
    region: Any, children: Any, weights: Any, mask: Any, values: Pointer, scales: Pointer, room: Pointer, limits: Any
) -> None:
    inputs = region.partitions * region.width**2
    masked = room + (region.width**2 + 2 * region.width) * TILE
    for output in range(region.outputs):
        row, kept = weights[region.weights + output * inputs :], mask[region.mask + output * region.mask_row :]
        for place in range(inputs):
            masked[output * inputs + place] = row[place] * kept[place]
    _means(region, children, masked, values, scales, room)
    _rescale(region, children, values, scales, limits)


@kernel
def _add_marked(
    region: Any, children: Any, weights: Pointer, marks: Any, mark: int, values: Pointer, room: Pointer, out: Pointer
) -> None:
    """Set `out` to the sums over the products that have this `mark`. The weights are [inputs, outputs]."""
    width, outputs, count = region.width, region.outputs, 0
    left, right, chosen = values + children[0], values + children[1], room + width * width * TILE
    for place in range(0, outputs * TILE, LANES):
        store(out, place, single(0.0))
    for i in range(width):
        row = left + (1 + i) * TILE
        a, b, c, d = load(row, 0), load(row, LANES), load(row, 2 * LANES), load(row, 3 * LANES)
        for j in range(width):
            if marks[region.mask + i * width + j] == mark:
                source, target = right + (1 + j) * TILE, room + count * TILE
                store(target, 0, a * load(source, 0))
                store(target, LANES, b * load(source, LANES))
                store(target, 2 * LANES, c * load(source, 2 * LANES))
                store(target, 3 * LANES, d * load(source, 3 * LANES))
                own = weights + (region.weights + (i * width + j) * outputs)
                for output in range(0, outputs, LANES):
                    store_within(chosen + count * outputs, output, outputs, load_within(own, output, outputs))
                count += 1
        if count and (count + width > _AT_ONCE or i == width - 1):
            multiply((chosen, 1, outputs), (room, TILE), (out, TILE), (outputs, count, TILE), True, (room, 0))
            count = 0


@kernel
def _in_turn(circuit: Any, marks: Any, turn: int, turns: int, memory: Any, limits: Any) -> None:
    """One pass through one repetition under node masks, which `marks` holds as `RepetitionKernel.plan` describes.

    The leaves are the same in every pass. So the first layer adds up the products of each turn once, in `parts`, and
    a pass takes all the parts but its own.
    """
    _, _, leaves, regions, children, table = circuit
    values, scales, room, parts = memory
    weights = floats(table.ctypes.data)
    for region in regions:
        own, sums, size = children[region.children :], values + (region.slot + TILE), region.outputs * TILE
        if own[0] > leaves[-1]:
            _add_marked(region, own, weights, marks, 1, values, room, sums)
        else:
            if turn == 1:
                for part in range(turns + 1):
                    _add_marked(region, own, weights, marks, part, values, room, parts + part * size)
            for place in range(0, size, LANES):
                total = load(parts, place)
                for part in range(1, turns + 1):
                    if part != turn:
                        total = total + load(parts, part * size + place)
                store(sums, place, total)
            parts = parts + (turns + 1) * size
        for lane in range(0, TILE, LANES):
            store(scales + region.slot, lane, _of_pair(scales, own, 0, lane))
        _rescale(region, own, values, scales, limits)


@kernel
def _rescale(region: Any, children: Any, values: Pointer, scales: Pointer, limits: Any) -> None:
    """Bring a pass's sums into the window, and count what underflow may have cost them."""
    inputs, slot = region.partitions * region.width**2, values + region.slot
    top, bottom = limits[0], limits[1]
    for lane in range(0, TILE, LANES):
        lost = single(0.0)
        for partition in range(region.partitions):
            # Each factor may have lost its own count, and what `_flush` took. The other factor is at most the top, and
            # 2 is a margin.
            own = (_of_pair(values, children, partition, lane) + 2 * bottom) * (2 * top)
            if region.partitions > 1:
                own = own * _exp_of_double(_log_factor(scales, region, children, partition, lane))
            lost = larger(own, lost)
        lost = lost + inputs  # each weight may have underflowed too
        shift = log(larger(_largest(slot + TILE, region.outputs, lane), lost) * (1 / (top * top)))
        factor = single(1 / top) / exp(shift)  # so that the logarithm's rounding costs nothing
        store(scales + region.slot, lane, load(scales + region.slot, lane) + double(shift))
        # Where every sum is above lost / u, the loss is within one rounding, and is forgotten.
        floor, remaining = lost * limits[2], single(0.0)
        for output in range(1, region.outputs + 1):
            value = load(slot, output * TILE + lane)
            remaining = where(value > floor, remaining, lost * factor)
            store(slot, output * TILE + lane, _flush(value * factor, limits))
        store(slot, lane, remaining)


@kernel
def _moments(
    region: Any, children: Any, weights: Any, values: Pointer, scales: Pointer, room: Pointer, limits: Any, exact: bool
) -> None:
    """`weights` holds the weights, then their squares. `exact` children have no variance."""
    slot, width, outputs, top = values + region.slot, region.width, region.outputs, limits[0]
    _means(region, children, floats(weights[0].ctypes.data) + region.weights, values, scales, room)
    variances, ceilings = slot + (1 + 2 * outputs) * TILE, slot + (1 + outputs) * TILE
    squares, extra = floats(weights[1].ctypes.data) + region.weights, room + width * width * TILE
    for partition in range(region.partitions):
        left, right = values + children[2 * partition], values + children[2 * partition + 1]
        for lane in range(0, TILE, LANES):
            factor, ceiling = single(1.0), load(ceilings, lane) if partition else single(0.0)
            if region.partitions > 1:
                factor = _exp_of_double(_log_factor(scales, region, children, partition, lane) * 2.0)
            for j in range(width):
                square = load(right, (1 + width + j) * TILE + lane)
                variance = single(0.0) if exact else load(right, (1 + 2 * width + j) * TILE + lane)
                # A dropped product's variance, over q, is m_a² (v_b + p m_b²) + v_a (v_b + m_b²). No term is negative,
                # so nothing cancels as it would in E[x²] - E[x]².
                store(extra, j * TILE + lane, fma(square, region.p, variance) * factor)
                if not exact:
                    store(extra, (width + j) * TILE + lane, (variance + square) * factor)
                    ceiling = larger(larger(variance, load(left, (1 + 2 * width + j) * TILE + lane)), ceiling)
            store(ceilings, lane, ceiling)
        for i in range(width):
            own, varying = left + (1 + width + i) * TILE, left + (1 + 2 * width + i) * TILE
            for lane in range(0, TILE, 2 * LANES):
                a, b = load(own, lane), load(own, lane + LANES)
                c, d = load(varying, lane), load(varying, lane + LANES)
                for j in range(width):
                    first, second = a * load(extra, j * TILE + lane), b * load(extra, j * TILE + lane + LANES)
                    if not exact:
                        first = fma(c, load(extra, (width + j) * TILE + lane), first)
                        second = fma(d, load(extra, (width + j) * TILE + lane + LANES), second)
                    store(room, (i * width + j) * TILE + lane, first)
                    store(room, (i * width + j) * TILE + lane + LANES, second)
        _sums(squares, region, partition, room, variances)
    for lane in range(0, TILE, LANES):
        # A factor that was flushed costs at most the bottom times the other factor. A mean or variance that is not 1 /
        # u times all such losses leaves its row in doubt.
        lost = (load(ceilings, lane) + top) * limits[1]
        floor = lost * fma(lost, region.partitions * width * width, 8.0) * limits[2]
        shift = log(_largest(slot + TILE, outputs, lane) * (1 / (top * top)))
        ratio = exp(shift)  # so that the logarithm's rounding costs nothing
        factor, inverse = single(1 / top) / ratio, single(1.0) / (ratio * region.q)
        scale = load(scales + region.slot, lane) + double(shift) + region.log_q
        for output in range(1, outputs + 1):
            mean, variance = load(slot, output * TILE + lane), load(variances, (output - 1) * TILE + lane)
            scale = where(mean > floor, where(variance > floor, scale, math.nan), math.nan)
            mean = mean * factor
            store(slot, output * TILE + lane, _flush(mean, limits))
            store(slot, (outputs + output) * TILE + lane, _flush(mean * (1 / top) * mean, limits))
            store(variances, (output - 1) * TILE + lane, _flush(variance * factor * inverse, limits))
        store(scales + region.slot, lane, scale)


@entry_point
def run_tiles(circuit: Any, x: Any, missing: bool, plan: Any, limits: Any, memory: Any, out: Any, at: int) -> None:
    """Fill `out` [passes, the root's rows, inputs] from input `at`: with moments if the `plan` has no passes."""
    scopes, terms, slots, regions, children, weights = circuit
    masks, turns = plan
    columns, logs, scale_memory, slot_memory, room_memory, parts = memory
    scales, room = doubles(scale_memory.ctypes.data), floats(room_memory.ctypes.data)
    values, callers_mode = floats(slot_memory.ctypes.data), swap_underflow(FLUSHING)
    for start in range(0, len(x), TILE):
        count = min(TILE, len(x) - start)
        for first in range(0, count, 8):  # a transpose, one cache line of float64 at a time
            for variable in range(x.shape[1]):
                for lane in range(first, min(first + 8, count)):
                    columns[variable, lane] = x[start + lane, variable]
        for leaf in range(len(scopes)):
            pointers = doubles(logs.ctypes.data), values + slots[leaf], scales + slots[leaf]
            _leaf(doubles(columns.ctypes.data), scopes[leaf], terms[leaf], missing, *pointers, limits)
        for number in range(len(out)):
            if len(turns):
                places = values, scales, room, floats(parts.ctypes.data)
                _in_turn(circuit, masks[number], turns[number, 0], turns[number, 1], places, limits)
            else:
                for region in regions:
                    own = children[region.children :]
                    if len(masks):
                        _sampled(region, own, weights[0], masks[number], values, scales, room, limits)
                    else:
                        _moments(region, own, weights, values, scales, room, limits, own[0] <= slots[-1])
            root = regions[-1].slot
            for lane in range(count):
                lost = len(masks) > 0 and values[root + lane] > 0
                out[number, 0, at + start + lane] = math.nan if lost else scales[root + lane]
            for row in range(1, out.shape[1]):
                for lane in range(count):
                    out[number, row, at + start + lane] = values[root + row * TILE + lane]
    swap_underflow(callers_mode)


class Passes(NamedTuple):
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
        return self._run(self.layout, evidence, rows, Passes(), 3)

    def samples(self, evidence: Evidence, rows: np.ndarray, masks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The root's log scale [passes, 1, batch] and mantissas [passes, heads, batch], under each layer's masks."""
        return self._run(self.layout, evidence, rows, Passes(_joined(masks)), 1)

    def _run(
        self, layout: Any, evidence: Evidence, rows: np.ndarray, plan: Passes, kinds: int
    ) -> tuple[Tensor, Tensor]:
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
    def plan(masks: Sequence[Tensor]) -> Passes:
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
        return Passes(marks, np.array(turns, np.int64))

    def repetition(self, number: int, evidence: Evidence, rows: np.ndarray, plan: Passes) -> tuple[Tensor, Tensor]:
        """As `samples`, for one repetition's part of the heads."""
        return self._run(self.layouts[number], evidence, rows, plan, 1)


def _joined(masks: Sequence[Tensor]) -> np.ndarray:
    return torch.cat([mask.flatten(1) for mask in masks], 1).numpy().view(np.uint8)


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])
