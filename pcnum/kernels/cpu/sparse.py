"""A circuit of single nodes, with an exponent for each, in float64. The twin is `ExtendedRange`.

A step adds or multiplies terms, each a weight times two earlier values, for TILE inputs at once. The steps run depth
first, and a slot is reused after its last reader, so that the values stay in the cache.

A slot has three rows: plain values, mantissas and exponents. Where the weights prove that a node stays within
float64's range, its exponent is 0 for every input, so it is PLAIN, and uses the first row alone. Elsewhere a mantissa
is at least 1, or is 0 under the exponent -inf. Mantissas only grow, by an amount that the structure bounds, so few
steps need to bring theirs back into [1, 2).
"""

import math
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.compiled import entry_point, together
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.layers import MixtureLayer
from pcnum.circuit.limits import MEDIUM, block_rows, require_memory
from pcnum.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    double,
    doubles,
    fma,
    inlined,
    larger,
    load,
    reinterpret,
    store,
    where,
)

TILE = 2 * LANES  # two vectors, whose chains of dependent operations overlap
MANTISSAS, EXPONENTS = TILE, 2 * TILE
LEAF, PRODUCT, SUM, PLAIN, SPLIT, RESCALE = 1, 2, 4, 8, 16, 32
"""A step's kind is a sum of these. One that is SPLIT is plain, and has a reader that is not."""
STEP = np.dtype([("kind", np.int32), ("slot", np.int32), ("first", np.int32), ("end", np.int32)])
"""`first` and `end` delimit its terms. A leaf has its region and its column of the codes there."""
TERM = np.dtype([("a", np.int32), ("b", np.int32), ("weight", np.float64), ("exponent", np.float64)])
"""Two nodes, or their slots once they are scheduled. In a plain step, `weight` is the whole weight."""
_RANGE = 1000  # bits above and below 1, of a plain value. float64's normal numbers end at 1022
_MOST_BITS = 300  # of a mantissa. A term that is dropped from a sum is then below 2**-400 of it
_ROUNDER = 2.0**52  # added to a small whole number, it leaves that number in the lowest bits


@inlined
def _power_of_two(exponent: Lanes) -> Lanes:
    """Of a whole number up to 1023. It is 0 below the normal range, and for NaN."""
    return reinterpret(reinterpret(larger(exponent, double(-1023.0)) + (_ROUNDER + 1023)) << 52)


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
    # A sum puts its terms on their largest exponent, which is exact, and adds them in the order of their edges.
    mantissa, top = double(0.0), double(-math.inf)
    for place in range(step.first, step.end):
        top = larger(_term(terms[place], slots)[1], top)
    for place in range(step.first, step.end):
        factor, power = _term(terms[place], slots)
        mantissa = fma(factor, _power_of_two(power - top), mantissa)
    return _rescaled(mantissa, top) if step.kind & RESCALE else (mantissa, top)


@entry_point
def evaluate(steps: Any, terms: Any, table: Any, codes: Any, memory: Any, roots: Any) -> None:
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


@entry_point
def classify(nodes: Any, terms: Any, low: Any, high: Any, bits: Any, readers: Any) -> None:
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


@entry_point
def schedule(nodes: Any, terms: Any, readers: Any, steps: Any, placed: Any, work: Any) -> int:
    """Fill in the `steps` and their `placed` terms, and return the length of the memory that they need."""
    visited, stack, free = work[0], work[1], work[2]
    stack[0], height, done, count, unused, length = len(nodes) - 1, 1, 0, 0, 0, 0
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


class _Program:
    """The steps for one circuit with these `parameters`. Node 0 is the constant 1, and node r + 1 is region r.

    If a `table` of every leaf's value in every category is small, the kernel looks the inputs up in it.
    """

    def __init__(self, circuit: Circuit, parameters: np.ndarray) -> None:
        circuit.check_parameters()
        self.parameters, leaves, self.table = parameters, circuit.leaves, None
        nodes, terms = _nodes(circuit)
        low, high, bits = np.zeros((3, len(nodes)))
        regions, categories = len(leaves.logits), int(leaves.sizes.max())
        nodes["first"][: regions + 1], nodes["end"][: regions + 1] = np.arange(regions + 1), 0
        low[1 : regions + 1] = -np.inf
        if leaves.all_discrete and leaves.scopes.shape[1] == 1 and regions * categories <= MEDIUM:
            every = np.minimum(np.arange(categories + 1)[:, None], leaves.sizes - 1)
            self.table = _table(circuit, Evidence(circuit, every, np.indices(every.shape)[0] < categories).codes())
            nodes["end"][1 : regions + 1] = leaves.scopes[:, 0].numpy()
            low[: regions + 1] = self.table[..., 2].min(1, initial=0, where=self.table[..., 1] > 0)
        readers = np.zeros(len(nodes), np.int64)
        classify(nodes, terms, low, high, bits, readers)
        self.steps, self.terms = np.zeros(np.count_nonzero(readers), STEP), np.zeros_like(terms)
        self.length = schedule(nodes, terms, readers, self.steps, self.terms, np.zeros((3, len(nodes)), np.int64))


def _nodes(circuit: Circuit) -> tuple[np.ndarray, np.ndarray]:
    """Every node with its terms. A product of at most two factors becomes one term of each node that reads it."""
    kinds, counts = [np.full(circuit.starts[1] + 1, LEAF)], [np.zeros(circuit.starts[1] + 1, np.int64)]
    factors, weights = [], []
    for layer in circuit.layers:
        rows, table = layer.child_regions.reshape(len(layer.logits), -1) + 1, layer.weights()[..., 0].numpy()
        if isinstance(layer, MixtureLayer):
            pairs, kept = np.stack([rows, 0 * rows], 2), table > 0
        else:
            even = np.sort(np.pad(rows, ((0, 0), (0, rows.shape[1] % 2))))[:, ::-1]  # with the padding last
            pairs = even.reshape(len(rows), -1, 2)
            table, kept = np.pad(table, ((0, 0), (0, pairs.shape[1] - 1)), constant_values=1), pairs[..., 0] > 0
        kinds.append(np.full(len(rows), SUM if isinstance(layer, MixtureLayer) else PRODUCT))
        counts.append(kept.sum(1))
        factors.append(pairs[kept])
        weights.append(table[kept])
    count, (fraction, power) = np.concatenate(counts), np.frexp(np.concatenate(weights))
    nodes, terms = np.zeros(len(count), STEP), np.zeros(len(fraction), TERM)
    nodes["kind"], nodes["slot"], nodes["end"] = np.concatenate(kinds), -1, count.cumsum()
    nodes["first"] = nodes["end"] - count
    terms["a"], terms["b"] = np.concatenate(factors).T
    terms["weight"], terms["exponent"] = 2 * fraction, np.where(fraction > 0, power - 1, -np.inf)
    fused = np.flatnonzero((terms["b"] == 0) & (count[terms["a"]] == 1))
    inner = terms[nodes["first"][terms["a"][fused]]]
    fraction, power = np.frexp(inner["weight"] * terms["weight"][fused])
    inner["weight"], inner["exponent"] = 2 * fraction, inner["exponent"] + terms["exponent"][fused] + (power - 1)
    terms[fused] = inner
    return nodes, terms


def _table(circuit: Circuit, codes: Tensor) -> np.ndarray:
    """[1 + regions, inputs, 3]: the constant 1 and the leaves, as plain values, mantissas and exponents."""
    logs = circuit.leaves.log_values(circuit.leaves.weights(), codes, torch.float64)[..., 0]
    bits = torch.nn.functional.pad(logs, (0, 0, 1, 0)) / math.log(2)
    exponents = bits.floor()
    return torch.stack([bits.exp2(), (bits - exponents).exp2_().nan_to_num_(0), exponents], 2).contiguous().numpy()


_PROGRAMS: WeakKeyDictionary[Circuit, _Program] = WeakKeyDictionary()


@torch.no_grad()
def sparse_log_likelihood(circuit: Circuit, evidence: Evidence) -> tuple[Tensor, Tensor]:
    """Float64 [batch, 1], and the error 0: it is as accurate as the default's last resort.

    Each of the circuit's layers must hold either sums or products.
    """
    parts = [part for table in circuit.tables for part in (table.logits, table.correction) if part is not None]
    parts = [part.float() if part.dtype == torch.bfloat16 else part for part in parts]  # which NumPy lacks
    # In NumPy, since torch's own threads would go on spinning, on the cores that the kernel is about to need.
    parameters, program = np.concatenate([part.detach().numpy().ravel() for part in parts]), _PROGRAMS.get(circuit)
    if program is None or not np.array_equal(program.parameters, parameters):
        program = _PROGRAMS[circuit] = _Program(circuit, parameters)
    threads = torch.get_num_threads()
    require_memory(8 * program.length * threads, "evaluating this circuit")
    memory = torch.empty(threads, program.length, dtype=torch.float64, device="cpu").numpy()  # torch aligns it

    def work(table: np.ndarray, tiles: list[np.ndarray], roots: list[np.ndarray], thread: int) -> None:
        evaluate(program.steps, program.terms, table, tiles[thread], memory[thread], roots[thread])

    log_p = torch.empty(len(evidence), 1, dtype=torch.float64, device="cpu")
    size = circuit.leaves.scopes.numel() if program.table is None else circuit.variables
    for rows in evidence.slices(TILE * threads * block_rows(TILE * size, room=MEDIUM // 2)):
        codes, count = evidence.codes(rows), rows.stop - rows.start
        if program.table is None:
            table, picks = _table(circuit, codes), np.arange(count)[:, None]
        else:  # a marginalised variable picks the last entry
            table, picks = program.table, np.fmin(codes.numpy(), program.table.shape[1] - 1)
        tiles = np.zeros((math.ceil(count / TILE) * TILE, picks.shape[1]), np.int32)
        tiles[:count] = picks
        tiles = tiles.reshape(-1, TILE, picks.shape[1]).swapaxes(1, 2).copy()
        roots, busy = np.empty((len(tiles), 2 * TILE)), min(threads, len(tiles))
        together(partial(work, table, np.array_split(tiles, busy), np.array_split(roots, busy)), range(busy))
        mantissas, exponents = torch.from_numpy(roots).view(-1, 2, TILE).transpose(0, 1).flatten(1)[:, :count]
        fractions, powers = torch.frexp(mantissas)
        exponents = exponents + powers
        inside = exponents.clamp(-1000, 1000)  # the part that float64 holds goes into the logarithm, to round only once
        log_p[rows, 0] = (fractions * inside.exp2()).log() + (exponents - inside) * math.log(2)
    return log_p, torch.zeros_like(log_p)
