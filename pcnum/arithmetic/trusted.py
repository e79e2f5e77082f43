"""The default arithmetic, which is right for every input: `PowerOfTwo`, and something safer for the rows in doubt.

A row is in doubt if a sum came out so small that underflow could have changed it, if the circuit has so many
roundings that they could pass the tolerance, or if its logarithm is so large that float64 has lost its decimals.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, ExtendedRange
from pcnum.arithmetic.far import far_leaves
from pcnum.arithmetic.plain import Evaluator, PlainEvaluator, leaf_values
from pcnum.arithmetic.precision import FORMATS, is_narrow, unit_roundoff
from pcnum.arithmetic.schemes import BinaryScaled, ExponentOverflow, PowerOfTwo
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import block_rows, require_memory

FAR = 2.0**30
"""The size of a logarithm past which float64 leaves too few decimals for a difference, or for a gradient."""


@dataclass(frozen=True)
class Tolerance:
    """The larger of `nats`, and this `share` of a result's size."""

    nats: float = 1e-4
    share: float = 1e-6

    def allows(self, error: float | Tensor, results: Tensor) -> Tensor:
        return (error <= self.share * results.abs()) | (error <= self.nats)


def is_far(log_p: Tensor) -> Tensor:
    """[batch]: True for an input with a finite log-likelihood of size `FAR` or more, in any head."""
    return (log_p.isfinite() & (log_p.abs() >= FAR)).any(1)


def count_roundings(circuit: Circuit, per_leaf: int, per_sum: int) -> float:
    """How many roundings can add up in a head. docs/default.md explains the count.

    The errors of a product's factors add up. Those of a mixture's partitions are averaged, so the largest is counted.
    """
    counts = np.zeros(circuit.starts[-1] + 1)  # the last serves the padding
    counts[: circuit.starts[1]] = per_leaf
    for start, layer in zip(circuit.starts[1:], circuit.layers, strict=False):
        regions, terms = len(layer.child_regions), layer.logits.shape[1]
        inherited = counts[layer.child_regions].sum(-1).reshape(regions, -1).max(1)
        counts[start : start + regions] = inherited + per_sum + math.sqrt(terms) / 4 + terms * min(1, terms / 2**13)
    return float(counts.max())


def rounding_error(circuit: Circuit, dtype: torch.dtype) -> float:
    """The nats by which `PowerOfTwo` is off, at the worst, if nothing underflows."""
    return count_roundings(circuit, per_leaf=2, per_sum=3) * unit_roundoff(dtype)


def least_sure_exponent(dtype: torch.dtype) -> int:
    """Of a sum, in units of the most that its products can be. A quarter of the dtype's range is the margin."""
    return round(math.log2(FORMATS[dtype].smallest_normal) * 3 / 4)


class _Ceilings:
    """An arithmetic of exponents that no value exceeds. Underflow costs a fixed share of 2 to that power."""

    def product(self, children: Sequence[Tensor]) -> Tensor:
        return reduce(torch.add, children)

    outer = product

    def concatenate(self, partitions: Sequence[Tensor]) -> Tensor:
        return reduce(torch.maximum, partitions)

    def layer_sums(self, stored: BinaryScaled, products: Tensor) -> Tensor:
        """The ceiling above the given sums, or NaN if one of them is too far below the ceiling of its products."""
        exponent = stored.exponent.double()
        least = stored.mantissa.amin(2, keepdim=True).double().log2() + exponent
        return torch.where(least >= products + least_sure_exponent(stored.mantissa.dtype), exponent + 1, math.nan)


def watched_root(circuit: Circuit, values: Sequence[BinaryScaled]) -> Tensor:
    """Log-likelihoods from `PowerOfTwo`'s values in every layer, with NaN for a row that underflow could change."""
    ceilings = values[0].exponent.double() + 1
    if circuit.leaves.tabulated:  # a probability is rounded before it is scaled
        ceilings = torch.zeros_like(ceilings)
    *_, ceiling = walk(circuit, _Ceilings(), ceilings, values[1:])
    return PowerOfTwo().read(values[-1])[0].masked_fill(ceiling[0].isnan(), math.nan)


class ExtendedEvaluator(PlainEvaluator):
    """`ExtendedRange`, for the rows that nothing quicker is sure of. Only `root` takes far leaves as they are."""

    def __init__(self, circuit: Circuit, dtype: torch.dtype = torch.float64) -> None:
        super().__init__(circuit, ExtendedRange(), dtype)

    @cached_property
    def stored(self) -> list[Any]:
        """The leaves' float64 table, of which a few rows use little, then each layer's stored weights."""
        size = 8 * sum(self.sizes) + 8 * sum(self.sizes[1:]) + 32 * max(self.sizes)
        require_memory(size, "evaluating this circuit with an exponent for each value", self.circuit.device)
        self.circuit.check_parameters()
        with torch.no_grad():
            layers = [self.scheme.store(layer.weights(), self.dtype) for layer in self.circuit.layers]
            return [self.circuit.leaves.weights(), *layers]

    def leaves(self, weights: Tensor, codes: Tensor) -> Extended:
        if self.circuit.leaves.tabulated:
            return super().leaves(weights, codes)
        return far_leaves(self.circuit.leaves, weights, codes.to(self.circuit.device), self.dtype)

    def values(self, codes: Tensor) -> Iterator[Extended]:
        return walk(self.circuit, self.scheme, self.leaves(self.stored[0], codes), self.stored[1:])

    def root(self, codes: Tensor) -> Tensor:
        leaves = leaf_values(self.circuit, self.scheme, self.dtype, self.stored[0], codes)
        *_, root = walk(self.circuit, self.scheme, leaves, self.stored[1:])
        return self.scheme.read(root)[0]

    def heads(self, codes: Tensor) -> Extended:
        """The root's value, [batch, heads]."""
        *_, root = self.values(codes)
        return Extended(root.mantissa[0], root.exponent[0])


def attempts(
    circuit: Circuit, first: Evaluator, dtype: torch.dtype, *, gradients: bool = False
) -> Iterator[tuple[Evaluator, torch.dtype]]:
    """Ever slower and safer evaluators, with their dtypes. `first` evaluates `PowerOfTwo` in `dtype`.

    The watch for underflow needs normalised weights, so without those the safest is the only one.
    """
    if circuit.normalised:
        yield first, dtype
    if dtype == torch.float32:
        dtype = torch.float64
        if circuit.normalised:
            yield PlainEvaluator(circuit, PowerOfTwo(compensated=False), dtype), dtype
    last = ExtendedEvaluator(circuit, dtype)
    if gradients:  # which keep whatever was computed edge by edge
        last.block = min(last.block, block_rows(sum(last.sizes[1:]) // 4, circuit.device))
    yield last, dtype


def settle(
    circuit: Circuit,
    evidence: Evidence,
    first: Evaluator,
    dtype: torch.dtype,
    tolerance: Tolerance,
    shortcut: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, list[np.ndarray]]:
    """Log-likelihoods [batch, heads] within the tolerance, and the rows that each of the `attempts` answered for.

    They get only the rows that a `shortcut` left in doubt. No tolerance can be met in 16 bits, so there only underflow
    is mended.
    """
    log_p = torch.empty(len(evidence), circuit.heads, dtype=torch.float64, device=circuit.device)
    left = np.arange(len(evidence))
    answered: list[np.ndarray] = []
    if shortcut is not None:
        log_p = shortcut[0]
        is_zero = ((log_p == -math.inf) & (shortcut[1] == 0)).all(1).cpu().numpy()
        left = left[~(is_zero | _is_sure(log_p, shortcut[1], tolerance))]
        if not len(left):
            return log_p, answered
    for evaluator, working in attempts(circuit, first, dtype):
        sure = np.zeros(len(evidence), bool)
        error = 0.0 if is_narrow(working) else rounding_error(circuit, working)
        if isinstance(evaluator, ExtendedEvaluator):
            for rows in row_blocks(left, evaluator.block):
                log_p[rows], sure[rows] = evaluator.root(evidence.codes(rows)), True
        elif tolerance.share or error <= tolerance.nats:
            for rows in row_blocks(left, evaluator.block):
                log_p[rows] = found = _watch(circuit, evaluator, evidence.codes(rows))
                sure[rows] = _is_sure(found, error, tolerance)
        answered.append(np.flatnonzero(sure))
        left = left[~sure[left]]
        if not len(left):
            break
    return log_p, answered


def _is_sure(log_p: Tensor, error: float | Tensor, tolerance: Tolerance) -> np.ndarray:
    return (tolerance.allows(error, log_p) & (log_p.abs() < FAR)).all(1).cpu().numpy()


def _watch(circuit: Circuit, evaluator: Evaluator, codes: Tensor) -> Tensor:
    if hasattr(evaluator, "watched_root"):  # a kernel that keeps no layer's values watches for itself
        return evaluator.watched_root(codes)
    try:
        return watched_root(circuit, list(evaluator.values(codes)))
    except ExponentOverflow:
        return torch.full((len(codes), circuit.heads), math.nan, dtype=torch.float64, device=circuit.device)


def row_blocks(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
