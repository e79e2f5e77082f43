"""`audit`: hold anyone's implementation against the reference."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcnum.arithmetic.precision import as_dtype, unit_roundoff
from pcnum.auditing.hearing import Case, Grade, Hearing
from pcnum.auditing.report import Report, Worst
from pcnum.evidence import Evidence
from pcnum.limits import MAX_SEED, whole_number
from pcnum.model.circuit import Circuit
from pcnum.probing.probe import listed


def audit(
    candidate: Callable[..., Any],
    circuit: Circuit,
    x: Any,
    *,
    dtypes: Iterable[torch.dtype] = (torch.float32, torch.float64),
    observed: Any = None,
    seed: int = 0,
) -> Report:
    """Tell rounding from a bug in `candidate(x, dtype)`, which returns the circuit's log-likelihoods in nats.

    It is run on `x` and on inputs of the audit's own, as NumPy arrays if `x` is one and else as CPU tensors. With
    `observed`, or missing cells, it is called as `candidate(x, dtype, observed)`. See docs/audit.md.
    """
    from pcnum.auditing.checks import run_checks  # which imports SciPy

    if not callable(candidate):
        raise ValueError(f"the candidate must be a function (x, dtype) -> log-likelihoods, not {candidate!r}")
    evidence, seed = Evidence(circuit, x, observed), whole_number("seed", seed, 0, MAX_SEED)
    evidence.require_inputs()
    formats = sorted(set(map(as_dtype, listed(dtypes, "dtypes"))), key=unit_roundoff)
    if formats[0].itemsize < 4:
        raise ValueError(
            "dtypes must include float32 or float64, since the bounds in 16 bits are too wide to tell a bug"
        )
    circuit.check_parameters()
    with torch.no_grad():
        hearing = Hearing(candidate, circuit, evidence, formats, seed, not isinstance(x, np.ndarray))
        checks = run_checks(hearing)
    extra = len(hearing.x) - hearing.given
    added = f"all {extra:,} states" if hearing.every_state else f"{extra:,} of its own"
    scope = (
        f"{hearing.given:,} inputs of yours and {added}, in {' and '.join(case.name for case in hearing.cases)}. "
        f"The certified reference judged the first and the most doubtful, {len(hearing.rows):,} in all."
    )
    return Report(checks, _worst(hearing), pd.concat(map(_errors, hearing.cases), ignore_index=True), scope)


def _worst(hearing: Hearing) -> Worst:
    case = next((case for case in hearing.cases if case.failed.any()), hearing.cases[-1])
    place = case.worst(case.failed if case.failed.any() else case.grade == Grade.ROUNDING)
    row = int(hearing.rows[place[0]])
    return Worst(
        row if row < hearing.given else None, hearing.x[row].copy(), hearing.observed[row].copy(), case.name, place[1],
        float(case.value[place]), float(case.truth[place]), case.describe(place),
    )  # fmt: skip


def _errors(case: Case) -> pd.DataFrame:
    rows, heads = np.indices(case.value.shape).reshape(2, -1)
    numbers = {name: getattr(case, name).ravel() for name in ("value", "truth", "error", "tolerance")}
    names = [case.hearing.name(row) for row in case.hearing.rows[rows]]
    grades = [Grade(grade).name.lower() for grade in case.grade.ravel()]
    return pd.DataFrame({"input": names, "head": heads, "dtype": case.name, **numbers, "grade": grades})
