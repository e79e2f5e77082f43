"""One region's value, step for step as `LogSumExp`, `NoFlo` and `PowerOfTwo` define it.

Padding holds probability 0. Scales are kept as float64, which holds both a float32 and an integer exactly.
"""

import math
from typing import Any

import numpy as np

from pcnum.kernels.cpu.layout import (
    CHUNK,
    LOG_SUM_EXP,
    NOFLO,
    POWER_OF_TWO,
    list_categories,
    list_combinations,
    slot,
    slot_floors,
    stride,
)
from pcnum.kernels.cpu.matrix import multiply, multiply_pairs
from pcnum.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    exp,
    fill,
    floats,
    floor,
    fma,
    inlined,
    integers,
    kernel,
    larger,
    largest_lane,
    load,
    log,
    reinterpret,
    single,
    store,
    where,
)
from pcnum.kernels.cpu.weights import prepare, weight_row, weight_rows

# Together they take float32's 23 bits. Mantissas are below 2 and weights sum to 1, so no partial sum needs more.
_P_GRID, _W_GRID = 2.0**-11, 2.0**-12


@kernel
def _row_maxima(values: Pointer, count: int, size: int, zero: float, one: float, maxima: Pointer) -> None:
    width = stride(size)
    for b in range(count):
        largest = load(values, b * width)
        for j in range(LANES, size, LANES):
            value = load(values, b * width + j)
            largest = larger(value, largest)
        maxima[b] = largest_lane(largest)
    for b in range(0, count, LANES):
        store(maxima, b, where(load(maxima, b) > zero, load(maxima, b), one))


@kernel
def _take_logs(source: Pointer, scale: Pointer, target: Pointer, count: int, size: int) -> None:
    width = stride(size)
    for b in range(count):
        shift = single(scale[b])
        for j in range(b * width, b * width + size, LANES):
            store(target, j, log(load(source, j)) + shift)


@kernel
def _divide_by_largest(job: Any, source: Pointer, scale: Pointer, target: Pointer, count: int, size: int) -> None:
    width, largest = stride(size), floats(job.largest)
    _row_maxima(source, count, size, 0.0, 1.0, largest)
    for b in range(count):
        divisor = single(largest[b])
        for j in range(b * width, b * width + size, LANES):
            store(target, j, load(source, j) / divisor)  # a subnormal's reciprocal would overflow
    for b in range(0, count, LANES):
        store(largest, b, log(load(largest, b)))
    for b in range(count):
        scale[b] = np.float32(scale[b]) + largest[b]  # in float32, since this rounding is part of NoFlo's error


@kernel
def _shift_exponent(job: Any, source: Pointer, scale: Pointer, target: Pointer, count: int, size: int) -> None:
    width, largest, bits = stride(size), floats(job.largest), integers(job.largest)
    _row_maxima(source, count, size, 0.0, 1.0, largest)
    for b in range(count):
        lift = 1.0
        if largest[b] < 2.0**-126:  # the reciprocal of a subnormal would overflow, so take two exact steps
            lift = 2.0**24
            largest[b] *= lift
            scale[b] -= 24
        # The largest value's exponent e is in its bits 23 and up, plus 127. The factor is 2^-e, made from those bits.
        scale[b] += (bits[b] >> 23) - 127
        factor = reinterpret(reinterpret(single(2.0**127)) - (bits[b] >> 23 << 23))
        for j in range(b * width, b * width + size, LANES):
            store(target, j, load(source, j) * factor * lift)


@kernel
def _to_value(job: Any, source: Pointer, scale: Pointer, target: Pointer, count: int, size: int) -> None:
    """Scaled probabilities as the scheme stores them. `scale` is updated in place."""
    if job.scheme == LOG_SUM_EXP:
        _take_logs(source, scale, target, count, size)
    elif job.scheme == NOFLO:
        _divide_by_largest(job, source, scale, target, count, size)
    else:
        _shift_exponent(job, source, scale, target, count, size)


@kernel
def leaf_forward(job: Any, region: Any, variable: int) -> None:
    """Make one value for each category that occurs. The parent gathers them."""
    values, scales, rows = slot(job, region)
    outputs, width, used = region.outputs, stride(region.outputs), integers(job.used)
    count = list_categories(job, region, variable, rows)
    prepare(job, region)
    for row in range(count):
        target = values + row * width
        scales[row] = 0.0
        slot_floors(job, region)[row] = job.least_sure
        integers(job.row_of)[used[row]] = -1
        if used[row] < region.inputs:
            weight_row(job, region, used[row], target)
        else:
            fill(target, outputs, 0.0)
            for j in range(outputs):
                target[j] = 1
    _to_value(job, values, scales, values, count, outputs)


@kernel
def _product(job: Any, regions: Any, region: Any, start: int, count: int, p: Pointer, scale: Pointer) -> None:
    """The children's product in `count` of the region's rows, as probabilities `p` with a scale."""
    inputs = integers(job.used) + start
    size, width, children = region.inputs, stride(region.inputs), integers(region.children)
    first, first_scales, first_rows = slot(job, regions[children[0]])
    if region.arity == 1:
        for b in range(count):
            scale[b] = first_scales[first_rows[inputs[b]]]
            for j in range(0, size, LANES):
                store(p, b * width + j, load(first, first_rows[inputs[b]] * width + j))
    for place in range(1, region.arity):
        other, other_scales, other_rows = slot(job, regions[children[place]])
        for b in range(count):
            row, other_row = first_rows[inputs[b]], other_rows[inputs[b]]
            target, right = p + b * width, other + other_row * width
            left = first + row * width if place == 1 else target
            total = (first_scales[row] if place == 1 else scale[b]) + other_scales[other_row]
            scale[b] = np.float32(total) if job.scheme == NOFLO else total
            if job.scheme == LOG_SUM_EXP:
                for j in range(0, size, LANES):
                    store(target, j, load(left, j) + load(right, j))
            else:
                for j in range(0, size, LANES):
                    store(target, j, load(left, j) * load(right, j))
        if job.scheme == POWER_OF_TWO:
            _shift_exponent(job, p, scale, p, count, size)
    if job.scheme == LOG_SUM_EXP:
        largest = floats(job.largest)
        _row_maxima(p, count, size, -math.inf, 0.0, largest)
        for b in range(count):
            scale[b] = largest[b]
            shift = single(largest[b])
            for j in range(b * width, b * width + size, LANES):
                store(p, j, exp(load(p, j) - shift))


@kernel
def _watch(job: Any, regions: Any, region: Any, start: int, count: int, sums: Pointer, scale: Pointer) -> None:
    """Set each row's floor, as `trusted._Watch` does. `scale` is still that of the products."""
    inputs, children = integers(job.used) + start, integers(region.children)
    floors, gaps = slot_floors(job, region) + start, floats(job.rest)
    size, width = region.outputs, stride(region.outputs)
    whole, least, bits = size - size % LANES, floats(job.largest), integers(job.largest)
    for b in range(count):
        lanes = single(math.inf)
        for j in range(b * width, b * width + whole, LANES):
            lanes = where(load(sums, j) < lanes, load(sums, j), lanes)
        least[b] = -largest_lane(lanes * -1.0)
        for j in range(b * width + whole, b * width + size):
            least[b] = min(least[b], sums[j])
    for b in range(count):
        floors[b], gaps[b] = 0.0, job.least_sure
    for place in range(region.arity):
        child = regions[children[place]]
        (_, scales, rows), below = slot(job, child), slot_floors(job, child)
        for b in range(count):
            row = rows[inputs[b]]
            ceiling = max(scales[row] + 1, below[row])
            floors[b] += ceiling
            gaps[b] = max(gaps[b], below[row] - ceiling)
    for b in range(count):
        floor = floors[b] + gaps[b]
        floors[b] = -math.inf if (bits[b] >> 23) - 127 + scale[b] >= floor else floor


@kernel
def inner_forward(job: Any, regions: Any, region: Any, upcoming: Any) -> None:
    values, scales, _ = slot(job, region)
    list_combinations(job, regions, region)
    across, width = stride(region.inputs), stride(region.outputs)
    prepare(job, region)
    weight_rows(job, region, np.int64(0), region.inputs)
    if job.compensated:
        split_weights(job, region)
    for start in range(0, region.distinct, CHUNK):
        count = min(CHUNK, region.distinct - start)
        p = floats(region.products) + start * across if region.products else floats(job.p)
        sums = floats(region.sums) + start * width if region.products else floats(job.sums)
        wanted = upcoming.inputs * upcoming.outputs if start + 2 * CHUNK > region.distinct else 0
        _product(job, regions, region, start, count, p, scales + start)
        weighted_sums(job, region, p, count, sums, (floats(upcoming.logits), wanted))
        if job.least_sure:
            _watch(job, regions, region, start, count, sums, scales + start)
        _to_value(job, sums, scales + start, values + start * width, count, region.outputs)


# A region's weighted sums, plain or compensated as `PowerOfTwo` defines it.
#
# The high parts are whole multiples of 2^-11 and 2^-12, and their dot product is exact in float32. So it is the very
# same number when taken in integers, two terms to an instruction. Input k is paired with input k + LANES.


@inlined
def _bits(whole: Lanes) -> Lanes:
    """A whole float from 0 to 2^23 as an integer."""
    return reinterpret(whole + 2.0**23) - 0x4B000000  # the bits of 2^23


@inlined
def _paired(inputs: int) -> int:
    return (inputs + 2 * LANES - 1) // (2 * LANES) * LANES


@kernel
def split_weights(job: Any, region: Any) -> None:
    weights, pairs, low, width = floats(job.weights), floats(job.high), floats(job.low), stride(region.outputs)
    fill(pairs, _paired(region.inputs) * width, 0.0)
    for i in range(region.inputs):
        pair, shift = pairs + (i // (2 * LANES) * LANES + i % LANES) * width, 16 * (i // LANES % 2)
        for j in range(0, region.outputs, LANES):
            weight = load(weights, i * width + j)
            steps = floor(weight * (1 / _W_GRID))
            store(low, i * width + j, fma(steps, -_W_GRID, weight))
            store(pair, j, reinterpret(reinterpret(load(pair, j)) + (_bits(steps) << shift)))


@inlined
def _split_lanes(job: Any, p: Pointer, at: int) -> Lanes:
    value = load(p, at)
    steps = floor(value * (1 / _P_GRID))
    store(floats(job.p_high), at, steps * _P_GRID)
    store(floats(job.p_low), at, fma(steps, -_P_GRID, value))
    return _bits(steps)


@kernel
def _split_products(job: Any, p: Pointer, count: int, size: int) -> None:
    width = stride(size)
    for b in range(count):
        for j in range(0, size, 2 * LANES):
            pair = _split_lanes(job, p, b * width + j)
            if j + LANES < size:
                pair = pair + (_split_lanes(job, p, b * width + j + LANES) << 16)
            store(floats(job.p_pairs), b * width + j // 2, reinterpret(pair))


@kernel
def weighted_sums(job: Any, region: Any, p: Pointer, count: int, sums: Pointer, wanted: tuple[Pointer, int]) -> None:
    across, width, shape = stride(region.inputs), stride(region.outputs), (count, region.inputs, region.outputs)
    weights, step, fresh = (floats(job.weights), width), np.int64(1), np.bool_(False)
    if not job.compensated:
        multiply((p, across, step), weights, (sums, width), shape, fresh, wanted)
        return
    rest, nothing, paired = floats(job.rest), (p, np.int64(0)), (count, _paired(region.inputs), region.outputs)
    _split_products(job, p, count, region.inputs)
    low, high = (floats(job.p_low), across, step), (floats(job.p_high), across, step)
    pairs = (floats(job.p_pairs), across, step)
    # The two small products are summed apart from the exact one, which would swallow their terms.
    multiply(low, weights, (rest, width), shape, fresh, wanted)
    multiply(high, (floats(job.low), width), (rest, width), shape, np.bool_(True), nothing)
    multiply_pairs(pairs, (floats(job.high), width), (sums, width), paired, fresh, nothing)
    for b in range(count):
        for j in range(b * width, b * width + region.outputs, LANES):
            store(sums, j, fma(single(reinterpret(load(sums, j))), _P_GRID * _W_GRID, load(rest, j)))
