"""One region's gradient, as flows. They are the same in every scheme, since any scale cancels.

With products p, sums s = p W and flows f into the outputs, let t = f / s. The edges' expected counts are then
W ⊙ (pᵀ t), and every child receives p ⊙ (t Wᵀ). Counts are added to `region.counts` if there is one, and otherwise go
straight into Adam. Subnormal results are flushed here, which drops flows below 2^-101 of the root's total.
"""

from typing import Any

import numpy as np

from pcnum.kernels.cpu.layout import BAND, gather_flows, list_categories, stride
from pcnum.kernels.cpu.matrix import multiply, transpose
from pcnum.kernels.cpu.simd import (
    FLUSHING,
    GRADUAL,
    LANES,
    Pointer,
    fill,
    floats,
    fma,
    inlined,
    integers,
    kernel,
    load,
    load_within,
    store,
    store_within,
    swap_underflow,
    where,
)
from pcnum.kernels.cpu.weights import adam_row, finish_update, prepare, weight_row, weight_rows


@inlined
def _deliver(job: Any, region: Any, i: int, weights: Pointer, counts: Pointer) -> None:
    if not region.counts:
        adam_row(job, region, i, weights, counts)
        return
    outputs, row = region.outputs, floats(region.counts) + i * region.outputs
    for j in range(0, outputs, LANES):
        store_within(row, j, outputs, fma(load(counts, j), job.unit, load_within(row, j, outputs)))


@kernel
def leaf_backward(job: Any, region: Any, variable: int) -> None:
    """Only the categories that occur have counts, so only they get a row in the buffer."""
    outputs, width, total = region.outputs, stride(region.outputs), floats(job.total)
    counts, rows, row_of, used = floats(job.ratios), integers(job.picked), integers(job.row_of), integers(job.used)
    count = list_categories(job, region, variable, rows)
    gather_flows(region, count + 1, counts)  # the last row serves the categories that do not occur
    fill(total, outputs, 0.0)
    fill(floats(job.mass), outputs, 0.0)
    for row in range(count):
        if used[row] < region.inputs:
            for j in range(0, outputs, LANES):
                store(total, j, load(total, j) + load(counts, row * width + j))
    for i in range(region.inputs):
        if not region.counts:
            weight_row(job, region, i, floats(job.weights))
        if row_of[i] >= 0 or not region.counts:
            _deliver(job, region, i, floats(job.weights), counts + (row_of[i] if row_of[i] >= 0 else count) * width)
    for row in range(count):
        row_of[used[row]] = -1
    if not region.counts:
        finish_update(job, region)


@kernel
def _ratios(job: Any, region: Any) -> None:
    sums, ratios, total = floats(region.sums), floats(job.ratios), floats(job.total)
    outputs, width = region.outputs, stride(region.outputs)
    fill(total, outputs, 0.0)
    gather_flows(region, region.distinct, ratios)
    for b in range(region.distinct):
        for j in range(0, outputs, LANES):
            flow, s = load(ratios, b * width + j), load(sums, b * width + j)
            # A sum of 0 has probability 0, which adds nothing to a gradient.
            store(ratios, b * width + j, where(s > 0.0, flow / s, 0.0))
            store(total, j, load(total, j) + where(s > 0.0, flow, 0.0))


@kernel
def inner_backward(job: Any, region: Any) -> None:
    outputs, across, width, batch = region.outputs, stride(region.inputs), stride(region.outputs), region.distinct
    weights, transposed, counts, inflow = floats(job.weights), floats(job.high), floats(job.low), floats(job.rest)
    ratios, step, band, fresh = floats(job.ratios), np.int64(1), np.int64(BAND), np.bool_(False)
    prepare(job, region)
    _ratios(job, region)
    fill(floats(job.mass), outputs, 0.0)
    for start in range(0, region.inputs, BAND):
        count, p = min(BAND, region.inputs - start), floats(region.products) + start
        first, second = floats(region.first) + start * outputs, floats(region.second) + start * outputs
        wanted = 0 if region.counts else count * outputs
        swap_underflow(GRADUAL)  # the weights are those of the forward pass, subnormals too
        weight_rows(job, region, start, count)
        swap_underflow(FLUSHING)
        fill(weights + count * width, -count % LANES * width, 0.0)
        transpose(weights, width, transposed, BAND, count, outputs)
        multiply((p, step, across), (ratios, width), (counts, width), (count, batch, outputs), fresh, (first, wanted))
        multiply(
            (ratios, width, step), (transposed, band), (inflow, band), (batch, outputs, count), fresh, (second, wanted)
        )
        for b in range(batch):
            for j in range(0, count, LANES):
                store(p, b * across + j, load(p, b * across + j) * load(inflow, b * BAND + j))
        for i in range(count):
            for j in range(i * width, i * width + outputs, LANES):
                store(counts, j, load(counts, j) * load(weights, j))
            _deliver(job, region, start + i, weights + i * width, counts + i * width)
    if not region.counts:
        finish_update(job, region)
