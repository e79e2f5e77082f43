"""Which precision is enough: a judge of any scheme in any format on some data, and the fastest pair that it passes.

`narrowest` asks the same judge for the pair with the fewest bits.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.completion import most_probable
from pcnum.arithmetic.emulation import EmulatedEvaluator
from pcnum.arithmetic.formats import Format
from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import DTYPES, Precision, as_dtype, dtype_name, strict
from pcnum.arithmetic.queries import log_likelihood, weighted_heads
from pcnum.arithmetic.schemes import SCHEMES, ExponentOverflow, PowerOfTwo, Scheme, check_scheme
from pcnum.arithmetic.trusted import row_blocks
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import positive_number, whole_number
from pcnum.referee.bounds import error_bound
from pcnum.referee.probe import listed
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


class Judge:
    """How wrong a scheme in a format is on some rows of the evidence, in one of the `MEASURES`."""

    def __init__(self, circuit: Circuit, evidence: Evidence, truth: Truth, measure: str = "largest") -> None:
        self.circuit, self.evidence, self.truth, self.measure = circuit, evidence, truth, measure
        self.counts_changes = measure in ("classes", "completions")
        if measure == "classes":
            if circuit.heads == 1:
                raise ValueError("the measure 'classes' needs a classifier, and this circuit's root has one output")
            no_prior = torch.zeros(circuit.heads, dtype=torch.float64, device=circuit.device)
            self.answers = weighted_heads(circuit, evidence, no_prior, None, torch.float64).argmax(1)
        if measure == "completions":
            if evidence.observed is None or evidence.observed.all():
                raise ValueError(
                    "the measure 'completions' needs missing values; give `observed`, or a table with gaps"
                )
            self.answers = most_probable(circuit, **self._inputs(_ALL))

    @cached_property
    def weights(self) -> list[Tensor]:
        """Made once, since a search emulates hundreds of formats on a few rows each."""
        return [table.weights() for table in self.circuit.tables]

    def _inputs(self, rows: Any) -> dict[str, Any]:
        observed = self.evidence.observed
        return {"x": self.evidence.x[rows], "observed": None if observed is None else observed[rows]}

    def log_p(self, rows: Any, scheme: Scheme, dtype: torch.dtype | Format) -> Tensor:
        """[rows, heads]. An emulated format has exact sums."""
        if isinstance(dtype, torch.dtype):
            found = log_likelihood(self.circuit, scheme=scheme, dtype=dtype, **self._inputs(rows))
            return found.view(-1, self.circuit.heads)
        evaluator = EmulatedEvaluator(self.circuit, scheme, Precision(dtype), self.weights)
        with strict(self.circuit.device):
            return torch.cat([evaluator.root(self.evidence.codes(some)) for some in row_blocks(rows, evaluator.block)])

    def run(self, rows: Any, scheme: Scheme, dtype: torch.dtype | Format) -> tuple[float, np.ndarray]:
        """The seconds that an evaluation takes, and the sizes of its errors."""
        try:
            seconds, log_p = timed(self.circuit.device, self.log_p, rows, scheme, dtype)
        except ExponentOverflow:  # the scheme cannot hold an input at all
            return math.nan, np.full((1, 1), math.inf)
        return seconds, self.truth[rows].distance(log_p.cpu().numpy())

    def error(self, rows: np.ndarray, scheme: Scheme, format: Format) -> float:
        if self.measure in ("largest", "median"):
            _, errors = self.run(rows, scheme, format)
            return float(errors.max() if self.measure == "largest" else np.median(errors.max(1)))
        try:
            if self.measure == "bound":
                return float(error_bound(self.circuit, scheme=scheme, dtype=format, **self._inputs(rows)).max())
            if self.measure == "completions":
                found = most_probable(self.circuit, scheme=scheme, dtype=format, **self._inputs(rows))
                changed = (found != self.answers[rows]).flatten(1).any(1)
            else:  # a row whose heads are all lost has no class
                found = self.log_p(rows, scheme, format)
                changed = (found.argmax(1) != self.answers[rows]) | ~found.amax(1).isfinite()
        except ExponentOverflow:
            return math.inf
        return float(changed.double().mean())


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
    dtype: torch.dtype | None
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
        return f"{name} is the fastest {within}: {best['ms']:.3g} ms, and at most {best['max_error']:.2g} nats off."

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

    The times are this machine's, and the errors are this data's. `error_bound` speaks for other inputs too.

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
    plan = list(product(map(check_scheme, listed(schemes, "schemes")), map(as_dtype, listed(dtypes, "dtypes"))))
    repeats, circuit = whole_number("repeats", repeats), circuit.on(device)
    truth, doubt, reference = _truth(circuit, x, observed, len(evidence), tolerance)
    judge, rows, seconds = Judge(circuit, evidence, truth), [], {}
    for number, (scheme, dtype) in enumerate(plan):
        judge.run(slice(1), scheme, dtype)  # which compiles any kernels
        elapsed, errors = judge.run(_ALL, scheme, dtype)
        seconds[number] = [elapsed]
        rows.append(
            {
                "scheme": scheme.name,
                "dtype": dtype_name(dtype),
                "path": choose_evaluator(circuit, scheme, dtype, "auto").path,
                "meets": errors.max() + doubt <= tolerance,
                "max_error": errors.max(),
                "median_error": np.median(errors),
            }
        )
    first = {number: seconds[number][0] for number, row in enumerate(rows) if row["meets"]}
    contenders = [number for number in first if first[number] <= _CONTENDER * min(first.values())]
    calls = {number: partial(judge.log_p, scheme=plan[number][0], dtype=plan[number][1]) for number in contenders}
    seconds |= race(circuit.device, calls, [[_ALL]] * repeats)[0]
    times = pd.DataFrame(map(quartiles, seconds.values())).drop(columns="unit").rename(columns={"value": "ms"})
    table = pd.DataFrame(rows).join(times).sort_values(["meets", "ms"], ascending=[False, True])
    table = table.assign(inputs=len(evidence), reference=reference, reference_error=doubt)
    table["hardware"] = conditions(circuit.device)
    chosen = plan[table.index[0]] if first else (None, None)
    return Choice(chosen[0], chosen[1], tolerance, table.reset_index(drop=True))


def _truth(circuit: Circuit, x: Any, observed: Any, rows: int, tolerance: float) -> tuple[Truth, float, str]:
    """On much data, float64 stands in for the reference if its proven bound is far below the tolerance."""
    if rows * sum(layer.logits.numel() for layer in circuit.layers) > _CHEAP:
        with suppress(ExponentOverflow):
            doubt = float(error_bound(circuit, x, PowerOfTwo(), dtype=torch.float64, observed=observed).max())
            if doubt <= tolerance / 1000:
                log_p = log_likelihood(circuit, x, PowerOfTwo(), torch.float64, observed)
                return Truth.of(log_p.view(rows, -1).cpu().numpy()), doubt, "PowerOfTwo in float64"
    return true_log_likelihood(circuit, x, observed), 0.0, "flint"
