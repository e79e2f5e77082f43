"""A RAT-SPN's training step in float32: NoFlo under dropout, its gradient, and Adam. The twin is `training/noise.py`.

A layer is (values, scales). `values` is [regions, 2 + 2 × components, batch]: the most that underflow may have cost a
mantissa, the reciprocal of γ, the mantissas, and their flows. A flow is the loss's slope in a value's logarithm.
`scales` is float64 [regions, batch], and the batch is a whole number of vectors. Keys are as in `KeyedMask`: those of
the nodes, those of the inputs, and the threshold. Without any keys of nodes, nothing is dropped for single inputs.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from pcnum.kernels.adam import BETA_1, BETA_2, EPSILON
from pcnum.kernels.cpu.caching import entry_point
from pcnum.kernels.cpu.elementary import exp, exp_wide, log
from pcnum.kernels.cpu.entry import SOURCES
from pcnum.kernels.cpu.matrix import multiply, transpose
from pcnum.kernels.cpu.simd import (
    FLUSHING,
    LANES,
    Lanes,
    Pointer,
    Vector,
    double,
    doubles,
    floats,
    fma,
    inlined,
    instruction,
    integers,
    kernel,
    largest_lane,
    load,
    load_within,
    shuffle,
    single,
    spread,
    sqrt,
    store,
    store_within,
    swap_underflow,
    where,
)

LOST, INVERSE, MANTISSAS = 0, 1, 2  # rows of `values`
_TINY = float(np.finfo(np.float32).tiny)
_ONE_ROUNDING = 2.0**-24


@instruction(lambda *_: Vector(types.boolean))
def _stays(builder: Any, inputs: Any, node: Any, threshold: Any) -> Any:
    """`KeyedMask.stays`, for one node and a vector of inputs."""
    vector = inputs.type
    keys = builder.mul(inputs, spread(builder, node, vector))
    return builder.icmp_signed(">=", keys, spread(builder, threshold, vector))


@instruction(lambda a: a.element)
def _sum_of_lanes(builder: Any, a: Any) -> Any:
    for distance in (LANES >> step for step in range(1, LANES.bit_length())):
        a = builder.fadd(a, shuffle(builder, a, a, [lane ^ distance for lane in range(LANES)]))
    return builder.extract_element(a, ir.IntType(32)(0))


@inlined
def _larger(a: Lanes, b: Lanes) -> Lanes:
    return where(a > b, a, b)


@inlined
def _at(array: Any) -> Pointer:
    return floats(array.ctypes.data)


@inlined
def _wide(array: Any) -> Pointer:
    return doubles(array.ctypes.data)


@inlined
def _gather(x: Any, scope: Any, inputs: Pointer, seen: Pointer) -> None:
    """A region's inputs [width, batch], and 1 for each that is there. Both are 0 for a missing one."""
    batch = x.shape[1]
    for place in range(len(scope)):
        for lane in range(0, batch, LANES):
            value = load(_wide(x), scope[place] * batch + lane)
            store(inputs, place * batch + lane, where(value < math.inf, value, 0.0))
            store(seen, place * batch + lane, where(value < math.inf, double(1.0), 0.0))


@inlined
def _unless_dropped(seen: Lanes, keys: Any, node: int, lane: int) -> Lanes:
    if len(keys[0]):
        stays = _stays(load(integers(keys[1].ctypes.data), lane), integers(keys[0].ctypes.data)[node], keys[2])
        return where(stays, seen, 0.0)
    return seen


@inlined
def _terms(terms: Any, region: int) -> tuple[Pointer, Pointer, Pointer]:
    """A region's part of `GaussianLeaves.terms`, each [width, components]."""
    return _wide(terms[0][region]), _wide(terms[1][region]), _wide(terms[2][region])


@kernel
def _leaf_forward(region: int, x: Any, scope: Any, terms: Any, keys: Any, own: Any, room: Any) -> None:
    batch, (_, width, components), logs = x.shape[1], terms[0].shape, _wide(room)
    values, scale, (means, precisions, constants) = _at(own[0][region]), _wide(own[1][region]), _terms(terms, region)
    inputs, seen, first = logs + components * batch, logs + (components + width) * batch, region * width * components
    _gather(x, scope, inputs, seen)
    for lane in range(0, batch, LANES):
        for component in range(components):
            squares, peak = double(0.0), double(0.0)
            for place in range(width):  # padding has terms of 0
                term = place * components + component
                counts = _unless_dropped(load(seen, place * batch + lane), keys, first + term, lane)
                distance = (load(inputs, place * batch + lane) - means[term]) * counts
                squares = fma(distance * precisions[term], distance, squares)
                peak = fma(counts, constants[term], peak)
            store(logs, component * batch + lane, peak - squares)
    for lane in range(0, batch, LANES):
        shift = load(logs, lane)
        for component in range(1, components):
            shift = _larger(load(logs, component * batch + lane), shift)
        store(scale, lane, shift)
        store(values, LOST * batch + lane, single(0.0))
        for component in range(components):
            mantissa = single(exp_wide(load(logs, component * batch + lane) - shift))
            store(values, (MANTISSAS + component) * batch + lane, mantissa)


@kernel
def _leaf_backward(region: int, x: Any, scope: Any, terms: Any, keys: Any, own: Any, room: Any, slopes: Any) -> None:
    """Add to the slopes [2 × width, components] in the means, and in the logarithms of the variances."""
    batch, (_, width, components), flows = x.shape[1], terms[0].shape, _wide(room)
    values, (means, precisions, _) = _at(own[0][region]), _terms(terms, region)
    inputs, seen, first = flows + components * batch, flows + (components + width) * batch, region * width * components
    _gather(x, scope, inputs, seen)
    for place in range(0, components * batch, LANES):
        store(flows, place, double(load(values, (MANTISSAS + components) * batch + place)))
    for place in range(width):
        for component in range(components):
            term, pull, excess = place * components + component, double(0.0), double(0.0)
            if precisions[term] == 0:  # padding
                continue
            mean, variance = means[term], 0.5 / precisions[term]
            for lane in range(0, batch, LANES):
                counts = _unless_dropped(load(seen, place * batch + lane), keys, first + term, lane)
                flow = load(flows, component * batch + lane) * counts
                distance = load(inputs, place * batch + lane) - mean
                pull, excess = fma(flow, distance, pull), fma(flow, fma(distance, distance, -variance), excess)
            slopes[place, component] += 2 * precisions[term] * _sum_of_lanes(pull)
            slopes[width + place, component] += precisions[term] * _sum_of_lanes(excess)


@kernel
def _dropped_last(kept: Any, region: int, width: int, order: Any) -> None:
    """Order each partition's products so that those which the whole batch drops come last, in its mask too.

    A row of `order` is a product's number, and the components of its two children.
    """
    shared, size = kept.shape[1] == 1, width * width
    for first in range(0, len(order), size):
        low, high = first, first + size - 1
        for i in range(width):
            for j in range(width):
                product = first + i * width + j
                stays = not shared or kept[region, 0, product] != 0
                place = low if stays else high
                order[place, 0], order[place, 1], order[place, 2] = product, i, j
                low, high = low + stays, high - (not stays)
        if shared:
            for place in range(first, first + size):
                kept[region, 0, place] = place < low


@inlined
def _reach(masked: Pointer, outputs: int, padded: int, size: int) -> int:
    """How many of a partition's products to make: no output has a weight on the rest."""
    for place in range(size - 1, 0, -1):
        for output in range(outputs):
            if masked[output * padded + place] != 0:
                return place + 1
    return 1


@kernel
def _softmax(logits: Any, order: Any, weights: Any, room: Any) -> None:
    """From [inputs, outputs] to [outputs, ordered inputs], whose rows are padded with zeros to whole vectors."""
    (inputs, outputs), padded = logits.shape, weights.shape[1]
    for place in range(inputs):  # what a vector holds past a row's end is written over by the next row
        for output in range(0, outputs, LANES):
            vector = load_within(_at(logits), order[place, 0] * outputs + output, logits.size)
            store(_at(room[0]), place * outputs + output, vector)
    transpose(_at(room[0]), outputs, _at(room[3]), padded, inputs, outputs)
    for output in range(outputs):
        row, largest, total = _at(room[3]) + output * padded, single(-math.inf), single(0.0)
        for place in range(inputs, padded):
            row[place] = -math.inf
        for place in range(0, padded, LANES):
            largest = _larger(load(row, place), largest)
        shift = largest_lane(largest)
        for place in range(0, padded, LANES):
            store(row, place, exp(load(row, place) - shift))
            total = total + load(row, place)
        inverse = 1 / _sum_of_lanes(total)
        for place in range(0, padded, LANES):
            store(_at(weights), output * padded + place, load(row, place) * inverse)


@inlined
def _is_emptied(logits: Any, order: Any, mask: Pointer, output: int) -> bool:
    """Whether the mask leaves this output only weights that are truly 0, and none that has merely underflowed."""
    left = 0
    for place in range(len(order)):
        left += mask[place] != 0 and logits[order[place, 0], output] > -math.inf
    return left == 0


@kernel
def _masked(logits: Any, order: Any, weights: Any, kept: Any, region: int, room: Any) -> Pointer:
    """The weights under the batch's mask, if there is one. A sum that would lose every input keeps them all."""
    if not len(kept):
        return _at(weights)
    (outputs, padded), inputs = weights.shape, len(order)
    for output in range(outputs):
        row, target, total = _at(weights[output]), _at(room) + output * padded, single(0.0)
        mask = _at(kept[region, output if kept.shape[1] > 1 else 0])
        for place in range(0, padded, LANES):
            store(target, place, load(row, place) * load_within(mask, place, inputs))
            total = total + load(target, place)
        if _sum_of_lanes(total) == 0 and _is_emptied(logits, order, mask, output):
            for place in range(0, padded, LANES):
                store(target, place, load(row, place))
    return _at(room)


@inlined
def _factor(scales: Any, pair: Any, common: Pointer, lane: int) -> Lanes:
    """What brings a partition's products to the region's common scale."""
    own = load(_wide(scales[pair[0]]), lane) + load(_wide(scales[pair[1]]), lane)
    return single(exp_wide(own - load(common, lane)))


@inlined
def _common_scale(scales: Any, pairs: Any, common: Pointer) -> None:
    for lane in range(0, scales.shape[1], LANES):
        largest = double(-math.inf)
        for pair in pairs:
            left, right = _wide(scales[pair[0]]), _wide(scales[pair[1]])
            largest = _larger(load(left, lane) + load(right, lane), largest)
        store(common, lane, largest)


@kernel
def _products(
    below: Any, pair: Any, order: Any, common: Pointer, keys: Any, first_node: int, out: Pointer, emptied: Pointer
) -> None:
    """Some of one partition's products [len(order), batch]. `emptied` becomes 0 for an input that keeps one."""
    values, scales = below
    width, batch = (values.shape[1] - MANTISSAS) // 2, values.shape[2]
    scaled, keyed = out + len(order) * batch, len(keys[0]) > 0  # the left child's values, at the common scale
    for lane in range(0, batch, LANES):
        factor = _factor(scales, pair, common, lane)
        for i in range(width):
            store(scaled, i * batch + lane, load(_at(values[pair[0], MANTISSAS + i]), lane) * factor)
    for place in range(len(order)):
        i, j = order[place, 1], order[place, 2]
        left, right = scaled + i * batch, _at(values[pair[1], MANTISSAS + j])
        node = keys[0][first_node + order[place, 0]] if keyed else np.int32(0)
        for lane in range(0, batch, LANES):
            product = load(left, lane) * load(right, lane)
            if keyed:
                stays = _stays(load(integers(keys[1].ctypes.data), lane), node, keys[2])
                product = where(stays, product, 0.0)
                store(emptied, lane, where(stays, 0.0, load(emptied, lane)))
            store(out, place * batch + lane, product)


@inlined
def _of_region(layer: Any, region: int) -> Any:
    pairs, order, logits, weights, gradient = layer
    return pairs[region], order[region], logits[region], weights[region], gradient[region]


@kernel
def _forward(region: int, below: Any, own: Any, layer: Any, kept: Any, keys: Any, room: Any) -> None:
    pairs, order, logits, weights, _ = _of_region(layer, region)
    (outputs, padded), batch, inputs = weights.shape, own[0].shape[2], len(order)
    size, values, scale = inputs // len(pairs), _at(own[0][region]), _wide(own[1][region])
    _dropped_last(kept, region, (below[0].shape[1] - MANTISSAS) // 2, order)
    _softmax(logits, order, weights, room)
    masked = _masked(logits, order, weights, kept, region, room[0])
    products, sums = _at(room[1]), values + MANTISSAS * batch
    _common_scale(below[1], pairs, scale)
    for lane in range(0, batch, LANES):
        store(values, LOST * batch + lane, single(1.0 if len(keys[0]) else 0.0))  # until a product is kept
    for partition in range(len(pairs)):
        first = partition * size
        made = _reach(masked + first, outputs, padded, size)
        _products(below, pairs[partition], order[first : first + made], scale, keys, region * inputs, products, values)
        matrix, shape = (masked + first, padded, 1), (outputs, made, batch)
        multiply(matrix, (products, batch), (sums, batch), shape, partition > 0, (products, 0))
    for lane in range(0, batch, LANES):
        lost = load(values, LOST * batch + lane)
        for pair in pairs:
            inherited = load(_at(below[0][pair[0], LOST]), lane) + load(_at(below[0][pair[1], LOST]), lane)
            lost = _larger(inherited * 2.0 * _factor(below[1], pair, scale, lane), lost)
        lost = lost + 8 * inputs * _TINY  # each factor, product, weight and term may have been flushed
        largest, least = lost, single(math.inf)
        for output in range(outputs):
            value = load(sums, output * batch + lane)
            largest, least = _larger(value, largest), where(value < least, value, least)
        inverse = single(1.0) / largest
        store(values, LOST * batch + lane, where(least * _ONE_ROUNDING > lost, 0.0, lost * inverse))
        store(values, INVERSE * batch + lane, inverse)
        store(scale, lane, load(scale, lane) + double(log(largest)))
        for output in range(outputs):
            store(sums, output * batch + lane, load(sums, output * batch + lane) * inverse)


@kernel
def _to_children(values: Any, pair: Any, order: Any, products: Pointer, slopes: Pointer) -> None:
    """Each child's flows, from the products and the slopes in them."""
    width, batch = (values.shape[1] - MANTISSAS) // 2, values.shape[2]
    left, right = _at(values[pair[0], MANTISSAS + width]), _at(values[pair[1], MANTISSAS + width])
    for place in range(0, width * batch, LANES):
        store(left, place, single(0.0))
        store(right, place, single(0.0))
    for place in range(len(order)):
        i, j = order[place, 1], order[place, 2]
        for lane in range(0, batch, LANES):
            flow = load(products, place * batch + lane) * load(slopes, place * batch + lane)
            store(left, i * batch + lane, load(left, i * batch + lane) + flow)
            store(right, j * batch + lane, load(right, j * batch + lane) + flow)


@kernel
def _backward(region: int, below: Any, own: Any, layer: Any, kept: Any, keys: Any, room: Any) -> None:
    """Hand the flows down, and add to the gradient in the logits. The products are made again."""
    pairs, order, logits, weights, gradient = _of_region(layer, region)
    (outputs, padded), batch, inputs = weights.shape, own[0].shape[2], len(order)
    size, values, scale = inputs // len(pairs), _at(own[0][region]), _wide(own[1][region])
    masked, products, work = _masked(logits, order, weights, kept, region, room[0]), _at(room[1]), _at(room[2])
    slopes, counts, wide = values + (MANTISSAS + outputs) * batch, _at(room[3]), padded + LANES
    for output in range(outputs):  # from flows to the slopes in the sums themselves
        for lane in range(0, batch, LANES):
            mantissa, flow = load(values, (MANTISSAS + output) * batch + lane), load(slopes, output * batch + lane)
            slope = flow / mantissa * load(values, INVERSE * batch + lane)
            store(slopes, output * batch + lane, where(mantissa > 0.0, slope, 0.0))
    _common_scale(below[1], pairs, scale)
    for partition in range(len(pairs)):
        first = partition * size
        made = _reach(masked + first, outputs, padded, size)
        chosen, columns = order[first : first + made], (made + LANES - 1) // LANES * LANES
        _products(below, pairs[partition], chosen, scale, keys, region * inputs, products, work)
        multiply((masked + first, 1, padded), (slopes, batch), (work, batch), (made, outputs, batch), False, (work, 0))
        _to_children(below[0], pairs[partition], chosen, products, work)
        transpose(products, batch, work, columns, made, batch)
        multiply(
            (slopes, batch, 1), (work, columns), (counts + first, wide), (outputs, batch, columns), False, (work, 0)
        )
    for output in range(outputs):
        row, total = counts + output * wide, single(0.0)
        for place in range(0, padded, LANES):
            weight = load(masked, output * padded + place)  # where it is 0, the row may hold anything
            store(row, place, where(weight > 0.0, load(row, place) * weight, 0.0))
            total = total + load(row, place)
        flow = _sum_of_lanes(total)
        for place in range(0, padded, LANES):
            store(row, place, fma(load(_at(weights[output]), place), -flow, load(row, place)))
    stride = (outputs + LANES - 1) // LANES * LANES
    transpose(counts, wide, _at(room[0]), stride, outputs, inputs)
    for place in range(inputs):
        row, target = _at(room[0]) + place * stride, _at(gradient) + order[place, 0] * outputs
        for output in range(outputs):
            target[output] += row[output]


def _compile(sources: int) -> Any:
    @entry_point
    def run_leaves(start: int, stop: int, backward: bool, x: Any, leaves: Any, keys: Any, own: Any, logs: Any) -> int:
        scopes, terms, slopes = leaves
        callers_mode = swap_underflow(FLUSHING)
        for region in range(start, stop):
            if backward:
                _leaf_backward(region, x, scopes[region], terms, keys, own, logs, slopes[region])
            else:
                _leaf_forward(region, x, scopes[region], terms, keys, own, logs)
        swap_underflow(callers_mode)
        return sources

    @entry_point
    def run_layer(
        start: int, stop: int, backward: bool, below: Any, own: Any, layer: Any, kept: Any, keys: Any, room: Any
    ) -> int:
        """`layer` holds the pairs, order, logits, weights and gradient of each region."""
        callers_mode = swap_underflow(FLUSHING)
        for region in range(start, stop):
            if backward:
                _backward(region, below, own, layer, kept, keys, room)
            else:
                _forward(region, below, own, layer, kept, keys, room)
        swap_underflow(callers_mode)
        return sources

    @entry_point
    def run_adam(logits: Any, gradients: Any, firsts: Any, seconds: Any, rate: float, gain: float) -> int:
        """On flat arrays. torch's own is many times slower once some moments are subnormal."""
        callers_mode, count = swap_underflow(FLUSHING), len(logits)
        for place in range(0, count, LANES):
            gradient, first = load_within(_at(gradients), place, count), load_within(_at(firsts), place, count)
            first = fma(gradient - first, 1 - BETA_1, first)
            second = fma(gradient * (1 - BETA_2), gradient, load_within(_at(seconds), place, count) * BETA_2)
            logit = load_within(_at(logits), place, count) - first * rate / fma(sqrt(second), gain, EPSILON)
            store_within(_at(firsts), place, count, first)
            store_within(_at(seconds), place, count, second)
            store_within(_at(logits), place, count, logit)
        swap_underflow(callers_mode)
        return sources

    return run_leaves, run_layer, run_adam


run_leaves, run_layer, run_adam = _compile(SOURCES)
