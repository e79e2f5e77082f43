"""Which precision is enough: the fastest scheme and dtype that stay within a tolerance on some data."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import DTYPES, as_dtype, dtype_name
from pcnum.arithmetic.queries import log_likelihood
from pcnum.arithmetic.schemes import SCHEMES, ExponentOverflow, PowerOfTwo, Scheme, check_scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import positive_number, whole_number
from pcnum.referee.bounds import error_bound
from pcnum.referee.probe import listed
from pcnum.referee.timing import conditions, quartiles, race, timed
from pcnum.reference.truth import Truth, true_log_likelihood

_CHEAP = 10**7  # operations, which the certified reference does in about a second
_CONTENDER = 3  # times the best first time; a slower one is not timed again


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """What `choose_precision` found. It is false if nothing met the tolerance.

    Args:
        scheme, dtype: The fastest pair within the tolerance, or None for both.
        tolerance: In nats.
        table: Every pair's errors and time, the best first.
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
    x, observed = evidence.x, evidence.observed
    calls = [partial(log_likelihood, circuit, scheme=scheme, dtype=dtype) for scheme, dtype in plan]
    rows, seconds = [], {}
    for number, ((scheme, dtype), call) in enumerate(zip(plan, calls, strict=True)):
        try:
            call(x[:1], observed=None if observed is None else observed[:1])  # which compiles any kernels
            elapsed, log_p = timed(circuit.device, partial(call, observed=observed), x)
            errors = np.abs(truth.error_of(log_p.view(len(x), -1).cpu().numpy()))
        except ExponentOverflow:  # the scheme cannot hold an input at all
            elapsed, errors = math.nan, np.array([math.inf])
        errors, seconds[number] = np.nan_to_num(errors, nan=math.inf, posinf=math.inf), [elapsed]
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
    seconds |= race(circuit.device, {n: partial(calls[n], observed=observed) for n in contenders}, [[x]] * repeats)[0]
    times = pd.DataFrame(map(quartiles, seconds.values())).drop(columns="unit").rename(columns={"value": "ms"})
    table = pd.DataFrame(rows).join(times).sort_values(["meets", "ms"], ascending=[False, True])
    table = table.assign(inputs=len(x), reference=reference, reference_error=doubt, hardware=conditions(circuit.device))
    chosen = plan[table.index[0]] if first else (None, None)
    return Choice(chosen[0], chosen[1], tolerance, table.reset_index(drop=True))


def _truth(circuit: Circuit, x: Any, observed: Any, rows: int, tolerance: float) -> tuple[Truth, float, str]:
    """On much data, float64 stands in for the reference if its proven bound is far below the tolerance."""
    if rows * sum(layer.logits.numel() for layer in circuit.layers) > _CHEAP:
        with suppress(ExponentOverflow):
            doubt = float(error_bound(circuit, x, PowerOfTwo(), dtype=torch.float64, observed=observed).max())
            if doubt <= tolerance / 1000:
                log_p = log_likelihood(circuit, x, PowerOfTwo(), torch.float64, observed)
                high = log_p.view(rows, -1).cpu().numpy()
                return Truth(high, np.zeros_like(high)), doubt, "PowerOfTwo in float64"
    return true_log_likelihood(circuit, x, observed), 0.0, "flint"
