"""A circuit of single nodes, with an exponent for each, in float64. The twin is `ExtendedRange`.

A step adds or multiplies terms, each a weight times two earlier values, for TILE inputs at once. The steps run depth
first, and a slot is reused after its last reader, so that the values stay in the cache.

A slot has three rows: plain values, mantissas and exponents. Where the weights prove that a node stays within
float64's range, its exponent is 0 for every input, so it is PLAIN, and uses the first row alone. Elsewhere a mantissa
is at least 1, or is 0 under the exponent -inf. Mantissas only grow, by an amount that the structure bounds, so few
steps need to bring theirs back into [1, 2).
"""

import math
from typing import Any

import numpy as np

from pcnum.kernels.cpu.caching import entry_point
from pcnum.kernels.cpu.entry import SOURCES
from pcnum.kernels.cpu.simd import LANES, Lanes, Pointer, double, doubles, fma, inlined, load, reinterpret, store, where

TILE = 2 * LANES
MANTISSAS, EXPONENTS = TILE, 2 * TILE
LEAF, PRODUCT, SUM, PLAIN, SPLIT, RESCALE = 1, 2, 4, 8, 16, 32
"""A step's kind is a sum of these. One that is SPLIT is plain, and has a reader that is not."""
STEP = np.dtype([("kind", np.int32), ("slot", np.int32), ("first", np.int32), ("end", np.int32)])
"""`first` and `end` delimit its terms. A leaf has its region and its column of the codes there."""
TERM = np.dtype([("a", np.int32), ("b", np.int32), ("weight", np.float64), ("exponent", np.float64)])
"""Two nodes, or their slots once they are scheduled. In a plain step, `weight` is the whole weight."""
_RANGE = 1000  # bits above and below 1, of a plain value
_MOST_BITS = 300  # of a mantissa. A term that is dropped from a sum is then below 2**-400 of it
_ROUNDER = 2.0**52  # added to a small whole number, it leaves that number in the lowest bits


@inlined
def _larger(a: Lanes, b: Lanes) -> Lanes:
    """b, if a is NaN."""
    return where(a > b, a, b)


@inlined
def _power_of_two(exponent: Lanes) -> Lanes:
    """Of a whole number up to 1023. It is 0 below the normal range, and for NaN."""
    return reinterpret(reinterpret(_larger(exponent, double(-1023.0)) + (_ROUNDER + 1023)) << 52)


@inlined
def _rescaled(mantissa: Lanes, exponent: Lanes) -> tuple[Lanes, Lanes]:
    power = reinterpret((reinterpret(mantissa) >> 52) + reinterpret(double(_ROUNDER))) - (_ROUNDER + 1023)
    return mantissa * _power_of_two(power * -1.0), where(mantissa > 0.0, exponent + power, -math.inf)


@inlined
def _plain(step: Any, slots: Pointer, terms: Any) -> None:
    start = double(1.0 if step.kind & PRODUCT else 0.0)
    left, right = start, start
    for place in range(step.first, step.end):
        term = terms[place]
        first = load(slots, term.a) * load(slots, term.b)
        second = load(slots, term.a + LANES) * load(slots, term.b + LANES)
        if step.kind & PRODUCT:
            left, right = left * first * term.weight, right * second * term.weight
        else:
            left, right = fma(first, term.weight, left), fma(second, term.weight, right)
    store(slots, step.slot, left)
    store(slots, step.slot + LANES, right)


@inlined
def _term(term: Any, slots: Pointer) -> tuple[Lanes, Lanes]:
    mantissa = load(slots, term.a + MANTISSAS) * load(slots, term.b + MANTISSAS) * term.weight
    return mantissa, load(slots, term.a + EXPONENTS) + load(slots, term.b + EXPONENTS) + term.exponent


@inlined
def _extended(step: Any, slots: Pointer, terms: Any) -> tuple[Lanes, Lanes]:
    if step.kind & PRODUCT:
        mantissa, exponent = double(1.0), double(0.0)
        for place in range(step.first, step.end):
            factor, power = _term(terms[place], slots)
            mantissa, exponent = mantissa * factor, exponent + power
            if step.kind & RESCALE:
                mantissa, exponent = _rescaled(mantissa, exponent)
        return mantissa, exponent
    mantissa, top = double(0.0), double(-math.inf)
    for place in range(step.first, step.end):
        top = _larger(_term(terms[place], slots)[1], top)
    for place in range(step.first, step.end):
        factor, power = _term(terms[place], slots)
        mantissa = fma(factor, _power_of_two(power - top), mantissa)
    return _rescaled(mantissa, top) if step.kind & RESCALE else (mantissa, top)


def _compile(sources: int) -> tuple[Any, Any, Any]:
    """Numba's cache watches a function's own file and its closure, so each closure holds a checksum of the rest."""

    @entry_point
    def evaluate(steps: Any, terms: Any, table: Any, codes: Any, memory: Any, roots: Any) -> int:
        """`codes` [tiles, columns, TILE] pick from `table` [leaves, codes, 3]. `roots` is [tiles, 2 TILE]."""
        slots = doubles(memory.ctypes.data)
        for tile in range(len(codes)):
            for step in steps:
                if step.kind & LEAF:
                    for row in range(1 if step.kind & PLAIN else 3):
                        for lane in range(TILE):
                            slots[step.slot + row * TILE + lane] = table[step.first, codes[tile, step.end, lane], row]
                elif step.kind & PLAIN:
                    _plain(step, slots, terms)
                else:
                    for lane in range(0, TILE, LANES):
                        mantissa, exponent = _extended(step, slots + lane, terms)
                        store(slots, step.slot + MANTISSAS + lane, mantissa)
                        store(slots, step.slot + EXPONENTS + lane, exponent)
                if step.kind & SPLIT:
                    for lane in range(step.slot, step.slot + TILE, LANES):
                        mantissa, exponent = _rescaled(load(slots, lane), double(0.0))
                        store(slots, lane + MANTISSAS, mantissa)
                        store(slots, lane + EXPONENTS, exponent)
            for place in range(2 * TILE):
                roots[tile, place] = slots[steps[-1].slot + MANTISSAS + place]
        return sources

    @entry_point
    def classify(nodes: Any, terms: Any, low: Any, high: Any, bits: Any, readers: Any) -> int:
        """Complete the kinds of the `nodes`, which are steps, children first, and count the `readers` of each.

        `low` and `high` enclose 0, and the exponent of any value but 0. They are given for the leaves.
        """
        for number, node in enumerate(nodes):
            for place in range(node.first, node.first if node.kind & LEAF else node.end):
                term = terms[place]
                least = low[term.a] + low[term.b] + min(term.exponent, 0)
                most = high[term.a] + high[term.b] + max(term.exponent + 1, 0)
                size = bits[term.a] + bits[term.b] + 1
                if node.kind & PRODUCT:
                    low[number], high[number], bits[number] = (
                        low[number] + least,
                        high[number] + most,
                        bits[number] + size,
                    )
                else:
                    carry = math.log2(node.end - node.first)
                    low[number], high[number] = min(low[number], least), max(high[number], most + carry)
                    bits[number] = max(bits[number], size + carry)
            if low[number] > -_RANGE and high[number] < _RANGE:
                node.kind, bits[number] = node.kind | PLAIN, 1
            elif bits[number] > _MOST_BITS or node.kind & LEAF:
                node.kind, bits[number] = node.kind | RESCALE, 1
        readers[-1] = 1
        nodes[-1].kind |= SPLIT if nodes[-1].kind & PLAIN else 0
        for number in range(len(nodes) - 1, -1, -1):
            node = nodes[number]
            for place in range(node.first, node.end if readers[number] and not node.kind & LEAF else node.first):
                for child in (terms[place].a, terms[place].b):
                    readers[child] += 1
                    nodes[child].kind |= SPLIT if nodes[child].kind & PLAIN and not node.kind & PLAIN else 0
        return sources

    @entry_point
    def schedule(nodes: Any, terms: Any, readers: Any, steps: Any, placed: Any, work: Any) -> int:
        """Fill in the `steps` and their `placed` terms, and return the length of the memory that they need."""
        visited, stack, free = work[0], work[1], work[2]
        stack[0], height, done, count, unused = len(nodes) - 1, 1, 0, 0, 0
        length = 0 * sources  # only a name that the function uses is in its closure, and so in the cache's key
        while height:
            number = stack[height - 1]
            node = nodes[number]
            if not node.kind & LEAF and visited[number] < 2 * (node.end - node.first):
                term = terms[node.first + visited[number] // 2]
                child = term.b if visited[number] % 2 else term.a
                visited[number] += 1
                if nodes[child].slot < 0:
                    stack[height], height = child, height + 1
                continue
            steps[done] = node
            step, height, done = steps[done], height - 1, done + 1
            if not node.kind & LEAF:
                step.first, step.end = count, count + node.end - node.first
            for place in range(node.first, node.first if node.kind & LEAF else node.end):
                placed[count] = terms[place]
                term, count = placed[count], count + 1
                for child in (term.a, term.b):
                    readers[child] -= 1
                    if not readers[child]:
                        free[unused], unused = nodes[child].slot, unused + 1
                term.a, term.b = nodes[term.a].slot, nodes[term.b].slot
                term.weight *= 2.0**term.exponent if node.kind & PLAIN else 1
            if not unused:
                free[0], unused, length = length, 1, length + 3 * TILE
            unused -= 1
            node.slot = step.slot = free[unused]
        return length

    return evaluate, classify, schedule


evaluate, classify, schedule = _compile(SOURCES)
