"""Which precision is enough: one search for the schemes and formats within a tolerance, and the fastest of them.

`narrowest` asks the same search for the one with the fewest bits.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.completion import most_probable
from pcnum.arithmetic.emulation import EmulatedEvaluator
from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import DTYPES, Precision, as_dtype, dtype_name, strict
from pcnum.arithmetic.queries import log_likelihood, weighted_heads
from pcnum.arithmetic.schemes import SCHEMES, ExponentOverflow, PowerOfTwo, Scheme, check_scheme
from pcnum.arithmetic.trusted import row_blocks
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import positive_number, whole_number
from pcnum.referee.bounds import error_bound, require_bound
from pcnum.referee.probe import listed
from pcnum.referee.ranges import extremes_of
from pcnum.referee.timing import conditions, quartiles, race, timed
from pcnum.reference.truth import Truth, true_log_likelihood

MEASURES = {
    "largest": "the largest error in nats",
    "median": "the median error in nats",
    "bound": "the bound on the error in nats",
    "classes": "the share of changed classes",
    "completions": "the share of changed completions",
}
_ALL = slice(None)
_CHEAP = 10**7  # operations, which the certified reference does in about a second
_CONTENDER = 3  # times the best first time; a slower one is not timed again


@dataclass(eq=False)
class Candidate:
    """A scheme in a format. `errors` has the measure on each stage that it has met, and the rest is of the last one."""

    scheme: Scheme
    dtype: Any
    bits: int = 0
    errors: list[float] = field(default_factory=list)
    median: float = math.inf
    seconds: float = math.nan


@dataclass(eq=False)
class Search:
    """Holds candidates to a tolerance in one of the `MEASURES`, on each of the `stages` of rows in turn.

    Without evidence, it takes the bound for every input.
    """

    circuit: Circuit
    evidence: Any
    truth: Any
    stages: Sequence[Any]
    tolerance: float
    measure: str = "largest"

    def __post_init__(self) -> None:
        circuit, evidence = self.circuit, self.evidence
        if evidence is None:
            self.extremes = extremes_of(circuit)
        if self.measure == "classes":
            if circuit.heads == 1:
                raise ValueError("the measure 'classes' needs a classifier, and this circuit's root has one output")
            no_prior = torch.zeros(circuit.heads, dtype=torch.float64, device=circuit.device)
            self.answers = weighted_heads(circuit, evidence, no_prior, None, torch.float64).argmax(1)
        if self.measure == "completions":
            if evidence.observed is None or evidence.observed.all():
                raise ValueError("the measure 'completions' needs missing values: `observed`, or a table with gaps")
            self.answers = most_probable(circuit, **self._inputs(_ALL))

    @cached_property
    def weights(self) -> list[Tensor]:
        """Made once, since a search emulates hundreds of formats on a few rows each."""
        return [table.weights() for table in self.circuit.tables]

    def passing(self, ladders: Iterable[Iterable[Candidate]]) -> Iterator[Candidate]:
        """The candidates that pass every stage, the narrowest first. Each ladder rises in bits, a step at a time."""
        for candidate in heapq.merge(*ladders, key=lambda candidate: (candidate.bits, self.test(candidate, 0))):
            if all(self.test(candidate, stage) <= self.tolerance for stage in range(len(self.stages))):
                yield candidate

    def test(self, candidate: Candidate, stage: int) -> float:
        for number in range(len(candidate.errors), stage + 1):
            if number and np.array_equal(self.stages[number], self.stages[number - 1]):
                candidate.errors.append(candidate.errors[-1])
                continue
            try:
                candidate.errors.append(self._error(self.stages[number], candidate) if candidate.dtype else math.inf)
            except ExponentOverflow:  # the scheme cannot hold an input at all
                candidate.errors.append(math.inf)
        return candidate.errors[stage]

    def log_p(self, rows: Any, candidate: Candidate) -> Tensor:
        """[rows, heads]. An emulated format has exact sums."""
        if isinstance(candidate.dtype, torch.dtype):
            found = log_likelihood(self.circuit, scheme=candidate.scheme, dtype=candidate.dtype, **self._inputs(rows))
            return found.view(-1, self.circuit.heads)
        evaluator = EmulatedEvaluator(self.circuit, candidate.scheme, Precision(candidate.dtype), self.weights)
        with strict(self.circuit.device):
            return torch.cat([evaluator.root(self.evidence.codes(some)) for some in row_blocks(rows, evaluator.block)])

    def _inputs(self, rows: Any) -> dict[str, Any]:
        observed = self.evidence.observed
        return {"x": self.evidence.x[rows], "observed": None if observed is None else observed[rows]}

    def _error(self, rows: Any, candidate: Candidate) -> float:
        circuit, scheme, dtype = self.circuit, candidate.scheme, candidate.dtype
        if self.evidence is None:
            return float(require_bound(scheme, Precision(dtype), circuit).everywhere(circuit, self.extremes))
        if self.measure == "bound":
            return float(error_bound(circuit, scheme=scheme, dtype=dtype, **self._inputs(rows)).max())
        if self.measure == "completions":
            found = most_probable(circuit, scheme=scheme, dtype=dtype, **self._inputs(rows))
            return float((found != self.answers[rows]).flatten(1).any(1).double().mean())
        if isinstance(dtype, torch.dtype):
            self.log_p(slice(1), candidate)  # which compiles any kernels before the clock starts
        candidate.seconds, found = timed(circuit.device, self.log_p, rows, candidate)
        if self.measure == "classes":  # a row whose heads are all lost has no class
            return float(((found.argmax(1) != self.answers[rows]) | ~found.amax(1).isfinite()).double().mean())
        errors = self.truth[rows].distance(found.cpu().numpy())
        candidate.median = float(np.median(errors))
        return float(errors.max() if self.measure == "largest" else np.median(errors.max(1)))


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """What `choose_precision` found. It is false if nothing met the tolerance.

    Args:
        scheme, dtype: The fastest pair within the tolerance, or None for both.
        tolerance: In nats.
        table: Every pair's `max_error`, `median_error` and time in `ms`, the best first. Where the quartiles `q1` and
            `q3` of two pairs overlap, their order may change from run to run. The `reference` is the certified one. On
            much data float64 stands in, if its bound, `reference_error`, is at most a thousandth of the tolerance.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> choice = pcnum.choose_precision(circuit, [[1]], 0.01, schemes=[pcnum.Linear()], dtypes=[torch.float16])
        >>> bool(choice), choice.scheme
        (False, None)
    """

    scheme: Scheme | None
    dtype: Any
    tolerance: float
    table: pd.DataFrame

    def __bool__(self) -> bool:
        return self.scheme is not None

    @property
    def verdict(self) -> str:
        best = self.table.iloc[0] if self else self.table.iloc[self.table["max_error"].argmin()]
        name = f"{best['scheme']} in {best['dtype']}"
        within = f"within {self.tolerance:g} nats on {best['inputs']:,} inputs"
        if best["max_error"] == math.inf:
            return f"None is {within}: each loses some to underflow."
        if not self:
            return f"None is {within}. The nearest is {name}, at {best['max_error']:.2g}."
        found = f"{best['ms']:.3g} ms, and at most {best['max_error']:.2g} nats off"
        return f"{name} is the fastest {within}: {found}. That holds for those inputs alone."

    def __repr__(self) -> str:
        shown = self.table[["scheme", "dtype", "path", "meets", "max_error", "median_error", "ms", "q1", "q3"]]
        return f"{self.verdict}\n\n{shown.to_string(index=False, float_format='{:.3g}'.format)}"


@torch.no_grad()
def choose_precision(
    circuit: Circuit,
    x: Any,
    tolerance: float,
    *,
    schemes: Iterable[Scheme] = SCHEMES,
    dtypes: Iterable[torch.dtype] = DTYPES,
    observed: Any = None,
    device: str | torch.device | None = None,
    repeats: int = 5,
) -> Choice:
    """Evaluate all of `x` in each scheme and dtype, and choose the fastest that is always within `tolerance` nats.

    The times are this machine's, and the errors are this data's. `error_bound(circuit, None, ...)` speaks for all.

    Args:
        circuit, x: As in `log_likelihood`.
        tolerance: The largest error to accept, in nats.
        schemes, dtypes: Every scheme is tried in every dtype.
        observed, device: As in `log_likelihood`.
        repeats: How many times the quickest pairs are timed.
    Returns:
        A `Choice`.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> pcnum.choose_precision(circuit, [[1]], 0.01, schemes=[pcnum.Linear()], repeats=1).dtype
        torch.float64
    """
    evidence, tolerance = Evidence(circuit, x, observed), positive_number("tolerance", tolerance)
    evidence.require_inputs()
    pairs = product(map(check_scheme, listed(schemes, "schemes")), map(as_dtype, listed(dtypes, "dtypes")))
    plan, repeats, circuit = [Candidate(*pair) for pair in pairs], whole_number("repeats", repeats), circuit.on(device)
    truth, doubt, reference = _truth(circuit, x, observed, len(evidence), tolerance)
    search = Search(circuit, evidence, truth, [_ALL], tolerance - doubt)
    meeting = list(search.passing([candidate] for candidate in plan))
    slowest = _CONTENDER * min((candidate.seconds for candidate in meeting), default=0)
    calls = {found: partial(search.log_p, candidate=found) for found in meeting if found.seconds <= slowest}
    raced = race(circuit.device, calls, [[_ALL]] * repeats)[0]
    table = pd.DataFrame(
        {
            "scheme": found.scheme.name,
            "dtype": dtype_name(found.dtype),
            "path": choose_evaluator(circuit, found.scheme, found.dtype, "auto").path,
            "meets": found in meeting,
            "max_error": found.errors[0],
            "median_error": found.median,
            **quartiles(raced.get(found, [found.seconds])),
        }
        for found in plan
    )
    table = table.drop(columns="unit").rename(columns={"value": "ms"})
    table = table.assign(inputs=len(evidence), reference=reference, reference_error=doubt)
    table = table.assign(hardware=conditions(circuit.device)).sort_values(["meets", "ms"], ascending=[False, True])
    scheme, dtype = (plan[table.index[0]].scheme, plan[table.index[0]].dtype) if meeting else (None, None)
    return Choice(scheme, dtype, tolerance, table.reset_index(drop=True))


def _truth(circuit: Circuit, x: Any, observed: Any, rows: int, tolerance: float) -> tuple[Truth, float, str]:
    """On much data, float64 stands in for the reference if its proven bound is far below the tolerance."""
    if rows * sum(layer.logits.numel() for layer in circuit.layers) > _CHEAP:
        with suppress(ExponentOverflow):
            doubt = float(error_bound(circuit, x, PowerOfTwo(), dtype=torch.float64, observed=observed).max())
            if doubt <= tolerance / 1000:
                log_p = log_likelihood(circuit, x, PowerOfTwo(), torch.float64, observed)
                return Truth.of(log_p.view(rows, -1).cpu().numpy()), doubt, "PowerOfTwo in float64"
    return true_log_likelihood(circuit, x, observed), 0.0, "flint"
