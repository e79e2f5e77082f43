"""The plain path: any scheme, dtype and device, in torch. Every fast kernel is a copy of something here."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from pcnum.arithmetic.gaussians import log_densities
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.values import Value, assemble, parts
from pcnum.arithmetic.walk import apply_layer, gather_leaves, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves import GaussianLeaves
from pcnum.circuit.limits import block_rows, require_memory

_FLOAT16_BLOCK = 2**10  # inputs; a sum weight's gradient grows with their number, and float16 ends below 2**16


class Evaluator(Protocol):
    """One circuit in one scheme and dtype. It lives for one call, so it may keep what it derives from the weights.

    `codes` come from `Evidence.codes`, at most `block` inputs at a time. Results are on the circuit's device.
    """

    path: str
    block: int

    def root(self, codes: Tensor) -> Tensor:
        """Log-likelihoods, float64 [batch, heads]."""

    def values(self, codes: Tensor) -> Iterable[Value]:
        """The values of every layer, leaves first."""

    def layer(self, number: int, earlier: Sequence[Value]) -> Value:
        """The values of layer `number` (1 or more), given values for all the layers before it."""

    def flows(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """The gradient of Σ upstream * root(codes) over the blocks (codes, upstream), in the logarithm of each weight.

        These are the expected counts of the edges, shaped like each table's logits. Real-valued codes that require
        a gradient get it too.
        """


def block_size(circuit: Circuit, scheme: Scheme) -> int:
    """How many inputs the plain walk takes at once."""
    sizes = [circuit.leaves.logits[:, 0].numel()]
    sizes += [layer.logits.numel() if scheme.per_edge else layer.logits[:, 0].numel() for layer in circuit.layers]
    if not circuit.short_form:  # a region's inputs outnumber its outputs
        sizes += [table.logits[..., 0].numel() for table in circuit.tables]
    return block_rows(max(sizes), circuit.device)


def stored_one(scheme: Scheme, like: Value) -> Value:
    """What a marginalised leaf holds: the probability 1, stored as `like` is."""
    first = parts(like)[0]
    return scheme.store(torch.ones((), dtype=torch.float64, device=first.device), first.dtype)


def store_tables(circuit: Circuit, scheme: Scheme, tables: Iterable[Tensor], dtype: torch.dtype) -> list[Value]:
    """The tables as the scheme keeps them. Means and variances stay in float64, and their densities are rounded."""
    return [
        weights if isinstance(table, GaussianLeaves) else scheme.store(weights, dtype)
        for table, weights in zip(circuit.tables, tables, strict=True)
    ]


def log_leaves(circuit: Circuit, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The leaves' float64 logarithms [regions, batch, components], good enough to be rounded to `dtype`."""
    if isinstance(circuit.leaves, GaussianLeaves):
        return log_densities(circuit.leaves.scopes, weights, codes.to(circuit.device), dtype)
    return gather_leaves(weights, codes.to(circuit.device), 1.0).log()


def stored_walk(circuit: Circuit, scheme: Scheme, stored: Sequence[Value], codes: Tensor) -> Iterator[Value]:
    """The walk, from the stored tables of the leaves and the layers."""
    if isinstance(circuit.leaves, GaussianLeaves):
        leaves = leaf_values(circuit, scheme, parts(stored[1])[0].dtype, stored[0], codes)
    else:
        pairs = zip(parts(stored[0]), parts(stored_one(scheme, stored[0])), strict=True)
        picked = [gather_leaves(table, codes.to(circuit.device), one) for table, one in pairs]
        leaves = scheme.leaf(assemble(stored[0], picked))
    return walk(circuit, scheme, leaves, stored[1:])


def leaf_values(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, weights: Tensor, codes: Tensor) -> Value:
    """The leaves' value, from a table that is not stored yet.

    The leaves are picked first and stored after, so their gradients add up over the inputs in the table's own dtype.
    A 16-bit sum would stall or overflow on an image's background alone.
    """
    if isinstance(circuit.leaves, GaussianLeaves):
        return scheme.leaf_from_log(log_leaves(circuit, weights, codes, dtype), dtype)
    return scheme.leaf(scheme.store(gather_leaves(weights, codes.to(circuit.device), 1.0), dtype))


def gradient_walk(
    circuit: Circuit, scheme: Scheme, dtype: torch.dtype, tables: Sequence[Tensor], codes: Tensor
) -> Iterator[Value]:
    """The same values as `stored_walk`, from weights that are not stored yet."""
    leaves = leaf_values(circuit, scheme, dtype, tables[0], codes)
    return walk(circuit, scheme, leaves, [scheme.store(table, dtype) for table in tables[1:]])


def read_root(scheme: Scheme, values: Iterable[Value]) -> Tensor:
    """Log-likelihoods [batch, heads] from the last of a walk's values."""
    *_, root = values
    return scheme.read(root)[0]


class PlainEvaluator:
    """An `Evaluator` whose weights are the circuit's float64 weights, rounded once."""

    path = "plain"

    def __init__(self, circuit: Circuit, scheme: Scheme, dtype: torch.dtype) -> None:
        self.circuit, self.scheme, self.dtype = circuit, scheme, dtype
        self.block = block_size(circuit, scheme)
        if dtype == torch.float16:
            self.block = min(self.block, _FLOAT16_BLOCK)
        self.sizes = [table.logits.numel() for table in circuit.tables]

    @cached_property
    def stored(self) -> list[Value]:
        size = self.dtype.itemsize * sum(self.sizes) + 24 * max(self.sizes)
        require_memory(size, "evaluating this circuit on the plain path", self.circuit.device)
        self.circuit.check_parameters()
        with torch.no_grad():
            weights = (table.weights() for table in self.circuit.tables)
            return store_tables(self.circuit, self.scheme, weights, self.dtype)

    def root(self, codes: Tensor) -> Tensor:
        return read_root(self.scheme, self.values(codes))

    def values(self, codes: Tensor) -> Iterator[Value]:
        return stored_walk(self.circuit, self.scheme, self.stored, codes)

    def layer(self, number: int, earlier: Sequence[Value]) -> Value:
        return apply_layer(self.scheme, self.circuit.layers[number - 1], self.stored[number], earlier)

    def leaves(self, weights: Tensor, codes: Tensor) -> Value:
        return leaf_values(self.circuit, self.scheme, self.dtype, weights, codes)

    def traced_root(self, weights: Sequence[Tensor], codes: Tensor) -> Tensor:
        """`root`, from float64 weights that autograd follows."""
        stored = [self.scheme.store(table, self.dtype) for table in weights[1:]]
        return read_root(self.scheme, walk(self.circuit, self.scheme, self.leaves(weights[0], codes), stored))

    def flows(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        require_memory(40 * sum(self.sizes), "this circuit's gradient on the plain path", self.circuit.device)
        with torch.no_grad():
            weights = [table.weights().requires_grad_() for table in self.circuit.tables]
        with torch.enable_grad():
            for codes, upstream in blocks:
                inputs = [*weights, codes] if codes.requires_grad else weights
                self.traced_root(weights, codes).backward(upstream, inputs=inputs)
        return [
            torch.zeros_like(values) if values.grad is None else table.flows(values.detach(), values.grad)
            for table, values in zip(self.circuit.tables, weights, strict=True)
        ]
