"""Inputs that agree on a region's variables share one row of its values, so an image's background is computed once.

A row's arithmetic does not depend on the other rows, so sharing changes no value.
"""

from typing import Any

from pcnum.kernels.cpu.layout import stride
from pcnum.kernels.cpu.simd import LANES, Pointer, doubles, floats, inlined, integers, kernel, load, prefetch, store
from pcnum.kernels.cpu.weights import fill


@inlined
def _slot_number(job: Any, region: Any) -> int:
    return region.slot if region.slot >= 0 else job.last_slot + 1 + region.slot


@inlined
def slot(job: Any, region: Any) -> tuple[Pointer, Pointer, Pointer]:
    """A region's values, its scales, and each input's row among them."""
    number = _slot_number(job, region)
    at = number * job.block
    return floats(job.values) + number * job.slot_size, doubles(job.scales) + at, integers(job.rows) + at


@inlined
def slot_floors(job: Any, region: Any) -> Pointer:
    """For each of a region's rows, the exponent below which underflow may have changed a value."""
    return doubles(job.floors) + _slot_number(job, region) * job.block


@kernel
def list_categories(job: Any, region: Any, variable: int, rows: Pointer) -> int:
    """Number the codes that occur, in `job.row_of`, `job.used` and `rows`, and count them. `row_of` starts at -1."""
    codes, row_of, used = integers(job.codes) + variable, integers(job.row_of), integers(job.used)
    count = 0
    for b in range(job.batch):
        code = codes[b * job.variables]
        if row_of[code] < 0:
            row_of[code], used[count] = count, code
            count += 1
            for j in range(0, region.outputs, 16):
                prefetch(floats(region.logits) + (code * region.outputs + j))
        rows[b] = row_of[code]
    return count


@kernel
def list_combinations(job: Any, regions: Any, region: Any) -> None:
    """Give the region a row for each combination of its children's rows. `job.used` gets an input from each."""
    rows, used, keys, table = slot(job, region)[2], integers(job.used), integers(job.keys), integers(job.table)
    children, batch, size = integers(region.children), job.batch, 1
    while size < 4 * batch:
        size *= 2
    for place in range(min(1, region.arity - 1), region.arity):
        left = rows if place > 1 else slot(job, regions[children[0]])[2]
        right = slot(job, regions[children[place]])[2]
        for entry in range(size):
            table[entry] = -1
        count = 0
        for b in range(batch):
            one, other = left[b], right[b]
            entry = (one * 0x9E3779B1 + other * 0x85EBCA77) >> 14 & (size - 1)
            row = table[entry]
            while row >= 0 and (keys[2 * row] != one or keys[2 * row + 1] != other):
                entry = (entry + 1) & (size - 1)
                row = table[entry]
            if row < 0:
                row = count
                table[entry] = row
                used[row] = b
                keys[2 * row], keys[2 * row + 1] = one, other
                count += 1
            rows[b] = row
        region.distinct = count
    if not region.products:  # no backward pass will follow
        return
    for place in range(region.arity):
        child = regions[children[place]]
        child.linked = region.distinct
        for row in range(region.distinct):
            integers(child.links)[row] = slot(job, child)[2][used[row]]


@kernel
def gather_flows(region: Any, count: int, target: Pointer) -> None:
    """Add up the flows from the parent's rows into the first `count` rows of `target`."""
    flows, links, width = floats(region.flows), integers(region.links), stride(region.outputs)
    fill(target, count * width, 0.0)
    for row in range(region.linked):
        own = target + links[row] * width
        for j in range(0, region.outputs, LANES):
            store(own, j, load(own, j) + load(flows, row * width + j))
