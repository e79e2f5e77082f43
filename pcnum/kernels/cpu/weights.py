"""One region's table: its softmax, and the fused pass of softmax gradient and Adam."""

import math
from typing import Any

from pcnum.kernels.cpu.layout import EXACT, RUNNING, stride
from pcnum.kernels.cpu.simd import (
    LANES,
    LARGEST_EXPONENT,
    Pointer,
    double,
    doubles,
    exp,
    exp_wide,
    fill,
    floats,
    fma,
    inlined,
    kernel,
    larger,
    load,
    load_within,
    prefetch,
    single,
    sqrt,
    store,
    store_within,
    where,
)
from pcnum.kernels.step import BETA_1, BETA_2, EPSILON

_AHEAD = 512  # floats between a streaming pass and what it prefetches


@kernel
def _column_maxima(region: Any, maxima: Pointer) -> None:
    logits, outputs = floats(region.logits), region.outputs
    fill(maxima, outputs, -math.inf)
    for i in range(region.inputs):
        for j in range(0, outputs, LANES):
            prefetch(logits + (i * outputs + j + _AHEAD))
            logit, largest = load_within(logits + i * outputs, j, outputs), load(maxima, j)
            store(maxima, j, larger(logit, largest))


@kernel
def normalise(job: Any, region: Any) -> None:
    """Derive the running normaliser from the logits alone."""
    logits, outputs, shift, mass = floats(region.logits), region.outputs, floats(region.normaliser), floats(job.mass)
    _column_maxima(region, shift)
    fill(mass, outputs, 0.0)
    for i in range(region.inputs):
        for j in range(0, outputs, LANES):
            store(mass, j, load(mass, j) + exp(load_within(logits + i * outputs, j, outputs) - load(shift, j)))
    for j in range(0, outputs, LANES):
        store_within(shift + stride(outputs), j, outputs, single(1.0) / load(mass, j))


@kernel
def prepare(job: Any, region: Any) -> None:
    """What `weight_row` needs of a region. Logits that define no distribution set `job.invalid`."""
    if job.source != EXACT:
        return
    logits, outputs, width = floats(region.logits), region.outputs, stride(region.outputs)
    shift, wide, total = floats(job.mass), doubles(job.wide), doubles(job.wide_total)
    _column_maxima(region, shift)
    for j in range(0, outputs, LANES):
        store(total, j, double(0.0))
    for i in range(region.inputs):
        for j in range(0, outputs, LANES):
            # A circuit's weights are by definition its float64 softmax, so each is rounded to float32 just once.
            term = exp_wide(double(load_within(logits + i * outputs, j, outputs)) - double(load(shift, j)))
            store(wide, i * width + j, term)
            store(total, j, load(total, j) + term)
    for j in range(width):
        total[j] = 1 / total[j] if j < outputs else 0.0
        if math.isnan(total[j]):
            job.invalid = 1


@inlined
def weight_row(job: Any, region: Any, i: int, target: Pointer) -> None:
    """The weights from input or category i to every output, padded with zeros."""
    outputs, width = region.outputs, stride(region.outputs)
    row = floats(region.logits) + i * outputs
    if job.source == EXACT:
        wide, inverse = doubles(job.wide) + i * width, doubles(job.wide_total)
        for j in range(0, outputs, LANES):
            store(target, j, single(load(wide, j) * load(inverse, j)))
    elif job.source == RUNNING:
        shift = floats(region.normaliser)
        for j in range(0, outputs, LANES):
            store(target, j, exp(load_within(row, j, outputs) - load(shift, j)) * load(shift, width + j))
    else:
        for j in range(0, outputs, LANES):
            store(target, j, load_within(row, j, outputs))


@kernel
def weight_rows(job: Any, region: Any, start: int, count: int) -> None:
    for i in range(count):
        weight_row(job, region, start + i, floats(job.weights) + i * stride(region.outputs))


@inlined
def adam_row(job: Any, region: Any, i: int, weights: Pointer, counts: Pointer) -> None:
    """Update row i from its weights and expected counts, and add its new weights, unnormalised, to `job.mass`.

    The gradient of the loss in a logit is weight * (the column's total count) - count. The row stays in the first
    cache, and short loops over it overlap far better in the processor than one long chain of dependent operations.
    """
    outputs, shift, total, mass = region.outputs, floats(region.normaliser), floats(job.total), floats(job.mass)
    unit, rate, gain, at = single(job.unit), single(job.rate), single(job.gain), i * outputs
    logits, firsts, seconds = floats(region.logits) + at, floats(region.first) + at, floats(region.second) + at
    for j in range(0, outputs, LANES):
        prefetch(firsts + (j + _AHEAD))
        prefetch(seconds + (j + _AHEAD))
        gradient = (load(weights, j) * load(total, j) - load_within(counts, j, outputs)) * unit
        first = load_within(firsts, j, outputs)
        first = fma(gradient - first, 1 - BETA_1, first)
        second = fma(gradient * (1 - BETA_2), gradient, load_within(seconds, j, outputs) * BETA_2)
        logit = load_within(logits, j, outputs) - first * rate / fma(sqrt(second), gain, EPSILON)
        store_within(firsts, j, outputs, first)
        store_within(seconds, j, outputs, second)
        store_within(logits, j, outputs, logit)
        store(weights, j, logit - load(shift, j))
    for j in range(0, outputs, LANES):
        prefetch(logits + (j + _AHEAD))
        moved = load(weights, j)
        # Past the range of `exp`, an infinite mass makes `finish_update` find a new shift.
        store(mass, j, load(mass, j) + where(moved > LARGEST_EXPONENT, math.inf, exp(moved)))


@kernel
def finish_update(job: Any, region: Any) -> None:
    """Keep the next step's normaliser. The shift stays, unless the largest logit has moved away from it."""
    outputs, mass = region.outputs, floats(job.mass)
    for j in range(outputs):
        # With the largest logit as the shift, the mass is from 1 to the number of inputs. A factor of 2 either way
        # costs a bit of range at most, and saves a pass over the table in nearly every step.
        if not 0.5 < mass[j] < 2 * region.inputs:
            normalise(job, region)
            return
    for j in range(0, outputs, LANES):
        store_within(floats(region.normaliser) + stride(outputs), j, outputs, single(1.0) / load(mass, j))


@kernel
def update_from_counts(job: Any, region: Any) -> None:
    """Adam on a region whose expected counts are in `region.counts`, which is left at zero."""
    counts, outputs, total = floats(region.counts), region.outputs, floats(job.total)
    fill(total, outputs, 0.0)
    fill(floats(job.mass), outputs, 0.0)
    for i in range(region.inputs):
        for j in range(0, outputs, LANES):
            store(total, j, load(total, j) + load_within(counts + i * outputs, j, outputs))
    for i in range(region.inputs):
        weight_row(job, region, i, floats(job.weights))
        adam_row(job, region, i, floats(job.weights), counts + i * outputs)
    for j in range(region.inputs * outputs):
        counts[j] = 0
    finish_update(job, region)
