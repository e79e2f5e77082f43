"""A RAT-SPN's training step in float32: NoFlo under dropout, its gradient, and Adam. The twin is `MaskedWalk`.

A layer is (values, scales). `values` is [regions, 2 + 2 × components, batch]: the most that underflow may have cost a
mantissa, the reciprocal of γ, the mantissas, and their flows. A flow is the loss's slope in a value's logarithm.
`scales` is float64 [regions, batch], and the batch is a whole number of vectors. Keys are as in `KeyedMask`: those of
the nodes, those of the inputs, and the threshold. Without any keys of nodes, nothing is dropped for single inputs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from pcnum.arithmetic.trusted import FAR
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.compiled import entry_point, together
from pcnum.circuit.leaves import GaussianLeaves
from pcnum.circuit.limits import require_memory
from pcnum.kernels.cpu.matrix import multiply, transpose
from pcnum.kernels.cpu.simd import (
    FLUSHING,
    LANES,
    Lanes,
    Pointer,
    Vector,
    double,
    doubles,
    exp,
    exp_wide,
    floats,
    fma,
    inlined,
    instruction,
    integers,
    kernel,
    larger,
    largest_lane,
    load,
    load_within,
    log,
    single,
    spread,
    sqrt,
    store,
    store_within,
    sum_of_lanes,
    swap_underflow,
    where,
)
from pcnum.kernels.step import BETA_1, BETA_2, EPSILON, Adam, KeyedMask, StepMasks

LOST, INVERSE, MANTISSAS = 0, 1, 2  # rows of `values`
_TINY = float(np.finfo(np.float32).tiny)
_ONE_ROUNDING = 2.0**-24

_MOST_INPUTS = 256  # at a time, so that a region's products stay in the cache


@instruction(lambda *_: Vector(types.boolean))
def _stays(builder: Any, inputs: Any, node: Any, threshold: Any) -> Any:
    """`KeyedMask.stays`, for one node and a vector of inputs."""
    vector = inputs.type
    keys = builder.mul(inputs, spread(builder, node, vector))
    return builder.icmp_signed(">=", keys, spread(builder, threshold, vector))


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
            # In float64: only the differences between the components' logarithms count, and they may be far smaller
            # than the logarithms.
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
            shift = larger(load(logs, component * batch + lane), shift)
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
            slopes[place, component] += 2 * precisions[term] * sum_of_lanes(pull)
            slopes[width + place, component] += precisions[term] * sum_of_lanes(excess)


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
            largest = larger(load(row, place), largest)
        shift = largest_lane(largest)
        for place in range(0, padded, LANES):
            store(row, place, exp(load(row, place) - shift))
            total = total + load(row, place)
        inverse = 1 / sum_of_lanes(total)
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
        if sum_of_lanes(total) == 0 and _is_emptied(logits, order, mask, output):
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
            largest = larger(load(left, lane) + load(right, lane), largest)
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
            # Mantissas are at most 1, so a product loses the sum of its factors' losses. Twice that covers their own
            # product too.
            lost = larger(inherited * 2.0 * _factor(below[1], pair, scale, lane), lost)
        lost = lost + 8 * inputs * _TINY  # each factor, product, weight and term may have been flushed
        largest, least = lost, single(math.inf)
        for output in range(outputs):
            value = load(sums, output * batch + lane)
            largest, least = larger(value, largest), where(value < least, value, least)
        inverse = single(1.0) / largest
        # A loss below one rounding of the smallest sum can never matter, and is forgotten.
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
        flow = sum_of_lanes(total)
        for place in range(0, padded, LANES):
            store(row, place, fma(load(_at(weights[output]), place), -flow, load(row, place)))
    stride = (outputs + LANES - 1) // LANES * LANES
    transpose(counts, wide, _at(room[0]), stride, outputs, inputs)
    for place in range(inputs):
        row, target = _at(room[0]) + place * stride, _at(gradient) + order[place, 0] * outputs
        for output in range(outputs):
            target[output] += row[output]


@entry_point
def run_leaves(start: int, stop: int, backward: bool, x: Any, leaves: Any, keys: Any, own: Any, logs: Any) -> None:
    scopes, terms, slopes = leaves
    callers_mode = swap_underflow(FLUSHING)
    for region in range(start, stop):
        if backward:
            _leaf_backward(region, x, scopes[region], terms, keys, own, logs, slopes[region])
        else:
            _leaf_forward(region, x, scopes[region], terms, keys, own, logs)
    swap_underflow(callers_mode)


@entry_point
def run_layer(
    start: int, stop: int, backward: bool, below: Any, own: Any, layer: Any, kept: Any, keys: Any, room: Any
) -> None:
    """`layer` holds the pairs, order, logits, weights and gradient of each region."""
    callers_mode = swap_underflow(FLUSHING)
    for region in range(start, stop):
        if backward:
            _backward(region, below, own, layer, kept, keys, room)
        else:
            _forward(region, below, own, layer, kept, keys, room)
    swap_underflow(callers_mode)


@entry_point
def run_adam(logits: Any, gradients: Any, firsts: Any, seconds: Any, rate: float, gain: float) -> None:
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


class ClassifierKernel:
    """The gradient of the cross-entropy, and Adam's update. No result depends on the number of threads."""

    def __init__(self, circuit: Circuit, batch_size: int) -> None:
        self.circuit, self.threads = circuit, torch.get_num_threads()
        self.batch = batch = _whole_vectors(math.ceil(batch_size / math.ceil(batch_size / _MOST_INPUTS)))
        if batch % 128 == 0:  # rows that lie a power of two apart would evict each other from the cache
            self.batch = batch = batch + LANES
        shapes = [table.logits.shape for table in circuit.tables]
        widest = _whole_vectors(max(outputs for _, _, outputs in shapes))
        products = max(_whole_vectors(inputs) + widest for _, inputs, _ in shapes[1:])
        leaf_rows = sum(shapes[0][1:])  # one for each component, and two for each variable
        size = sum(regions * (2 * outputs + 4) for regions, _, outputs in shapes)
        size += 2 * self.threads * (products + leaf_rows)
        require_memory(4 * size * batch, "a training step on the fast path")
        self.x = _zeros(circuit.variables, batch, dtype=torch.float64)
        self.layers = [
            (_zeros(regions, MANTISSAS + 2 * outputs, batch), _zeros(regions, batch, dtype=torch.float64))
            for regions, _, outputs in shapes
        ]
        self.weights = [_zeros(regions, outputs, _whole_vectors(inputs)) for regions, inputs, outputs in shapes[1:]]
        self.orders = [_zeros(regions, inputs, 3, dtype=torch.int32) for regions, inputs, _ in shapes[1:]]
        self.sources = [layer.sources[0][0] for layer in circuit.layers]
        self.pairs = [
            layer.child_regions.reshape(len(layer.child_regions), -1, 2) - circuit.starts[source]
            for layer, source in zip(circuit.layers, self.sources, strict=True)
        ]
        self.sum_gradients = [torch.zeros_like(layer.logits) for layer in circuit.layers]
        self.logs = [_zeros(leaf_rows * batch, dtype=torch.float64) for _ in range(self.threads)]
        self.rooms = [tuple(_zeros(products * rows) for rows in (widest, batch, batch, widest)) for _ in self.logs]

    def gradients(self, codes: Tensor, classes: Tensor, masks: StepMasks) -> tuple[float, list[Tensor], Tensor]:
        """The batch's mean loss and its gradient in each table, without the rows that underflow could have changed.

        Those rows come last. The next call writes over the gradients.
        """
        leaves = self.circuit.leaves
        assert isinstance(leaves, GaussianLeaves)
        terms = tuple(term.numpy() for term in leaves.terms(leaves.weights()))
        slopes = torch.zeros_like(leaves.logits, dtype=torch.float64)
        arrays = leaves.scopes.clamp_min(0).int().numpy(), terms, slopes.numpy()
        for gradient in self.sum_gradients:
            gradient.zero_()
        loss, doubt = 0.0, torch.zeros(len(codes), dtype=torch.bool, device="cpu")
        for start in range(0, len(codes), self.batch):
            rows = slice(start, start + self.batch)
            count = len(codes[rows])
            self.x[:, :count], self.x[:, count:] = codes[rows].numpy().T, math.nan
            stages = self._stages(arrays, masks, rows)
            for stage, (values, _) in zip(stages, self.layers, strict=True):
                self._share(partial(stage, False), len(values))
            total, doubt[rows] = self._start_flows(classes[rows], 1 / len(codes))
            loss += total
            for stage, (values, _) in zip(stages[::-1], self.layers[::-1], strict=True):
                self._share(partial(stage, True), len(values))
        return loss, [leaves.gradient(slopes), *self.sum_gradients], doubt.nonzero()[:, 0]

    def update(self, adam: Adam, number: int, gradient: Tensor, lr: float) -> None:
        """`Adam.update`, for one table."""
        logits, (rate, gain) = self.circuit.tables[number].logits, adam.rates(lr)
        tensors = logits.detach(), gradient, adam.first[number], adam.second[number]

        def work(thread: int, start: int, stop: int) -> None:
            run_adam(*(tensor[start:stop].view(-1).numpy() for tensor in tensors), rate, gain)

        self._share(work, len(logits))
        torch.autograd.graph.increment_version(logits)

    def _stages(self, leaves: Any, masks: StepMasks, rows: slice) -> list[Callable[[bool, int, int, int], None]]:
        """For each layer, a function that runs some of its regions forward or backward."""
        leaf_keys = self._keys(masks.leaves, rows)

        def leaf_stage(backward: bool, thread: int, start: int, stop: int) -> None:
            run_leaves(start, stop, backward, self.x, leaves, leaf_keys, self.layers[0], self.logs[thread])

        def stage(arguments: tuple[Any, ...], backward: bool, thread: int, start: int, stop: int) -> None:
            run_layer(start, stop, backward, *arguments, self.rooms[thread])

        stages: list[Callable[[bool, int, int, int], None]] = [leaf_stage]
        for index, layer in enumerate(self.circuit.layers):
            tables = (
                self.pairs[index],
                self.orders[index],
                layer.logits.detach().numpy(),
                self.weights[index],
                self.sum_gradients[index].numpy(),
            )
            kept = masks.weights[index].float().numpy() if index in masks.weights else _zeros(0, 0, 0)
            keys = self._keys(masks.products.get(index), rows)
            stages.append(
                partial(stage, (self.layers[self.sources[index]], self.layers[index + 1], tables, kept, keys))
            )
        return stages

    def _keys(self, mask: KeyedMask | None, rows: slice) -> tuple[np.ndarray, np.ndarray, int]:
        inputs = np.zeros(self.batch, np.int32)
        if mask is None:
            return inputs[:0], inputs, 0
        inputs[: len(mask.inputs[rows])] = mask.inputs[rows].numpy()
        return mask.nodes.numpy().ravel(), inputs, mask.threshold

    def _start_flows(self, classes: Tensor, weight: float) -> tuple[float, Tensor]:
        """Give the root its flows. Returns the rows' part of the loss, and which of them are in doubt."""
        values, scale = (torch.from_numpy(part[0]) for part in self.layers[-1])
        heads, count = self.circuit.heads, len(classes)
        # The same two doubts as in `watched_root`: underflow has reached the root, or the logarithm is too large.
        sure = (values[LOST, :count] == 0) & (scale[:count].abs() < FAR)
        logs = values[MANTISSAS : MANTISSAS + heads, :count].T.double().log().masked_fill(~sure[:, None], 0)
        flows = values[MANTISSAS + heads :].zero_()
        flows[:, :count] = ((logs.softmax(1) - one_hot(classes, heads)) * sure[:, None] * weight).T
        return weight * float(cross_entropy(logs[sure], classes[sure], reduction="sum")), ~sure

    def _share(self, work: Callable[[int, int, int], None], regions: int) -> None:
        """Call `work(thread, start, stop)` on an equal share of the regions in each thread."""
        threads = min(self.threads, regions)
        together(lambda n: work(n, n * regions // threads, (n + 1) * regions // threads), range(threads))


def _whole_vectors(count: int) -> int:
    return LANES * math.ceil(count / LANES)


def _zeros(*shape: int, dtype: torch.dtype = torch.float32) -> np.ndarray:
    """torch aligns them."""
    return torch.zeros(shape, dtype=dtype, device="cpu").numpy()
