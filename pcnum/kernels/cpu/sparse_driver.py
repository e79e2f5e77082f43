"""A circuit of single nodes as the steps of the kernel in `sparse.py`, and its inputs as tiles."""

import math
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.layers import MixtureLayer
from pcnum.circuit.limits import MEDIUM, block_rows, require_memory
from pcnum.kernels.cpu import sparse
from pcnum.kernels.cpu.entry import together
from pcnum.kernels.cpu.sparse import LEAF, PRODUCT, STEP, SUM, TERM, TILE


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
        sparse.classify(nodes, terms, low, high, bits, readers)
        self.steps, self.terms = np.zeros(np.count_nonzero(readers), STEP), np.zeros_like(terms)
        self.length = sparse.schedule(
            nodes, terms, readers, self.steps, self.terms, np.zeros((3, len(nodes)), np.int64)
        )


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
def sparse_log_likelihood(circuit: Circuit, evidence: Evidence) -> Tensor:
    """Float64 [batch, 1]. Each of the circuit's layers must hold either sums or products."""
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
        sparse.evaluate(program.steps, program.terms, table, tiles[thread], memory[thread], roots[thread])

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
    return log_p
