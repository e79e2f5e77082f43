"""What reads or writes whole tables: the softmax, the edges' expected counts, and Adam.

One program owns a tile of a table and sums over the batch in a fixed order, so there are no atomics. A leaf is
treated as a sum whose products are the indicators of its categories; those exist only in registers.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pcnum.kernels import step
from pcnum.kernels.gpu.backward import HEADROOM
from pcnum.kernels.gpu.primitives import (
    DEPTH,
    INFINITY,
    dot,
    exp,
    launch,
    load,
    side,
    softmax_weight,
    split,
    store,
    tiles,
)
from pcnum.kernels.gpu.workspace import Workspace

BETA_1, BETA_2, EPSILON = tl.constexpr(step.BETA_1), tl.constexpr(step.BETA_2), tl.constexpr(step.EPSILON)


def normalise(logits: Tensor, normalisers: Tensor, weights: Tensor | None) -> None:
    """Write the softmax's maxima and sums to `normalisers` [regions, 2, outputs], and the softmax to any `weights`."""
    regions, inputs, outputs = logits.shape
    columns = side(outputs, 32)
    launch(
        softmax_kernel,
        regions * tiles(outputs, columns),
        logits,
        normalisers,
        logits if weights is None else weights,
        WEIGHTS=weights is not None,
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=side(inputs, 256),
        COLUMNS=columns,
        num_warps=8,
    )


def add_counts(space: Workspace, number: int, weights: Tensor, factor: Tensor, counts: Tensor) -> None:
    """Add `factor` times the batch's edge flows to a table's `counts`. Both are float64."""
    _over_table(counts_kernel, space, number, weights, factor, counts)


def adam_update(
    space: Workspace,
    number: int,
    state: tuple[Tensor, Tensor, Tensor],
    normalisers: Tensor,
    rates: Tensor,
    loss: Tensor,
) -> None:
    """Step a table's `state` (logits and both moments), if `loss` is finite. `rates` holds `Adam.advance()`."""
    _over_table(adam_kernel, space, number, *state, normalisers, rates, loss)


def _over_table(kernel: Any, space: Workspace, number: int, *arguments: Tensor) -> None:
    table = space.wiring.shapes[number]
    rows, columns, flows = side(table.inputs, 32), side(table.outputs), space.flows[table.outputs]
    products, ratios = (space.products[number], space.ratios[number]) if number else (space.codes, flows)
    launch(
        kernel,
        table.regions * tiles(table.inputs, rows) * tiles(table.outputs, columns),
        *arguments,
        products,
        ratios,
        flows,
        table.first,
        table.regions,
        space.batch,
        LEAVES=number == 0,
        INPUTS=table.inputs,
        OUTPUTS=table.outputs,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=DEPTH,
    )


@triton.jit
def softmax_kernel(
    logits: tl.tensor,
    normalisers: tl.tensor,
    weights: tl.tensor,
    WEIGHTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """COLUMNS distributions of one region."""
    region, start = split(tl.program_id(0), OUTPUTS, COLUMNS)
    rows, columns = tl.arange(0, ROWS).to(tl.int64)[:, None], start + tl.arange(0, COLUMNS)[None, :]
    logits += region * INPUTS * OUTPUTS
    peak, total = tl.full((1, COLUMNS), -INFINITY, tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for offset in range(0, INPUTS, ROWS):
        logit = load(logits, offset + rows, INPUTS, columns, OUTPUTS, -INFINITY)
        peak = tl.maximum(peak, tl.max(logit, 0, keep_dims=True))
    for offset in range(0, INPUTS, ROWS):
        logit = load(logits, offset + rows, INPUTS, columns, OUTPUTS, -INFINITY)
        total += tl.sum(exp(logit - peak), 0, keep_dims=True)
    if WEIGHTS:
        for offset in range(0, INPUTS, ROWS):
            w = softmax_weight(load(logits, offset + rows, INPUTS, columns, OUTPUTS, -INFINITY), peak, total)
            store(weights + region * INPUTS * OUTPUTS, offset + rows, INPUTS, columns, OUTPUTS, w)
    peaks = normalisers + region * 2 * OUTPUTS + columns
    tl.store(peaks, peak, columns < OUTPUTS)
    tl.store(peaks + OUTPUTS, total, columns < OUTPUTS)


@triton.jit(do_not_specialize=["first", "regions", "batch"])
def counts_kernel(
    weights: tl.tensor,
    factor: tl.tensor,
    counts: tl.tensor,
    products: tl.tensor,
    ratios: tl.tensor,
    flows: tl.tensor,
    first: tl.tensor,
    regions: tl.tensor,
    batch: tl.tensor,
    LEAVES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    region, rows, columns = _table_tile(INPUTS, OUTPUTS, ROWS, COLUMNS)
    count, _ = _batch_sums(
        products, ratios, flows, first, regions, batch, region, rows, columns, LEAVES, INPUTS, OUTPUTS, DEPTH
    )
    places, inside = (region * INPUTS + rows) * OUTPUTS + columns, (rows < INPUTS) & (columns < OUTPUTS)
    if not LEAVES:
        count *= tl.load(weights + places, inside, 0.0) * HEADROOM
    tl.store(counts + places, tl.load(counts + places, inside, 0.0) + tl.load(factor) * count.to(tl.float64), inside)


@triton.jit(do_not_specialize=["first", "regions", "batch"])
def adam_kernel(
    logits: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    normalisers: tl.tensor,
    rates: tl.tensor,
    loss: tl.tensor,
    products: tl.tensor,
    ratios: tl.tensor,
    flows: tl.tensor,
    first: tl.tensor,
    regions: tl.tensor,
    batch: tl.tensor,
    LEAVES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The counts, the softmax's backward pass and Adam. The loss has the gradient W * Σ counts - counts."""
    region, rows, columns = _table_tile(INPUTS, OUTPUTS, ROWS, COLUMNS)
    count, total = _batch_sums(
        products, ratios, flows, first, regions, batch, region, rows, columns, LEAVES, INPUTS, OUTPUTS, DEPTH
    )
    places, inside = (region * INPUTS + rows) * OUTPUTS + columns, (rows < INPUTS) & (columns < OUTPUTS)
    logit = tl.load(logits + places, inside, 0.0)
    mean, square = tl.load(first_moments + places, inside, 0.0), tl.load(second_moments + places, inside, 0.0)
    peaks = normalisers + region * 2 * OUTPUTS + columns
    w = softmax_weight(logit, tl.load(peaks, columns < OUTPUTS, 0.0), tl.load(peaks + OUTPUTS, columns < OUTPUTS, 1.0))
    if not LEAVES:
        count *= w * HEADROOM
    gradient = w * total - count
    mean = mean * BETA_1 + gradient * (1 - BETA_1)
    square = square * BETA_2 + gradient * gradient * (1 - BETA_2)
    logit -= tl.div_rn(tl.load(rates) * mean, tl.load(rates + 1) * tl.sqrt_rn(square) + EPSILON)
    # A replayed graph cannot ask the host, so the kernel itself declines a step whose loss is not finite.
    if tl.abs(tl.load(loss)) < INFINITY:
        tl.store(logits + places, logit, inside)
        tl.store(first_moments + places, mean, inside)
        tl.store(second_moments + places, square, inside)


@triton.jit
def _table_tile(
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rest, left = split(tl.program_id(0), OUTPUTS, COLUMNS)
    region, top = split(rest, INPUTS, ROWS)
    return region, top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _batch_sums(
    products: tl.tensor,
    ratios: tl.tensor,
    flows: tl.tensor,
    first: tl.tensor,
    regions: tl.tensor,
    batch: tl.tensor,
    region: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    LEAVES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """(pᵀt)[rows, columns], and the flow into each column, which is the sum of its counts.

    For LEAVES, `products` holds the codes, t is the flow itself, and a marginalised variable takes none.
    """
    flows += (first + region) * batch * OUTPUTS
    count = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    total = tl.zeros((DEPTH, columns.shape[1]), tl.float32)
    start = tl.full((), 0, tl.int64)
    while start < batch:
        inputs = start + tl.arange(0, DEPTH)
        f = load(flows, inputs[:, None], batch, columns, OUTPUTS, 0.0)
        if LEAVES:
            code = tl.load(products + inputs * regions + region, inputs < batch, INPUTS)
            f = tl.where(code[:, None] < INPUTS, f, 0.0)
            count = dot(tl.where(code[None, :] == rows, 1.0, 0.0), f, count)
        else:
            p = load(products + region * batch * INPUTS, inputs[None, :], batch, rows, INPUTS, 0.0)
            t = load(ratios + region * batch * OUTPUTS, inputs[:, None], batch, columns, OUTPUTS, 0.0)
            count = dot(p, t, count)
        total += f
        start += DEPTH
    return count, tl.sum(total, 0, keep_dims=True)
