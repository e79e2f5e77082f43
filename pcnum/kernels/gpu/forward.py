"""The walk up: the leaf gather, and a whole layer in one kernel. The twins are in `arithmetic.walk`."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from pcnum.arithmetic.schemes import PowerOfTwo
from pcnum.kernels.gpu.primitives import (
    DEPTH,
    INFINITY,
    LOG_SUM_EXP,
    NO_FLO,
    ROWS,
    add_apart,
    dot,
    exp,
    launch,
    load,
    padded,
    rescale,
    side,
    softmax_weight,
    split,
    store,
    strip,
    tiles,
    truncate,
)
from pcnum.kernels.gpu.workspace import Workspace


def forward(space: Workspace, tables: Sequence[Tensor], normalisers: Tensor | None = None) -> None:
    """Fill in the values of `space.codes`. `tables` holds weights; with `normalisers`, the leaves' table is logits."""
    gather(space, tables[0], normalisers)
    for number in range(1, len(tables)):
        apply_layer(space, number, tables[number])


def gather(space: Workspace, table: Tensor, normalisers: Tensor | None) -> None:
    leaves = space.wiring.shapes[0]
    width = leaves.outputs
    launch(
        gather_kernel,
        leaves.regions * tiles(space.batch, strip(width)),
        space.codes,
        table,
        table if normalisers is None else normalisers,
        space.values[width],
        space.scales[width],
        leaves.regions,
        space.batch,
        KIND=space.kind,
        LOGITS=normalisers is not None,
        CATEGORIES=leaves.inputs,
        WIDTH=width,
        STRIP=strip(width),
        PADDED=padded(width),
    )


def apply_layer(space: Workspace, number: int, weights: Tensor) -> None:
    wiring, layer = space.wiring, space.wiring.shapes[number]
    launch(
        layer_kernel,
        layer.regions * tiles(space.batch, ROWS),
        space.values[layer.inputs],
        space.scales[layer.inputs],
        wiring.bounds[number],
        wiring.children[number],
        weights,
        space.products[number],
        space.product_scales[number],
        space.sums[number],
        space.values[layer.outputs],
        space.scales[layer.outputs],
        layer.first,
        space.batch,
        KIND=space.kind,
        COMPENSATED=isinstance(space.scheme, PowerOfTwo) and bool(space.scheme.compensated),
        INPUTS=layer.inputs,
        OUTPUTS=layer.outputs,
        PADDED_INPUTS=padded(layer.inputs),
        PADDED_OUTPUTS=padded(layer.outputs),
        STRIP=strip(max(layer.inputs, layer.outputs)),
        ROWS=ROWS,
        COLUMNS=side(layer.outputs),
        DEPTH=DEPTH,
    )


@triton.jit(do_not_specialize=["variables", "batch"])
def gather_kernel(
    codes: tl.tensor,
    table: tl.tensor,
    normalisers: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    variables: tl.tensor,
    batch: tl.tensor,
    KIND: tl.constexpr,
    LOGITS: tl.constexpr,
    CATEGORIES: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIP: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One variable, for STRIP inputs. The leaves come first in their pool."""
    variable, start = split(tl.program_id(0), batch, STRIP)
    rows, columns = start + tl.arange(0, STRIP)[:, None], tl.arange(0, PADDED)[None, :]
    code = tl.load(codes + rows * variables + variable, rows < batch, CATEGORIES).to(tl.int64)
    picked = load(table + variable * CATEGORIES * WIDTH, code, CATEGORIES, columns, WIDTH, 0.0)
    if LOGITS:
        peaks = normalisers + variable * 2 * WIDTH + columns
        picked = softmax_weight(
            picked, tl.load(peaks, columns < WIDTH, 0.0), tl.load(peaks + WIDTH, columns < WIDTH, 1.0)
        )
    stored, scale = rescale(tl.where(columns < WIDTH, tl.where(code < CATEGORIES, picked, 1.0), 0.0), KIND)
    store(values + variable * batch * WIDTH, rows, batch, columns, WIDTH, stored)
    tl.store(scales + variable * batch + rows, scale, rows < batch)


@triton.jit(do_not_specialize=["first", "batch"])
def layer_kernel(
    child_values: tl.tensor,  # the pool [slots, batch, INPUTS]
    child_scales: tl.tensor,
    bounds: tl.tensor,
    children: tl.tensor,
    weights: tl.tensor,  # [regions, INPUTS, OUTPUTS]
    products: tl.tensor,  # [regions, batch, INPUTS]
    product_scales: tl.tensor,
    sums: tl.tensor,  # [regions, batch, OUTPUTS]
    values: tl.tensor,  # the pool [slots, batch, OUTPUTS]
    scales: tl.tensor,
    first: tl.tensor,  # the layer's first slot in that pool
    batch: tl.tensor,
    KIND: tl.constexpr,
    COMPENSATED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One region, for ROWS inputs: product, matrix, rescale.

    The stages want tiles of different shapes, so they meet in `products` and `sums`, which the backward pass needs
    anyway. A program reads only what it wrote itself, and a barrier orders its threads.
    """
    region, start = split(tl.program_id(0), batch, ROWS)
    products += region * batch * INPUTS
    product_scales += region * batch
    weights += region * INPUTS * OUTPUTS
    sums += region * batch * OUTPUTS
    begin, end = tl.load(bounds + region), tl.load(bounds + region + 1)

    for offset in range(0, ROWS, STRIP):
        rows, columns = start + offset + tl.arange(0, STRIP)[:, None], tl.arange(0, PADDED_INPUTS)[None, :]
        p, scale = _product(child_values, child_scales, children, begin, end, rows, batch, columns, INPUTS, KIND)
        store(products, rows, batch, columns, INPUTS, p)
        tl.store(product_scales + rows, scale, rows < batch)
    tl.debug_barrier()

    for offset in range(0, OUTPUTS, COLUMNS):
        rows, columns = start + tl.arange(0, ROWS)[:, None], offset + tl.arange(0, COLUMNS)[None, :]
        s = _weighted_sum(products, weights, rows, batch, columns, INPUTS, OUTPUTS, DEPTH, COMPENSATED)
        store(sums, rows, batch, columns, OUTPUTS, s)
    tl.debug_barrier()

    for offset in range(0, ROWS, STRIP):
        rows, columns = start + offset + tl.arange(0, STRIP)[:, None], tl.arange(0, PADDED_OUTPUTS)[None, :]
        stored, added = rescale(load(sums, rows, batch, columns, OUTPUTS, 0.0), KIND)
        scale = tl.load(product_scales + rows, rows < batch, 0)
        if KIND == LOG_SUM_EXP:
            stored += scale
        else:
            tl.store(scales + (first + region) * batch + rows, scale + added, rows < batch)
        store(values + (first + region) * batch * OUTPUTS, rows, batch, columns, OUTPUTS, stored)


@triton.jit
def _product(
    values: tl.tensor,
    scales: tl.tensor,
    children: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The product of children[begin:end], from left to right, as linear values and their scale."""
    ZERO: tl.constexpr = -INFINITY if KIND == LOG_SUM_EXP else 0.0
    child = tl.load(children + begin)
    p = load(values + child * batch * WIDTH, rows, batch, columns, WIDTH, ZERO)
    if KIND != LOG_SUM_EXP:
        scale = tl.load(scales + child * batch + rows, rows < batch, 0)
    place = begin + 1
    while place < end:
        child = tl.load(children + place)
        factor = load(values + child * batch * WIDTH, rows, batch, columns, WIDTH, ZERO)
        if KIND == LOG_SUM_EXP:
            p += factor
        else:
            p *= factor
            scale += tl.load(scales + child * batch + rows, rows < batch, 0)
            if KIND != NO_FLO:
                p, added = rescale(p, KIND)
                scale += added
        place += 1
    if KIND == LOG_SUM_EXP:
        scale = tl.max(p, 1, keep_dims=True)
        scale = tl.where(scale == ZERO, 0.0, scale)
        p = exp(p - scale)
    return p, scale


@triton.jit
def _weighted_sum(
    products: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    columns: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    COMPENSATED: tl.constexpr,
) -> tl.tensor:
    """(products @ weights)[rows, columns]; if COMPENSATED, in the three parts of `PowerOfTwo.weighted_sum`."""
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    weight_rest, product_rest = total, total
    for offset in range(0, INPUTS, DEPTH):
        terms = offset + tl.arange(0, DEPTH).to(tl.int64)
        p = load(products, rows, batch, terms[None, :], INPUTS, 0.0)
        w = load(weights, terms[:, None], INPUTS, columns, OUTPUTS, 0.0)
        if COMPENSATED:
            # Together the two grids take float32's 23 bits, so the high parts' dot product is exact.
            p_high, w_high = truncate(p, 11), truncate(w, 12)
            total = dot(p_high, w_high, total)
            weight_rest = dot(p_high, w - w_high, weight_rest)
            product_rest = dot(p - p_high, w, product_rest)
        else:
            total = dot(p, w, total)
    if COMPENSATED:
        total = add_apart(total, add_apart(weight_rest, product_rest))
    return total
