"""One scheme in one dtype against the standard: raw measurements for each layer."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.plain import Evaluator, block_size, stored_walk
from pcnum.arithmetic.precision import round_to
from pcnum.arithmetic.schemes import Scheme, Value
from pcnum.arithmetic.walk import map_parts, parts
from pcnum.model.circuit import Circuit
from pcnum.model.evidence import Evidence
from pcnum.probing.bounds import bound_for
from pcnum.probing.standard import Standard, TrueLayer

Readings = dict[str, np.ndarray]
"""One layer's measurements, each [regions, inputs] or, for a whole layer, [1, inputs]."""

_COPIES = 8  # a block's values are held several times over, as errors and as intervals


@dataclass(frozen=True)
class Trial:
    circuit: Circuit
    evidence: Evidence
    standard: Standard
    scheme: Scheme
    dtype: torch.dtype
    evaluator: Evaluator

    def readings(self) -> list[Readings]:
        layers: list[dict[str, list[np.ndarray]]] = [defaultdict(list) for _ in self.standard.layers]
        size = min(self.evaluator.block, max(1, block_size(self.circuit, self.scheme) // _COPIES))
        for rows in self.evidence.slices(size):
            for layer, block in zip(layers, self._block(rows), strict=True):
                for name, array in block.items():
                    layer[name].append(array)
        return [{name: np.concatenate(arrays, 1) for name, arrays in layer.items()} for layer in layers]

    def gradient_errors(self) -> list[float]:
        """For each layer, Σ |error| / Σ |truth| over the derivatives of Σ log p in the logarithms of its weights."""
        ones = torch.ones(len(self.evidence), self.circuit.heads, dtype=torch.float64, device=self.circuit.device)
        flows = self.evaluator.flows(
            (self.evidence.codes(r), ones[r]) for r in self.evidence.slices(self.evaluator.block)
        )
        errors = []
        for flow, true in zip(flows, self.standard.counts, strict=True):
            error = (flow.cpu() - true).abs_().sum()
            errors.append(float((error / true.sum()).nan_to_num(math.inf, math.inf)) if error != 0 else 0.0)
        return errors

    def small_weights(self) -> Iterator[tuple[int, int]]:
        """For each layer, how many positive weights are stored as if they were 0, and how many as subnormals."""
        for table in self.standard.weights:
            stored, zero = (self.scheme.store(t, self.dtype) for t in (table, table.new_zeros(())))
            yield int(((stored == zero) & (table > 0)).sum()), int(_subnormal(stored).sum())

    def _block(self, rows: slice) -> Iterator[Readings]:
        codes, truths = self.evidence.codes(rows), [layer[rows] for layer in self.standard.layers]
        rounded, bounds = self._rounded_truth(codes, truths), self._bounds(codes)
        for number, (value, true, bound) in enumerate(zip(self.evaluator.values(codes), truths, bounds, strict=False)):
            log_p = self._read(value, true)
            error = true.truth.error_of(log_p)
            local = true.truth.error_of(self._read(self.evaluator.layer(number, rounded), true)) if number else error
            size, local_size = (np.nan_to_num(np.abs(e), nan=math.inf, posinf=math.inf) for e in (error, local))
            subnormal = torch.cat([_subnormal(part).reshape(*log_p.shape[:2], -1) for part in parts(value)], -1)
            survived, possible = np.isfinite(error), true.high > -math.inf
            yield {
                "max_error": size.max(-1),
                "max_finite_error": np.where(survived, size, -math.inf).max(-1),
                "median_error": np.median(size, (0, 2))[None],
                "error_sum": np.where(survived, error, 0).sum(-1),
                "survivors": survived.sum(-1),
                "max_local_error": local_size.max(-1),
                "median_local_error": np.median(local_size, (0, 2))[None],
                "contribution": np.abs((true.flow * np.where(np.isfinite(local), local, -1)).sum(-1)),
                "bound": bound,
                "underflowed": ((log_p == -math.inf) & possible).sum(-1),
                "subnormal": subnormal.sum(-1).cpu().numpy(),
                "nan": np.isnan(log_p).sum(-1),
                "spurious": ((log_p == math.inf) | ((log_p > -math.inf) & ~possible)).sum(-1),
            } | ({"root_error": error[0].T} if number == len(truths) - 1 else {})

    def _read(self, value: Value, true: TrueLayer) -> np.ndarray:
        log_p = self.scheme.read(value)
        if log_p.shape != true.high.shape or log_p.dtype != torch.float64:
            raise ValueError(
                f"{self.scheme.name}.read must give float64 [regions, batch, components], "
                f"here {list(true.high.shape)}, not {log_p.dtype} {list(log_p.shape)}"
            )
        return log_p.cpu().numpy()

    def _rounded_truth(self, codes: Tensor, truths: Sequence[TrueLayer]) -> list[Value]:
        """Every layer's true values in the scheme's own form. Without `encode`, its float64 values stand in."""
        encoded = [self.scheme.encode(true.exact(self.circuit.device), self.dtype) for true in truths]
        if encoded[0] is not None:
            return encoded
        stored = [self.scheme.store(table, torch.float64) for table in self.standard.weights]
        wide = stored_walk(self.circuit, self.scheme, stored, codes)
        return [map_parts(lambda p: round_to(p, self.dtype) if p.is_floating_point() else p, value) for value in wide]

    def _bounds(self, codes: Tensor) -> Iterator[np.ndarray]:
        bound = bound_for(self.scheme, self.dtype)
        if bound is None:
            return (np.full((len(table), len(codes)), math.nan) for table in self.standard.weights)
        intervals = stored_walk(self.circuit, bound, self.standard.weights, codes)
        return (bound.read(interval).amax(-1).cpu().numpy() for interval in intervals)


def _subnormal(values: Tensor) -> Tensor:
    if not values.is_floating_point():
        return torch.zeros_like(values, dtype=torch.bool)
    return (values != 0) & (values.abs() < torch.finfo(values.dtype).tiny)
