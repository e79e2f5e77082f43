"""The records through which Python tells the kernels where everything is. An address is 0 where there is nothing."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from pcnum.kernels.cpu.simd import (
    LANES,
    Pointer,
    doubles,
    fill,
    floats,
    inlined,
    integers,
    kernel,
    load,
    prefetch,
    store,
)

FORWARD, BACKWARD, NORMALISE, UPDATE = range(4)  # what to do in each region
LOG_SUM_EXP, NOFLO, POWER_OF_TWO = range(3)

EXACT, RUNNING, GIVEN = range(3)
"""Where weights come from: a float64 softmax rounded once, a float32 one from `normaliser`, or a table of weights."""

CHUNK = 96  # rows that pass through a region together: whole tiles of six rows, and whole vectors
BAND = 64  # rows of a weight matrix that the backward pass takes together

FLOW_SCALE = 2.0**-24
"""The most that the flows into the root add up to. No flow divided by a subnormal sum can then overflow."""

REGION = np.dtype(
    [
        ("inputs", np.int64),  # or categories, in a leaf
        ("outputs", np.int64),
        ("arity", np.int64),  # 0 in a leaf
        ("children", np.int64),  # address: int32 region numbers
        ("slot", np.int64),  # where the value goes. A negative one counts back from the thread's `last_slot`
        ("logits", np.int64),  # addresses of float32 [inputs, outputs], without padding
        ("first", np.int64),
        ("second", np.int64),
        ("counts", np.int64),
        ("normaliser", np.int64),  # address: [2, outputs], for weights exp(logits - normaliser[0]) * normaliser[1]
        ("products", np.int64),  # address: [rows, inputs], kept for the backward pass, which leaves flows there
        ("sums", np.int64),  # address: [rows, outputs], kept likewise
        ("flows", np.int64),  # address: the parent's `products`
        ("distinct", np.int64),  # how many rows the value has
        ("links", np.int64),  # address: int32, this region's row under each of the parent's
        ("linked", np.int64),  # how many rows the parent has
    ]
)

_SETTINGS = ("action", "scheme", "compensated", "source", "batch", "block", "slot_size", "last_slot", "variables")
_SHARED = ("codes", "values", "scales", "floors", "rows", "order", "bounds", "tasks", "ticket")
_FOR_WEIGHTS = ("weights", "high", "low", "wide", "wide_total")
_FOR_SUMS = ("p", "p_high", "p_low", "p_pairs", "sums", "rest", "largest")
_FOR_ROWS = ("picked", "row_of", "used", "keys", "table")
_FOR_GRADIENTS = ("ratios", "total", "mass")
SCRATCH = (*_FOR_WEIGHTS, *_FOR_SUMS, *_FOR_ROWS, *_FOR_GRADIENTS)  # each thread's own buffers

JOB = np.dtype(
    [(name, np.int64) for name in (*_SETTINGS, *_SHARED, *SCRATCH, "invalid", "least_sure")]
    + [(name, np.float64) for name in ("unit", "rate", "gain")]
)
"""One for each thread. Slot n holds `block` rows of `values`, `scales` and `floors`.

Input b's row is `rows[n * block + b]`. If `least_sure` is not 0, `PowerOfTwo` watches for underflow, with that value
of `least_sure_exponent`.
"""


@register_jitable
def stride(width: int) -> int:
    """Floats from one row of a buffer to the next: whole vectors, and one more where rows would share cache sets."""
    padded = (width + LANES - 1) // LANES * LANES
    return padded + LANES if padded % 128 == 0 else padded


# Inputs that agree on a region's variables share one row of its values, so an image's background is computed once.
#
# A row's arithmetic does not depend on the other rows, so sharing changes no value.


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
            for j in range(0, region.outputs, 16):  # floats in a cache line
                prefetch(floats(region.logits) + (code * region.outputs + j))
        rows[b] = row_of[code]
    return count


@kernel
def list_combinations(job: Any, regions: Any, region: Any) -> None:
    """Give the region a row for each combination of its children's rows. `job.used` gets an input from each."""
    rows, used, keys, table = slot(job, region)[2], integers(job.used), integers(job.keys), integers(job.table)
    children, batch, size = integers(region.children), job.batch, 1
    while size < 4 * batch:  # a hash table that is at most a quarter full has few collisions
        size *= 2
    for place in range(min(1, region.arity - 1), region.arity):
        left = rows if place > 1 else slot(job, regions[children[0]])[2]
        right = slot(job, regions[children[place]])[2]
        for entry in range(size):
            table[entry] = -1
        count = 0
        for b in range(batch):
            one, other = left[b], right[b]
            # Multiply-shift hashing, by two large odd numbers. The products' low bits are poorly mixed.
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
