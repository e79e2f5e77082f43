"""One scheme in one dtype beside the truth, block by block, on the circuit's device. It keeps only summaries."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.emulation import carrier, in_format, stored
from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.plain import block_size, walk_from_weights
from pcnum.arithmetic.precision import Dtype, limits_held, round_to
from pcnum.arithmetic.schemes import EdgeLogSumExp, Exact, Scheme
from pcnum.arithmetic.walk import Value, apply_layer, map_parts, parts
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import CACHED, block_rows, warn
from pcnum.referee.bounds import bound_for

COUNTS = ("underflowed", "subnormal", "nan", "spurious")
LARGEST = ("max_error", "max_finite_error", "max_local_error", "max_finite_local_error")
SUMS = ("error_sum", "survivors", "contribution", *COUNTS)
_MEASURED = ("max_error", "max_finite_error", "rightly_zero", *SUMS)
_FEWEST_ROWS = 8  # that pay for reading all the weights
_COPIES = 8  # of a block's values, that a bound's intervals hold


@dataclass(frozen=True)
class TrueLayer:
    """Tensors [regions, inputs, components], as `Reference.block` describes them."""

    high: Tensor
    low: Tensor
    fraction: Tensor
    exponent: Tensor
    flow: Tensor
    pieces: dict[int, Any] = field(default_factory=dict, init=False)

    def split(self, size: int) -> list[Self]:
        """Into so many inputs each. The pieces are kept, so that schemes share what is derived from them."""
        if size >= self.high.shape[1]:
            return [self]
        if size not in self.pieces:
            whole = (self.high, self.low, self.fraction, self.exponent, self.flow)
            self.pieces[size] = list(map(type(self), *(part.split(size, 1) for part in whole)))
        return self.pieces[size]

    @cached_property
    def zeros(self) -> Tensor | None:
        """Where the probability is 0, if it is anywhere."""
        return self.high == -math.inf if self.high.amin() == -math.inf else None

    @cached_property
    def scratch(self) -> Tensor:
        """Room [inputs, regions, components] for errors, which all schemes use in turn: fresh memory is slow."""
        return torch.empty_like(self.high.transpose(0, 1), memory_format=torch.contiguous_format)

    @cached_property
    def exact(self) -> Exact:
        """A probability whose exponent is beyond int64, as a far Gaussian's can be, counts as 0."""
        if self.exponent.amin() > -(2.0**62):
            return Exact(self.fraction, self.exponent.long(), self.high)
        held = self.exponent > -(2.0**62)
        return Exact(self.fraction.where(held, 0), self.exponent.where(held, 0).long(), self.high)


class Comparison:
    """`regions` holds each region's `LARGEST` errors and its `SUMS` over the inputs so far.

    `inputs` [3, layers, inputs] holds each input's largest error, median error and median local error in each layer.
    """

    def __init__(
        self, circuit: Circuit, evidence: Evidence, weights: list[Tensor], scheme: Scheme, dtype: Dtype, path: str
    ) -> None:
        self.circuit, self.evidence, self.weights, self.scheme, self.dtype = circuit, evidence, weights, scheme, dtype
        self.evaluator = choose_evaluator(circuit, scheme, dtype, path)
        self.encodes, self.is_exact = _has_own(scheme, "encode"), _has_own(scheme, "read_exactly")
        zeros = weights[0].new_zeros(circuit.starts[-1])
        self.regions = {name: torch.full_like(zeros, -math.inf) for name in LARGEST}
        self.regions |= {name: zeros.clone() for name in SUMS}
        self.worst_inputs = zeros.long()  # of each region
        self.inputs = np.empty((3, len(weights), len(evidence)))
        self.root_errors = np.empty((len(evidence), circuit.heads))

    def add(self, first: int, truths: list[TrueLayer]) -> None:
        """Measure the inputs from `first` on, whose truth this is."""
        size = self.evaluator.block
        if not self.encodes:
            size = min(size, block_size(self.circuit, EdgeLogSumExp()))
        if self.evaluator.path != "fast" and truths[0].high.is_cpu:  # a kernel keeps to the cache by itself
            size = min(size, max(_FEWEST_ROWS, block_rows(truths[0].high[:, 0].numel(), room=3 * CACHED)))
        for start, piece in zip(count(first, size), zip(*(true.split(size) for true in truths), strict=True)):
            self._add(slice(start, start + piece[0].high.shape[1]), list(piece))

    def _add(self, rows: slice, truths: list[TrueLayer]) -> None:
        codes, layers, by_input = self.evidence.codes(rows), [], []
        walks = zip(self.evaluator.values(codes), truths, self._local_values(codes, truths), strict=True)
        for value, true, local in walks:
            found, median = self._measure(value, true)
            alone, local_median = (found, median) if local is None else self._measure(*local)
            by_input.append(torch.stack([found["max_error"].amax(0), median, local_median]))
            found |= {"max_local_error": alone["max_error"], "max_finite_local_error": alone["max_finite_error"]}
            found |= {"contribution": alone["contribution"]}
            layers.append(torch.stack([found[name] for name in self.regions]))
        self.inputs[:, :, rows] = torch.stack(by_input, 1).cpu().numpy()
        self.root_errors[rows] = self._error(value, true, slice(None))[0].cpu().numpy()
        for (name, so_far), block in zip(self.regions.items(), torch.cat(layers, 1), strict=True):
            if name == "max_error":
                largest, worst = block.max(1)
                self.worst_inputs = torch.where(largest > so_far, rows.start + worst, self.worst_inputs)
            so_far.copy_(so_far.maximum(block.amax(1)) if name in LARGEST else so_far + block.sum(1))

    def _measure(self, value: Value, true: TrueLayer) -> tuple[dict[str, Tensor], Tensor]:
        """A layer's statistics [regions, inputs], and each input's median error."""
        regions, inputs, width = true.high.shape
        # The CPU is faster on pieces that stay in its cache.
        step, sizes = block_rows(inputs * width, room=CACHED) if true.high.is_cpu else regions, true.scratch
        found = dict(zip(_MEASURED, sizes.new_zeros(len(_MEASURED), regions, inputs), strict=True))
        for some in (slice(first, first + step) for first in range(0, regions, step)):
            error, zeros = self._error(value, true, some), None if true.zeros is None else true.zeros[some]
            for name, numbers in _summary(error, zeros, true.flow[some], sizes[:, some].transpose(0, 1)):
                found[name][some] = numbers
            found["subnormal"][some] = _count_subnormal([part[some] for part in parts(value)], 2)
        return found, _medians(sizes.flatten(1), found["rightly_zero"].sum(0).long())

    def _error(self, value: Value, true: TrueLayer, some: slice) -> Tensor:
        """In some regions, the value's logarithm less the true one. It is 0 where both probabilities are."""
        high, low = true.high[some], true.low[some]
        ours, rest = self._logarithm(map_parts(lambda part: part[some], value), high.shape)
        error = (ours - high).sub_(low) if rest is None else (ours - high).add_(rest.sub_(low))
        return error if true.zeros is None else error.masked_fill_(true.zeros[some] & (ours == -math.inf), 0)

    def _logarithm(self, value: Value, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
        from pcnum.reference.double_double import log_pair

        if not self.is_exact:
            log_p = self.scheme.read(value)
            if log_p.shape != shape or log_p.dtype != torch.float64:
                raise ValueError(
                    f"{self.scheme.name}.read must give float64 [regions, batch, components], "
                    f"here {list(shape)}, not {log_p.dtype} {list(log_p.shape)}"
                )
            return log_p, None
        mantissa, exponent, log_scale = _checked_factors(self.scheme, value, shape)
        if mantissa is None and exponent is None:
            return log_scale.double().expand(shape), None
        zero = self.weights[0].new_zeros(())
        exponent, log_scale = (zero if part is None else part.double() for part in (exponent, log_scale))
        if mantissa is None:
            mantissa = zero + 1
        elif type(mantissa) is not Tensor:  # an emulated format may reach beyond float64's range
            fraction, power = torch.frexp(mantissa)
            mantissa, exponent = fraction.double(), exponent + power
        return log_pair(mantissa.expand(shape), exponent, log_scale)

    def _local_values(self, codes: Tensor, truths: list[TrueLayer]) -> Iterator[tuple[Value, TrueLayer] | None]:
        """What each layer makes of correctly rounded inputs, and what it should. The leaves have none to be fed."""
        yield None
        if self.encodes:
            fed, targets = [], truths[1:]
            for number, true in enumerate(truths):
                with in_format(self.dtype, number):
                    fed.append(self.scheme.encode(true.exact, carrier(self.dtype)))
        else:
            fed, targets = self._own_values(codes, truths)
        for number, target in enumerate(targets, start=1):
            yield self.evaluator.layer(number, fed), target

    def _own_values(self, codes: Tensor, truths: list[TrueLayer]) -> tuple[list[Any], list[TrueLayer]]:
        """The scheme's float64 values, rounded, and what each layer should make of them, faulty as they may be."""
        wide = list(walk_from_weights(self.circuit, self.scheme, torch.float64, self.weights, codes))
        logs, targets = [self.scheme.read(value) for value in wide], []
        for layer, weights, true in zip(self.circuit.layers, self.weights[1:], truths[1:], strict=True):
            target = apply_layer(EdgeLogSumExp(), layer, weights.log(), logs)
            targets.append(replace(true, high=target, low=torch.zeros_like(target)))
        rounded, dtype = [], carrier(self.dtype)
        for number, value in enumerate(wide):
            with in_format(self.dtype, number):
                rounded.append(
                    map_parts(lambda part: round_to(part, dtype) if part.is_floating_point() else part, value)
                )
        return rounded, targets

    def bounds(self, chosen: np.ndarray) -> tuple[np.ndarray, int]:
        """Each region's largest bound on the `chosen` inputs, and their number.

        A region whose error is beyond that gets the bound of its own worst input too.
        """
        bound = bound_for(self.scheme, self.dtype, self.circuit)
        if bound is None:
            return np.full(self.circuit.starts[-1], math.nan), 0
        largest, size = torch.zeros_like(self.regions["max_error"]), block_size(self.circuit, bound) // _COPIES or 1

        def extend(rows: np.ndarray) -> None:
            for start in range(0, len(rows), size):
                codes = self.evidence.codes(rows[start : start + size])
                intervals = walk_from_weights(self.circuit, bound, torch.float64, self.weights, codes)
                largest.copy_(largest.maximum(torch.cat([bound.read(each).amax((1, 2)) for each in intervals])))

        extend(chosen)
        others = np.setdiff1d(self.worst_inputs[self.regions["max_error"] > largest].cpu().numpy(), chosen)
        extend(others)
        return largest.cpu().numpy(), len(chosen) + len(others)

    def gradient_errors(self, blocks: Iterable[slice], counts: Sequence[np.ndarray]) -> list[float]:
        """For each layer, Σ |error| / Σ |truth| over the derivatives of Σ log p in the logarithms of its weights."""
        ones = self.weights[0].new_ones(len(self.evidence), self.circuit.heads)
        try:
            flows = self.evaluator.flows((self.evidence.codes(rows), ones[rows]) for rows in blocks)
        except RuntimeError as failure:
            warn(f"{self.scheme.name} gives no gradient, so gradient_error is NaN: {failure}")
            return [math.nan] * len(counts)
        errors = []
        for flow, true in zip(flows, (torch.from_numpy(table).to(ones.device) for table in counts), strict=True):
            error = (flow - true).abs_().sum()
            share = (error / true.abs().sum()).nan_to_num(math.inf, math.inf)
            errors.append(0.0 if error == 0 else float(share))
        return errors

    def small_weights(self) -> Iterator[tuple[int, int]]:
        """For each layer, how many positive weights are stored as if they were 0, and how many as subnormals."""
        for number, table in enumerate(self.weights):
            if not number and not self.circuit.leaves.tabulated:  # their weights stay in float64
                yield 0, 0
                continue
            kept = parts(stored(self.scheme, table, self.dtype, number))[0]
            zero = parts(stored(self.scheme, table.new_zeros(1, 1, 1), self.dtype, number))[0]
            yield int(((kept == zero) & (table > 0)).sum()), int(_count_subnormal([kept], 0))


def _has_own(scheme: Scheme, method: str) -> bool:
    """A method that is inherited from above the scheme's `read` belongs to another form of value."""
    nearest = next(vars(kind) for kind in type(scheme).__mro__ if method in vars(kind) or "read" in vars(kind))
    return method in nearest


def _checked_factors(scheme: Scheme, value: Value, shape: torch.Size) -> Any:
    factors = scheme.read_exactly(value)
    given = [part for part in factors if part is not None] if isinstance(factors, tuple) and len(factors) == 3 else []
    if not given or not all(isinstance(part, Tensor) and part.shape in (shape, (*shape[:2], 1)) for part in given):
        raise ValueError(
            f"{scheme.name}.read_exactly must give (mantissa, exponent, log_scale), each None or a tensor "
            f"[regions, batch, components or 1], here {list(shape)}"
        )
    return factors


def _summary(error: Tensor, zeros: Tensor | None, flow: Tensor, sizes: Tensor) -> Iterator[tuple[str, Any]]:
    """Statistics [regions, inputs] of the errors, but for counts that are 0. The errors' `sizes` are filled in."""
    largest = torch.abs(error, out=sizes).amax(2)
    if zeros is None and largest.amax() < math.inf:  # the usual case needs no masks, which are slow
        yield from {"max_error": largest, "max_finite_error": largest}.items()
        yield from {"error_sum": error.sum(2), "survivors": error.shape[2]}.items()
    else:
        survived = error.isfinite() if zeros is None else error.isfinite() & ~zeros
        yield "max_error", sizes.nan_to_num_(math.inf, math.inf).amax(2)
        yield "max_finite_error", sizes.where(survived, -math.inf).amax(2)
        yield "error_sum", error.where(survived, 0).sum(2)
        yield "survivors", survived.sum(2)
        yield "underflowed", (error == -math.inf).sum(2)
        yield "nan", error.isnan().sum(2)
        yield "spurious", (error == math.inf).sum(2)
        yield "rightly_zero", 0 if zeros is None else (zeros & (error == 0)).sum(2)
        error.nan_to_num_(-1, -1, -1)
    # To first order, a local error moves log p by its flow. A failed value counts as one nat.
    yield "contribution", error.mul_(flow).sum(2).abs()


def _medians(sizes: Tensor, skipped: Tensor) -> Tensor:
    """Each row's median without its `skipped` smallest numbers, or NaN if there are no others. It reorders the rows."""
    length = sizes.shape[1]
    if not sizes.is_cpu:
        sizes = sizes.sort(1).values
    elif skipped.any():  # NumPy sorts and selects several times as fast as torch
        sizes.numpy().sort(1)
    else:
        sizes.numpy().partition(length // 2, 1)
        return sizes[:, : (length + 1) // 2].amax(1) / 2 + sizes[:, length // 2] / 2
    middle = torch.stack([length + skipped - 1, length + skipped], 1) // 2
    return (sizes.gather(1, middle.clamp_max(length - 1)) / 2).sum(1).where(skipped < length, math.nan)


def _count_subnormal(stored_parts: Sequence[Tensor], axes: int) -> Tensor | int:
    """For each place along the first `axes` axes, or 0 if there are none."""
    found: Tensor | int = 0
    for part in filter(Tensor.is_floating_point, stored_parts):
        limits, sizes = limits_held(part), part.abs()
        if type(part) is not Tensor:
            # An emulated format may reach below float64, so compare logarithms, with a margin for their own rounding.
            small = sizes.double().log() < limits.log_smallest_normal - 1e-9
        elif sizes.amin() >= limits.smallest_normal:
            continue
        else:
            small = sizes < limits.smallest_normal
        found = found + (small & (sizes != 0)).reshape(*part.shape[:axes], -1).sum(-1)
    return found
