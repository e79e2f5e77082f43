"""The walk down, which is the same for every scheme. Its twin is autograd on the plain walk.

With p a region's scaled product, s = pW its scaled sums and f the flow into its outputs, the scales cancel in
t = f / s (0 where s = 0). The edges carry W ⊙ (pᵀt), and every child receives p ⊙ (tWᵀ).
"""

import triton
import triton.language as tl
from torch import Tensor

from pcnum.kernels.gpu.primitives import DEPTH, ROWS, dot, launch, load, side, split, store, tiles
from pcnum.kernels.gpu.workspace import Workspace

# A sum may be as small as 2**-149, where 1 / s overflows. So t is kept divided by this power of two, which rounds
# nothing above 2**-86. The flows into the root must sum to about 1 over the batch, or less.
HEADROOM = tl.constexpr(2.0**40)


def backward(space: Workspace, tables: list[Tensor]) -> None:
    """Pass `space.root_flow()` down to the leaves, after `forward` on the same tables."""
    wiring = space.wiring
    for number in reversed(range(1, len(tables))):
        layer = wiring.shapes[number]
        launch(
            flow_kernel,
            layer.regions * tiles(space.batch, ROWS),
            space.flows[layer.outputs],
            space.sums[number],
            space.ratios[number],
            space.transposed[number],
            tables[number],
            space.products[number],
            wiring.bounds[number],
            wiring.children[number],
            space.flows[layer.inputs],
            layer.first,
            space.batch,
            INPUTS=layer.inputs,
            OUTPUTS=layer.outputs,
            ROWS=ROWS,
            COLUMNS=side(layer.inputs),
            OUTPUT_COLUMNS=side(layer.outputs, 32),
            DEPTH=DEPTH,
        )


@triton.jit(do_not_specialize=["first", "batch"])
def flow_kernel(
    flows: tl.tensor,
    sums: tl.tensor,
    ratios: tl.tensor,
    transposed: tl.tensor,
    weights: tl.tensor,
    products: tl.tensor,
    bounds: tl.tensor,
    children: tl.tensor,
    child_flows: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUT_COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One region, for ROWS inputs. A region has one parent, so no two programs write the same flow.

    It computes (tWᵀ)ᵀ = W tᵀ from a transposed copy of t. Triton does not swizzle the operands of an IEEE `dot`, so
    a right operand that is contiguous along the sum would put a warp's reads in the same banks of shared memory.
    """
    region, start = split(tl.program_id(0), batch, ROWS)
    flows += (first + region) * batch * OUTPUTS
    sums += region * batch * OUTPUTS
    ratios += region * batch * OUTPUTS
    transposed += region * batch * OUTPUTS
    weights += region * INPUTS * OUTPUTS
    products += region * batch * INPUTS
    begin, end = tl.load(bounds + region), tl.load(bounds + region + 1)
    rows = start + tl.arange(0, ROWS)[None, :]  # the batch runs along the second axis of every tile

    for offset in range(0, OUTPUTS, OUTPUT_COLUMNS):
        outputs = offset + tl.arange(0, OUTPUT_COLUMNS).to(tl.int64)[:, None]
        f, s = load(flows, rows, batch, outputs, OUTPUTS, 0.0), load(sums, rows, batch, outputs, OUTPUTS, 1.0)
        ratio = tl.where(s == 0, 0.0, tl.div_rn(f, s * HEADROOM))
        store(ratios, rows, batch, outputs, OUTPUTS, ratio)
        store(transposed, outputs, OUTPUTS, rows, batch, ratio)
    tl.debug_barrier()

    for offset in range(0, INPUTS, COLUMNS):
        inputs = offset + tl.arange(0, COLUMNS).to(tl.int64)[:, None]
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for term in range(0, OUTPUTS, DEPTH):
            terms = term + tl.arange(0, DEPTH).to(tl.int64)
            w = load(weights, inputs, INPUTS, terms[None, :], OUTPUTS, 0.0)
            total = dot(w, load(transposed, terms[:, None], OUTPUTS, rows, batch, 0.0), total)
        inflow = load(products, rows, batch, inputs, INPUTS, 0.0) * HEADROOM * total
        place = begin
        while place < end:
            store(child_flows + tl.load(children + place) * batch * INPUTS, rows, batch, inputs, INPUTS, inflow)
            place += 1
