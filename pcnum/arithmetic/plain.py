"""The plain path: any scheme, dtype and device, in torch. Every fast kernel is a copy of something here."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import Scheme, log
from pcnum.arithmetic.walk import Value, apply_layer, assemble, parts, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves import Leaves
from pcnum.circuit.leaves.categorical import look_up
from pcnum.circuit.limits import block_rows, require_memory

_FLOAT16_BLOCK = 2**10  # inputs; a sum weight's gradient grows with their number, and float16 ends below 2**16


class Evaluator(Protocol):
    """One circuit in one scheme and dtype. It lives for one call, so it may keep what it derives from the weights.

    `codes` come from `Evidence.codes`, at most `block` inputs at a time. Results are on the circuit's device.
    """

    path: str

    @property
    def block(self) -> int: ...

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
    if not circuit.is_categorical_elementwise:  # a region's inputs outnumber its outputs
        sizes += [table.logits[..., 0].numel() for table in circuit.tables]
    if circuit.is_sparse:  # its layers are small, and the values of many are held at once
        sizes.append(sum(sizes) // 8)
    return block_rows(max(sizes), circuit.device)


def log_leaves(circuit: Circuit, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The leaves' float64 logarithms [regions, batch, components], good enough to be rounded to `dtype`."""
    return circuit.leaves.log_values(weights, codes.to(circuit.device), dtype)


def leaf_values(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, weights: Tensor, codes: Tensor) -> Value:
    """The leaves' value, from weights that are not stored yet.

    A table's rows are picked first and stored after, so their gradients add up over the inputs in the table's own
    dtype. A 16-bit sum would stall or overflow on an image's background alone.
    """
    leaves, codes = circuit.leaves, codes.to(circuit.device)
    marginal = scheme.marginal(leaves, weights)
    if leaves.tabulated:
        return scheme.leaf(scheme.store(look_up(weights, codes, marginal), dtype))
    logs = leaves.log_values(weights, codes, dtype)
    if (marginal != 1).any():
        logs = logs + log_marginals(leaves, marginal, codes)
    return scheme.leaf_from_log(logs, dtype)


def log_marginals(leaves: Leaves, marginal: Tensor, codes: Tensor) -> Tensor:
    """[regions, batch, components]: the logarithm of the factor that the variables which are not observed give."""
    factors = log(marginal).expand(*leaves.scopes.shape, leaves.logits.shape[2])[:, None]
    return torch.where(leaves.marginalised(codes)[..., None], factors, 0).sum(2)


def walk_from_weights(
    circuit: Circuit, scheme: Scheme, dtype: torch.dtype, weights: Sequence[Tensor], codes: Tensor
) -> Iterator[Value]:
    """Every layer's values, from the weights of the leaves and of each layer. Autograd can follow them."""
    leaves = leaf_values(circuit, scheme, dtype, weights[0], codes)
    yield from walk(circuit, scheme, leaves, [scheme.store(table, dtype) for table in weights[1:]])


def read_root(scheme: Scheme, values: Iterable[Value]) -> Tensor:
    """Log-likelihoods [batch, heads] from the last of a walk's values."""
    *_, root = values
    return scheme.read(root)[0]


class PlainEvaluator:
    """An `Evaluator` whose weights are the circuit's float64 weights, rounded once."""

    path = "plain"

    def __init__(self, circuit: Circuit, scheme: Scheme, dtype: torch.dtype) -> None:
        self.circuit, self.scheme, self.dtype = circuit, scheme, dtype

    @cached_property
    def block(self) -> int:
        rows = block_size(self.circuit, self.scheme)
        return min(rows, _FLOAT16_BLOCK) if self.dtype == torch.float16 else rows

    @cached_property
    def sizes(self) -> list[int]:
        return [table.logits.numel() for table in self.circuit.tables]

    @cached_property
    def stored(self) -> list[Any]:
        """What is kept of the leaves' weights, then each layer's stored weights."""
        size = self.dtype.itemsize * sum(self.sizes) + 24 * max(self.sizes)
        require_memory(size, "evaluating this circuit on the plain path", self.circuit.device)
        self.circuit.check_parameters()
        with torch.no_grad():
            leaves: Any = self.circuit.leaves.weights()
            if self.circuit.leaves.tabulated:
                marginal = self.scheme.marginal(self.circuit.leaves, leaves)
                leaves = self.scheme.store(leaves, self.dtype), self.scheme.store(marginal, self.dtype)
            return [leaves, *(self.scheme.store(layer.weights(), self.dtype) for layer in self.circuit.layers)]

    def root(self, codes: Tensor) -> Tensor:
        return read_root(self.scheme, self.values(codes))

    def values(self, codes: Tensor) -> Iterator[Value]:
        if self.circuit.leaves.tabulated:
            table, marginal = self.stored[0]
            pairs = zip(parts(table), parts(marginal), strict=True)
            picked = [look_up(part, codes.to(self.circuit.device), fill) for part, fill in pairs]
            leaves = self.scheme.leaf(assemble(table, picked))
        else:
            leaves = self.leaves(self.stored[0], codes)
        yield from walk(self.circuit, self.scheme, leaves, self.stored[1:])

    def layer(self, number: int, earlier: Sequence[Value]) -> Value:
        return apply_layer(self.scheme, self.circuit.layer(number), self.stored[number], earlier)

    def leaves(self, weights: Tensor, codes: Tensor) -> Value:
        return leaf_values(self.circuit, self.scheme, self.dtype, weights, codes)

    def traced_root(self, weights: Sequence[Tensor], codes: Tensor) -> Tensor:
        """`root`, from float64 weights that autograd follows."""
        stored = [self.scheme.store(table, self.dtype) for table in weights[1:]]
        return read_root(self.scheme, walk(self.circuit, self.scheme, self.leaves(weights[0], codes), stored))

    def backward(self, root: Tensor, upstream: Tensor, inputs: Iterable[Tensor]) -> None:
        root.backward(upstream, inputs=list(inputs))

    @torch.inference_mode(False)
    def flows(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        require_memory(40 * sum(self.sizes), "this circuit's gradient on the plain path", self.circuit.device)
        if any(wiring.is_inference() for wiring in self.circuit.buffers()):
            self.circuit = copy.deepcopy(self.circuit)  # autograd cannot keep what was made under `inference_mode`
        with torch.no_grad():
            weights = [table.weights().requires_grad_() for table in self.circuit.tables]
        with torch.enable_grad():
            for codes, upstream in blocks:
                inputs = [*weights, codes] if codes.requires_grad else weights
                self.backward(self.traced_root(weights, codes), upstream, inputs)
        return [
            torch.zeros_like(values) if values.grad is None else table.flows(values.detach(), values.grad)
            for table, values in zip(self.circuit.tables, weights, strict=True)
        ]
