"""A region's weighted sums, plain or compensated as `PowerOfTwo` defines it.

The high parts are whole multiples of 2^-11 and 2^-12, and their dot product is exact in float32. So it is the very
same number when taken in integers, two terms to an instruction. Input k is paired with input k + LANES.
"""

from typing import Any

import numpy as np

from pcnum.kernels.cpu.layout import stride
from pcnum.kernels.cpu.matrix import multiply, multiply_pairs
from pcnum.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    floats,
    floor,
    fma,
    inlined,
    kernel,
    load,
    reinterpret,
    single,
    store,
)
from pcnum.kernels.cpu.weights import fill

_P_GRID, _W_GRID = 2.0**-11, 2.0**-12


@inlined
def _bits(whole: Lanes) -> Lanes:
    """A whole float from 0 to 2^23 as an integer."""
    return reinterpret(whole + 2.0**23) - 0x4B000000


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
    multiply(low, weights, (rest, width), shape, fresh, wanted)
    multiply(high, (floats(job.low), width), (rest, width), shape, np.bool_(True), nothing)
    multiply_pairs(pairs, (floats(job.high), width), (sums, width), paired, fresh, nothing)
    for b in range(count):
        for j in range(b * width, b * width + region.outputs, LANES):
            store(sums, j, fma(single(reinterpret(load(sums, j))), _P_GRID * _W_GRID, load(rest, j)))
