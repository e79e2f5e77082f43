"""How wrong one scheme in one format is on some rows, in the measures of `fewest_bits`."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic import wide
from pcnum.arithmetic.completion import most_probable
from pcnum.arithmetic.emulated import EmulatedEvaluator
from pcnum.arithmetic.emulation import CARRIER
from pcnum.arithmetic.formats import Float, Format
from pcnum.arithmetic.ladder import row_blocks
from pcnum.arithmetic.precision import Precision, strict
from pcnum.arithmetic.queries import log_likelihood, weighted_heads
from pcnum.arithmetic.schemes import ExponentOverflow, Scheme
from pcnum.arithmetic.values import parts
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.referee.bounds import error_bound
from pcnum.referee.families import Needs

MEASURES = {
    "largest": "the largest error in nats",
    "median": "the median error in nats",
    "bound": "the bound on the error in nats",
    "classes": "the share of changed classes",
    "completions": "the share of changed completions",
}
_WATCHED_ROWS = 4  # of the likeliest and of the least likely, on which a scheme shows its needs


@dataclass(frozen=True, repr=False)
class _Watch(Float):
    """A format that rounds nothing, and notes the sign and the exponent of the largest finite result."""

    seen: dict[str, Any] = field(default_factory=lambda: {"signed": False, "top": 1}, compare=False)

    def rounded(self, values: Tensor, generator: torch.Generator | None = None, how: str = "") -> Tensor:
        numbers = wide.pair(values)
        finite = numbers.real.isfinite() & (numbers.real != 0)
        if finite.any():
            self.seen["top"] = max(self.seen["top"], int(numbers.imag[finite].max()))
        self.seen["signed"] |= bool((numbers.real < 0).any())
        return values


class Judge:
    """The truth is the default arithmetic in float64."""

    def __init__(self, circuit: Circuit, evidence: Evidence, measure: str) -> None:
        self.circuit, self.evidence, self.measure = circuit, evidence, measure
        self.counts_changes = measure in ("classes", "completions")
        if measure == "classes" and circuit.heads == 1:
            raise ValueError("the measure 'classes' needs a classifier, and this circuit's root has one output")
        if measure == "completions" and (evidence.observed is None or evidence.observed.all()):
            raise ValueError("the measure 'completions' needs missing values; give `observed`, or a table with gaps")
        every = np.arange(len(evidence))
        self.log_p = log_likelihood(circuit, dtype=torch.float64, **self._inputs(every)).view(len(every), -1)
        self.tables = [table.weights() for table in circuit.tables]
        if measure == "classes":
            self.answers = weighted_heads(
                circuit, evidence, torch.zeros_like(self.log_p[0]), None, torch.float64
            ).argmax(1)
        if measure == "completions":
            self.answers = most_probable(circuit, **self._inputs(every))

    def _inputs(self, rows: np.ndarray) -> dict[str, Any]:
        return {
            "x": self.evidence.x[rows],
            "observed": None if self.evidence.observed is None else self.evidence.observed[rows],
        }

    def error(self, scheme: Scheme, format: Format, rows: np.ndarray) -> float:
        try:
            if self.measure == "bound":
                return float(error_bound(self.circuit, scheme=scheme, dtype=format, **self._inputs(rows)).max())
            if self.measure == "completions":
                found = most_probable(self.circuit, scheme=scheme, dtype=format, **self._inputs(rows))
                return float((found != self.answers[rows]).flatten(1).any(1).double().mean())
            evaluator = EmulatedEvaluator(self.circuit, scheme, Precision(format), self.tables)
            with strict(self.circuit.device):
                found = torch.cat(
                    [evaluator.root(self.evidence.codes(some)) for some in row_blocks(rows, evaluator.block)]
                )
        except ExponentOverflow:
            return math.inf
        if self.measure == "classes":  # a row whose heads are all lost has no class
            return float(((found.argmax(1) != self.answers[rows]) | ~found.amax(1).isfinite()).double().mean())
        found, truth = found.cpu(), self.log_p[rows].cpu()
        errors = torch.where(found == truth, 0, found - truth).abs().nan_to_num(math.inf, math.inf).numpy()
        return float(errors.max() if self.measure == "largest" else np.median(errors.max(1)))

    def needs(self, scheme: Scheme, rows: np.ndarray) -> Needs:
        """Watch the scheme at work, in a format that is wide enough for anything."""
        sizes = self.log_p[rows].nan_to_num(neginf=0).amin(1).cpu().numpy()
        rows = np.unique(rows[np.argsort(sizes)][[*range(min(len(rows), _WATCHED_ROWS)), -1]])
        watch = _Watch(30, 52)
        evaluator = EmulatedEvaluator(self.circuit, scheme, Precision(watch), self.tables)
        try:
            with strict(self.circuit.device):
                layers = [parts(value) for value in evaluator.values(self.evidence.codes(rows))]
        except ExponentOverflow:
            return Needs(True, 1, 0, 1, 0, 0, 0)
        counts, bottom = np.zeros((2, 2), int), -16.0
        widest = max(layers, key=lambda value: value[0].shape[2])
        for number, part in enumerate(widest):
            is_shared = int(part.ndim < 3 or part.shape[2] < widest[0].shape[2])
            if part.dtype == CARRIER:
                counts[is_shared, 0] += 1
            else:
                spread = max(value[number].max() for value in layers) - min(value[number].min() for value in layers)
                counts[is_shared, 1] += max(1, int(spread).bit_length())
        root = layers[-1][0].abs().double().log2()
        if root.isfinite().any():
            bottom += min(0, float(root[root.isfinite()].min()))
        return Needs(watch.seen["signed"], watch.seen["top"], bottom, *counts.ravel().tolist())
