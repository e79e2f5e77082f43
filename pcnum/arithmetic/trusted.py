"""The default arithmetic, which is right for every input: `PowerOfTwo`, and something safer for the rows in doubt.

A row is in doubt if underflow could have changed its result, if the circuit has so many roundings that they could
pass the tolerance, or if its logarithm is so large that float64 has lost its decimals.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, ExtendedRange, far_leaves
from pcnum.arithmetic.plain import Evaluator, PlainEvaluator, leaf_values, read_root
from pcnum.arithmetic.precision import FORMATS, is_narrow, unit_roundoff
from pcnum.arithmetic.schemes import BinaryScaled, ExponentOverflow, PowerOfTwo
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import block_rows, require_memory

FAR = 2.0**30
"""The size of a logarithm past which float64 leaves too few decimals for a difference, or for a gradient.

There one unit in the last place is 2e-7 nats, so a few hundred roundings reach the tolerance.
"""

UNCOMPENSATED = PowerOfTwo(compensated=False)
"""Where rounding is no reason for doubt, in float64 and in a training step, one matrix product is enough."""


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
    """How many roundings can add up in a head, if each is at its largest and all have one sign.

    The errors of a product's factors add up. Those of a mixture's partitions are averaged, so the largest is counted.
    A sum of C terms is charged √C / 4 + C min(1, C / 8192) more, for the small part that its compensation leaves out.
    That charge is an estimate; `error_bound` is the proof, for a named scheme.
    """
    counts = np.zeros(circuit.starts[-1] + 1)  # the last serves the padding
    counts[: circuit.starts[1]] = per_leaf
    for start, layer in zip(circuit.starts[1:], circuit.layers, strict=False):
        regions, terms = len(layer.child_regions), layer.logits.shape[1]
        inherited = counts[layer.child_regions].sum(-1).reshape(regions, -1).max(1)
        counts[start : start + regions] = inherited + per_sum + math.sqrt(terms) / 4 + terms * min(1, terms / 2**13)
    return float(counts.max())


def rounding_error(circuit: Circuit, dtype: torch.dtype) -> float:
    """The nats by which `PowerOfTwo` is off, at the worst, if nothing underflows.

    A leaf rounds when it is stored and in the product that takes it. A sum rounds its weights and its result, and then
    in the product above. Rescaling by a power of two rounds nothing.
    """
    return count_roundings(circuit, per_leaf=2, per_sum=3) * unit_roundoff(dtype)


def least_sure_exponent(dtype: torch.dtype) -> int:
    """Of a sum, in units of the most that its products can be.

    A quarter of the dtype's range is the margin. It covers the dtype's digits, and the number of terms that may have
    underflowed, so that the watch can take the largest of several losses in place of their sum.
    """
    return round(math.log2(FORMATS[dtype].smallest_normal) * 3 / 4)


class _Watch:
    """An arithmetic of two exponents for each region and row, which follows what underflow may have cost.

    No value exceeds the *ceiling*. What a value may have lost is far below the last place of the *floor*, so a value
    above the floor is sure. A loss need not matter: one component may underflow while others carry every sum above.
    So the floor is handed upwards, scaled by the siblings' ceilings, until all the sums of a region are above it.

    A value is [regions, batch, 2]: the ceiling, and the floor less the ceiling, which is -inf where nothing is lost.
    Products have a floor alone.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.least_sure = least_sure_exponent(dtype)

    def value(self, stored: BinaryScaled, floor: Tensor) -> Tensor:
        # Mantissas are below 2, and what was lost may be all that there is.
        ceiling = torch.maximum(stored.exponent.double() + 1, floor)
        return torch.cat([ceiling, floor - ceiling], 2)

    def product(self, children: Sequence[Tensor]) -> Tensor:
        ceilings, gaps = torch.stack(list(children)).chunk(2, 3)
        return ceilings.sum(0) + gaps.amax(0).clamp_min(self.least_sure)  # the product and its sum can underflow too

    outer = product

    def concatenate(self, partitions: Sequence[Tensor]) -> Tensor:
        return reduce(torch.maximum, partitions)

    def layer_sums(self, stored: BinaryScaled, floor: Tensor) -> Tensor:
        least = stored.mantissa.detach().amin(2, keepdim=True).double().log2() + stored.exponent
        return self.value(stored, floor.masked_fill(least >= floor, -math.inf))


def watched_root(circuit: Circuit, walked: Iterable[BinaryScaled], count: int) -> Tensor:
    """Log-likelihoods from `PowerOfTwo`'s walk over `count` rows, with NaN for a row that underflow could change.

    Waiting for -inf would not do: a component that underflows early and should win later leaves a finite result.
    A row that is far out gets NaN too. The weights must not sum to more than 1.
    """
    try:
        leaves, *layers = walked
    except ExponentOverflow:
        return torch.full((count, circuit.heads), math.nan, dtype=torch.float64, device=circuit.device)
    watch = _Watch(leaves.mantissa.dtype)
    # A table's probability is rounded before it is scaled. A computed leaf loses no more than its product will.
    floor = watch.least_sure if circuit.leaves.tabulated else -math.inf
    floors = torch.full_like(leaves.exponent, floor, dtype=torch.float64)
    *_, root = walk(circuit, watch, watch.value(leaves, floors), layers)
    log_p = UNCOMPENSATED.read(layers[-1])[0]
    return log_p.masked_fill((root[0, :, 1:] > -math.inf) | (log_p.abs() >= FAR), math.nan)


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
        return far_leaves(self.circuit.leaves, weights, codes, self.dtype)

    def values(self, codes: Tensor) -> Iterator[Extended]:
        return walk(self.circuit, self.scheme, self.leaves(self.stored[0], codes), self.stored[1:])

    def root(self, codes: Tensor) -> Tensor:
        leaves = leaf_values(self.circuit, self.scheme, self.dtype, self.stored[0], codes)
        return read_root(self.scheme, walk(self.circuit, self.scheme, leaves, self.stored[1:]))

    def heads(self, codes: Tensor) -> Extended:
        """The root's value, [batch, heads]."""
        *_, root = self.values(codes)
        return Extended(root.mantissa[0], root.exponent[0])


class Answer(NamedTuple):
    """The rows that one arithmetic was sure of. It keeps no evaluator, whose weights may take much memory."""

    dtype: torch.dtype
    make: Callable[[Circuit], Evaluator]
    rows: Sequence[int]
    trusted: bool = False

    def for_gradients(self, circuit: Circuit) -> Evaluator:
        evaluator = self.make(circuit)
        if isinstance(evaluator, ExtendedEvaluator):  # autograd keeps whatever it computes edge by edge
            evaluator.block = min(evaluator.block, block_rows(sum(evaluator.sizes[1:]) // 4, circuit.device))
        if self.trusted and self.dtype == torch.float16 and isinstance(evaluator, PlainEvaluator):
            # A sure row can add 2^10 to a weight's gradient, and float16 ends below 2^16.
            evaluator.block = min(evaluator.block, 32)
        return evaluator


def settle(
    circuit: Circuit,
    codes: Callable[[np.ndarray], Tensor],
    count: int,
    dtype: torch.dtype,
    first: Callable[[Circuit], Evaluator],
    tolerance: Tolerance,
    shortcut: tuple[Tensor, Tensor] | None = None,
    *,
    normalised: bool = False,
    watched: Tensor | None = None,
) -> tuple[Tensor, list[Answer]]:
    """Log-likelihoods [count, heads] within the tolerance, and which evaluator answered for which rows.

    `first` makes an evaluator of `PowerOfTwo` in `dtype`. The evaluators get only the rows that a `shortcut` left in
    doubt. The watch needs normalised weights, so without those the safest evaluator is the only one. Training keeps
    any circuit's weights `normalised`, and may have `watched` the rows in `dtype` already, with these results.
    """
    log_p = torch.empty(count, circuit.heads, dtype=torch.float64, device=circuit.device)
    answers: list[Answer] = []

    def rung(working: torch.dtype, make: Callable[[Circuit], Evaluator], error: float | None) -> Rung:
        """With the `error` None, the evaluator is sure of every row."""
        evaluator, answered = make(circuit), list[int]()
        answers.append(Answer(working, make, answered, trusted=True))

        def evaluate(rows: np.ndarray) -> np.ndarray:
            if error is None:
                log_p[rows], sure = evaluator.root(codes(rows)), np.ones(len(rows), bool)
            else:
                known = watched if working == dtype else None
                log_p[rows] = found = _watch(circuit, evaluator, codes(rows)) if known is None else known[rows]
                sure = _is_sure(found, error, tolerance)
            answered.extend(rows[sure].tolist())
            return sure

        return Rung(evaluator.block, evaluate)

    def scaled(working: torch.dtype) -> Rung | None:
        # No tolerance can be met in 16 bits, so there only underflow is a reason for doubt.
        error = 0.0 if is_narrow(working) else rounding_error(circuit, working)
        # Without a share of the size, the rounding alone decides, and it is the same for every row.
        if not (normalised or circuit.normalised) or (not tolerance.share and error > tolerance.nats):
            return None
        make = first if working == dtype else partial(PlainEvaluator, scheme=UNCOMPENSATED, dtype=working)
        return rung(working, make, error)

    def extended(working: torch.dtype) -> Rung:
        return rung(working, partial(ExtendedEvaluator, dtype=working), None)

    kernel = None
    if shortcut is not None:
        log_p, errors = shortcut
        is_zero = ((log_p == -math.inf) & (errors == 0)).all(1).cpu().numpy()
        kernel = Rung(max(1, count), (is_zero | _is_sure(log_p, errors, tolerance)).__getitem__)
    climb(count, dtype, scaled, extended, kernel)
    return log_p, [answer for answer in answers if answer.rows]


def _is_sure(log_p: Tensor, error: float | Tensor, tolerance: Tolerance) -> np.ndarray:
    return (tolerance.allows(error, log_p) & (log_p.abs() < FAR)).all(1).cpu().numpy()


def _watch(circuit: Circuit, evaluator: Evaluator, codes: Tensor) -> Tensor:
    if hasattr(evaluator, "watched_root"):  # a kernel that keeps no layer's values watches for itself
        return evaluator.watched_root(codes)
    return watched_root(circuit, evaluator.values(codes), len(codes))


class Rung(NamedTuple):
    """One arithmetic, ready for at most `block` rows at a time.

    `answer` computes the given rows, keeps the results of those that it is sure of, and says which those are.
    """

    block: int
    answer: Callable[[np.ndarray], np.ndarray | bool]


def climb(
    count: int,
    dtype: torch.dtype,
    scaled: Callable[[torch.dtype], Rung | None],
    extended: Callable[[torch.dtype], Rung],
    kernel: Rung | None = None,
) -> None:
    """Answer `count` rows, each in the quickest arithmetic that is sure of it. Queries, dropout and training all do so.

    The rungs are a `kernel`, an arithmetic with a shared scale in `dtype`, the same in float64, and one with an
    exponent for each value, which is sure of every row. Making a rung converts all the weights, so it is made only
    once a row needs it. `scaled` gives None for a dtype in which no row could be sure.
    """

    def rungs() -> Iterator[Rung | None]:
        yield kernel
        yield scaled(dtype)
        if dtype == torch.float32:
            yield scaled(torch.float64)
        # In 16 bits the user asks to see the format's rounding, so only underflow is mended.
        yield extended(torch.float64 if dtype == torch.float32 else dtype)

    in_doubt = np.ones(count, bool)
    for rung in rungs():
        if rung is not None:
            for rows in row_blocks(np.flatnonzero(in_doubt), rung.block):
                in_doubt[rows] = np.logical_not(rung.answer(rows))
        if not in_doubt.any():
            return


def row_blocks(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
