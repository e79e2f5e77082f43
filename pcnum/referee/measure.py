"""The truth for a set of inputs, and the raw measurements of one scheme in one dtype against it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pcnum.arithmetic.emulation import carrier, in_format, stored
from pcnum.arithmetic.plain import Evaluator, block_size, walk_from_weights
from pcnum.arithmetic.precision import Dtype, limits_held, round_to
from pcnum.arithmetic.schemes import EdgeLogSumExp, Exact, Scheme
from pcnum.arithmetic.walk import Value, apply_layer, map_parts, parts
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import require_memory, warn
from pcnum.referee.bounds import bound_for
from pcnum.reference.inputs import input_blocks, values_per_input
from pcnum.reference.truth import Truth, true_flows, true_layers

_BYTES_PER_VALUE, _BYTES_PER_WEIGHT = 80, 72  # at the peak, with one scheme's own share
_LARGEST_LOG = 1e16  # true gradients come from differences of logarithms, of which few decimals are then left
_COPIES = 8  # a block's values are held several times over, as errors and as intervals

Readings = dict[str, np.ndarray]
"""One layer's measurements, each [regions, inputs] or, for a whole layer, [1, inputs]."""


@dataclass(frozen=True)
class TrueLayer:
    """Arrays [regions, inputs, components]. `flow` is the derivative of log p in the logarithm of each value."""

    high: np.ndarray
    low: np.ndarray
    fraction: np.ndarray
    exponent: np.ndarray
    flow: np.ndarray

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*(array[:, rows] for array in vars(self).values()))

    @property
    def log_p(self) -> Truth:
        return Truth(self.high, self.low)

    def exact(self, device: torch.device) -> Exact:
        return Exact(*(torch.from_numpy(array).to(device) for array in (self.fraction, self.exponent, self.high)))


@dataclass(frozen=True)
class GroundTruth:
    """For each layer: its true values, and its float64 weights and their expected counts, shaped like the logits."""

    layers: list[TrueLayer]
    weights: list[torch.Tensor]
    counts: list[torch.Tensor]


def run_reference(circuit: Circuit, x: np.ndarray, reference: str, bits: int, progress: bool) -> GroundTruth:
    """Run the reference once, on what `read_inputs` gives. Every scheme and dtype reads the result."""
    size = _BYTES_PER_VALUE * len(x) * values_per_input(circuit)
    size += _BYTES_PER_WEIGHT * sum(table.logits.numel() for table in circuit.tables)
    require_memory(size, f"probing {len(x):,} inputs")
    arrays = circuit.to_arrays()
    weights = [table.weights().detach() for table in circuit.tables]
    counts, blocks = [np.zeros(weights[0].shape).mT, *(np.zeros(table.mT.shape) for table in weights[1:])], []
    of_leaves: Any = [row.numpy().T for row in circuit.leaves.rows(torch.from_numpy(counts[0].mT))]  # views
    with tqdm(total=len(x), desc=reference, unit="input", disable=not progress) as bar:
        for block in input_blocks(circuit, x, bits):
            truths = true_layers(arrays, block, reference, bits)
            flows = true_flows(arrays, block, truths, [of_leaves, *counts[1:]])
            blocks.append([(t.high, t.low, *t.binary(), flow) for t, flow in zip(truths, flows, strict=True)])
            bar.update(len(block))
    layers = [
        TrueLayer(*(np.concatenate(pieces, 1) for pieces in zip(*layer, strict=True)))
        for layer in zip(*blocks, strict=True)
    ]
    return GroundTruth(layers, weights, [torch.from_numpy(table).mT for table in counts])


@dataclass(frozen=True)
class Comparison:
    """One scheme in one dtype, beside the truth."""

    circuit: Circuit
    evidence: Evidence
    truth: GroundTruth
    scheme: Scheme
    dtype: Dtype
    evaluator: Evaluator

    def readings(self) -> list[Readings]:
        layers: list[dict[str, list[np.ndarray]]] = [defaultdict(list) for _ in self.truth.layers]
        widest = self.scheme if _encodes(self.scheme) else EdgeLogSumExp()
        size = min(self.evaluator.block, max(1, block_size(self.circuit, widest) // _COPIES))
        for rows in self.evidence.slices(size):
            for layer, block in zip(layers, self._block(rows), strict=True):
                for name, array in block.items():
                    layer[name].append(array)
        return [{name: np.concatenate(arrays, 1) for name, arrays in layer.items()} for layer in layers]

    def gradient_errors(self) -> list[float]:
        """For each layer, Σ |error| / Σ |truth| over the derivatives of Σ log p in the logarithms of its weights."""
        log_p = self.truth.layers[-1].high
        if ((log_p < -_LARGEST_LOG) & (log_p > -math.inf)).any():
            warn(f"the probe has no true gradient where log p is below {-_LARGEST_LOG:.0e}, so gradient_error is NaN")
            return [math.nan] * len(self.truth.counts)
        ones = torch.ones(len(self.evidence), self.circuit.heads, dtype=torch.float64, device=self.circuit.device)
        blocks = ((self.evidence.codes(rows), ones[rows]) for rows in self.evidence.slices(self.evaluator.block))
        try:
            flows = self.evaluator.flows(blocks)
        except RuntimeError as failure:
            warn(f"{self.scheme.name} gives no gradient, so gradient_error is NaN: {failure}")
            return [math.nan] * len(self.truth.counts)
        errors = []
        for flow, true in zip(flows, self.truth.counts, strict=True):
            error = (flow.cpu() - true).abs_().sum()
            share = (error / true.abs().sum()).nan_to_num(math.inf, math.inf)
            errors.append(0.0 if error == 0 else float(share))
        return errors

    def small_weights(self) -> Iterator[tuple[int, int]]:
        """For each layer, how many positive weights are stored as if they were 0, and how many as subnormals."""
        for number, table in enumerate(self.truth.weights):
            if not number and not self.circuit.leaves.tabulated:  # their weights stay in float64
                yield 0, 0
                continue
            kept = parts(stored(self.scheme, table, self.dtype, number))[0]
            zero = parts(stored(self.scheme, table.new_zeros(1, 1, 1), self.dtype, number))[0]
            yield int(((kept == zero) & (table > 0)).sum()), int(_subnormal(kept).sum())

    def _block(self, rows: slice) -> Iterator[Readings]:
        codes, truths = self.evidence.codes(rows), [layer[rows] for layer in self.truth.layers]
        layers = zip(
            self.evaluator.values(codes), truths, self._local_errors(codes, truths), self._bounds(codes), strict=True
        )
        for number, (value, true, alone, bound) in enumerate(layers):
            log_p = self._read(value, true)
            error = true.log_p.error_of(log_p)
            local = error if alone is None else alone
            size, local_size = (np.nan_to_num(np.abs(e), nan=math.inf, posinf=math.inf) for e in (error, local))
            subnormal = torch.cat([_subnormal(part).reshape(*log_p.shape[:2], -1) for part in parts(value)], -1)
            possible = true.high > -math.inf
            survived, local_survived = np.isfinite(error) & possible, np.isfinite(local) & possible
            readings = {
                "max_error": size.max(-1),
                "max_finite_error": np.where(survived, size, -math.inf).max(-1),
                "median_error": _medians(size, possible),
                "error_sum": np.where(survived, error, 0).sum(-1),
                "survivors": survived.sum(-1),
                "max_local_error": local_size.max(-1),
                "max_finite_local_error": np.where(local_survived, local_size, -math.inf).max(-1),
                "median_local_error": _medians(local_size, possible),
                # To first order, a local error moves log p by its flow. A failed value counts as one nat.
                "contribution": np.abs((true.flow * np.where(np.isfinite(local), local, -1)).sum(-1)),
                "bound": bound,
                "underflowed": ((log_p == -math.inf) & possible).sum(-1),
                "subnormal": subnormal.sum(-1).cpu().numpy(),
                "nan": np.isnan(log_p).sum(-1),
                "spurious": ((log_p == math.inf) | ((log_p > -math.inf) & ~possible)).sum(-1),
            }
            if number == len(truths) - 1:
                readings["root_error"] = error[0].T
            yield readings

    def _read(self, value: Value, true: TrueLayer) -> np.ndarray:
        log_p = self.scheme.read(value)
        if log_p.shape != true.high.shape or log_p.dtype != torch.float64:
            raise ValueError(
                f"{self.scheme.name}.read must give float64 [regions, batch, components], "
                f"here {list(true.high.shape)}, not {log_p.dtype} {list(log_p.shape)}"
            )
        return log_p.cpu().numpy()

    def _local_errors(self, codes: Tensor, truths: Sequence[TrueLayer]) -> Iterator[np.ndarray | None]:
        """Each layer's error when it is fed correctly rounded inputs. The leaves have none to be fed."""
        yield None
        if _encodes(self.scheme):
            fed = []
            for number, true in enumerate(truths):
                with in_format(self.dtype, number):
                    fed.append(self.scheme.encode(true.exact(self.circuit.device), carrier(self.dtype)))
            targets = [true.log_p for true in truths[1:]]
        else:
            fed, targets = self._own_values(codes)
        for number, target in enumerate(targets, start=1):
            yield target.error_of(self._read(self.evaluator.layer(number, fed), truths[number]))

    def _own_values(self, codes: Tensor) -> tuple[list[Value], list[Truth]]:
        """The scheme's float64 values, rounded, and what each layer should make of them, faulty as they may be."""
        wide = list(walk_from_weights(self.circuit, self.scheme, torch.float64, self.truth.weights, codes))
        logs, targets = [self.scheme.read(value) for value in wide], []
        for layer, weights in zip(self.circuit.layers, self.truth.weights[1:], strict=True):
            targets.append(Truth.of(apply_layer(EdgeLogSumExp(), layer, weights.log(), logs).cpu().numpy()))
        rounded, dtype = [], carrier(self.dtype)
        for number, value in enumerate(wide):
            with in_format(self.dtype, number):
                rounded.append(
                    map_parts(lambda part: round_to(part, dtype) if part.is_floating_point() else part, value)
                )
        return rounded, targets

    def _bounds(self, codes: Tensor) -> Iterator[np.ndarray]:
        bound = bound_for(self.scheme, self.dtype, self.circuit)
        if bound is None:
            return (np.full((len(table), len(codes)), math.nan) for table in self.truth.weights)
        intervals = walk_from_weights(self.circuit, bound, torch.float64, self.truth.weights, codes)
        return (bound.read(interval).amax(-1).cpu().numpy() for interval in intervals)


def _encodes(scheme: Scheme) -> bool:
    """An `encode` inherited from above the scheme's `read` belongs to another form of value."""
    nearest = next(vars(kind) for kind in type(scheme).__mro__ if "encode" in vars(kind) or "read" in vars(kind))
    return "encode" in nearest


def _medians(sizes: np.ndarray, possible: np.ndarray) -> np.ndarray:
    """Each input's median [1, inputs], without the true zeros that are computed as such. NaN if there are no others."""
    counted, inputs = possible | (sizes > 0), np.arange(sizes.shape[1])
    ordered = np.sort(np.where(counted, sizes, math.nan).swapaxes(0, 1).reshape(len(inputs), -1))  # NaN comes last
    count = counted.sum((0, 2))
    return (ordered[inputs, (count - 1) // 2] / 2 + ordered[inputs, count // 2] / 2)[None]


def _subnormal(values: Tensor) -> Tensor:
    if not values.is_floating_point():
        return torch.zeros_like(values, dtype=torch.bool)
    limits, sizes = limits_held(values), values.abs()
    if type(values) is Tensor:
        return (sizes != 0) & (sizes < limits.smallest_normal)
    # An emulated format may reach below float64, so compare logarithms, with a margin for their own rounding.
    return (sizes != 0) & (sizes.double().log() < limits.log_smallest_normal - 1e-9)
