"""The audit: rounding or a bug, in anyone's implementation.

In the order of an audit: `inputs` makes the inputs, and `candidate` runs on them. `grades` adds the truth and what can
explain each error, within `tolerance`. Without a circuit, `alone` does that. `checks` and `gradient` turn the grades
into findings, and `report` shows them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.precision import as_dtype, is_narrow, unit_roundoff
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MAX_SEED, whole_number
from pcnum.referee.audit.alone import CaseAlone, ResultsAlone
from pcnum.referee.audit.candidate import Calls, as_function
from pcnum.referee.audit.checks import checks_alone, checks_with_circuit
from pcnum.referee.audit.grades import BoundedCase, Case, Grade, Results
from pcnum.referee.audit.gradient import check_gradient, check_parameters
from pcnum.referee.audit.inputs import DRAW, GIVEN, HARD, MASKED, STATE
from pcnum.referee.audit.report import Finding, Report, Worst
from pcnum.referee.probe import listed
from pcnum.referee.tracing.report import Culprit

_TRACED = 8  # of the user's inputs, beside the worst


def audit(
    candidate: Callable[..., Any],
    circuit: Circuit | None,
    x: Any,
    *,
    dtypes: Iterable[torch.dtype] = (torch.float32, torch.float64),
    observed: Any = None,
    seed: int = 0,
    parameters: Tensor | Iterable[Tensor] | None = None,
    categories: int | Sequence[int] | None = None,
) -> Report:
    """Tell rounding from a bug in another implementation of a circuit.

    The candidate is run on `x`, on draws from the circuit and on hard inputs. It passes if every error is small
    and rounding can explain it. It fails if correct code cannot give its results, or if underflow spoils a row of `x`.
    Anything else is inconclusive. docs/audit.md describes the checks.

    Args:
        candidate: A function `(x, dtype)` that returns log-likelihoods in nats, as [batch] or [batch, heads]. It gets
            NumPy arrays if `x` is one, and otherwise CPU tensors. Or a module, which is copied to each dtype.
        circuit: The circuit that the candidate should compute, or None to check only what needs no second copy.
        x: Inputs that the candidate has to cope with: an array, a tensor, a data frame or a file.
        dtypes: The dtypes to ask the candidate for. One of them must be float32 or float64.
        observed: A mask that is False for marginalised variables. With it, or with missing cells in `x`, the call is
            `candidate(x, dtype, observed)`.
        seed: The seed of the inputs that the audit adds.
        parameters: float64 tensors that the candidate reads, in which its gradient is checked too. They are moved a
            little and restored exactly, and their `grad` is not touched.
        categories: Without a circuit, how many values each variable takes, or 0 if it is real. One may serve all.
    Returns:
        A `Report`, whose `outcome` is "passed", "failed" or "inconclusive".
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> def mine(x, dtype):
        ...     return torch.log(torch.tensor([0.25, 0.75], dtype=dtype)[x] + 1e-6)
        >>> pcnum.audit(mine, circuit, [[0], [1]]).outcome
        'failed'
    """
    candidate, seed = as_function(candidate), whole_number("seed", seed, 0, MAX_SEED)
    formats = sorted(set(map(as_dtype, listed(dtypes, "dtypes"))), key=unit_roundoff)
    if is_narrow(formats[0]):
        raise ValueError(
            "dtypes must include float32 or float64, since the bounds in 16 bits are too wide to tell a bug"
        )
    tensors = None if parameters is None else check_parameters(parameters)
    if circuit is None:
        with torch.no_grad(), np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            return _audit_alone(ResultsAlone(candidate, x, observed, categories, formats, seed), tensors, seed)
    if categories is not None:
        raise ValueError("categories is for an audit without a circuit; this circuit has its own")
    evidence = Evidence(circuit, x, observed)
    evidence.require_inputs()
    circuit.check_parameters()
    with torch.no_grad():
        results = Results(candidate, circuit, evidence, formats, seed, tensors=not isinstance(x, np.ndarray))
        return _audit_with_circuit(results, tensors, seed)


def _audit_alone(results: ResultsAlone, parameters: list[Tensor] | None, seed: int) -> Report:
    cases = [CaseAlone(results, dtype) for dtype in results.values]
    checks = [*checks_alone(cases), *_checks_of_calls(results, parameters, seed)]
    given = len(results.inputs.rows_of(GIVEN))
    scope = (
        f"{given:,} inputs of yours and {len(results.inputs) - given:,} of the audit's, "
        f"in {' and '.join(case.name for case in cases)}. "
        "Without a circuit, code that rightly computes another distribution passes."
    )
    report = Report(checks, _worst(cases[-1:])[0], _errors(cases[-1]), scope, has_circuit=False)
    return report if report.passed else _with_culprit(report, results.blamed)


def _audit_with_circuit(results: Results, parameters: list[Tensor] | None, seed: int) -> Report:
    cases = [BoundedCase(results, dtype) for dtype in results.values]
    checks = [*checks_with_circuit(cases), *_checks_of_calls(results, parameters, seed)]
    errors = pd.concat(map(_errors, cases), ignore_index=True)
    unjudged = {
        "probability 0 on both sides": int(results.impossible().sum()),
        "a large error that a bound could explain": int(np.any([case.unclear() for case in cases], axis=0).sum()),
    }
    worst, row = _worst(cases)
    report = Report(checks, worst, errors, _scope(cases, unjudged), unjudged=sum(unjudged.values()))
    if report.passed:
        return report
    rows = np.unique([row, *results.inputs.rows_of(GIVEN)[:_TRACED]])
    if [finding.check for finding in report.findings] == ["gradient"]:
        return _with_culprit(report, results.culprit(rows, torch.float64, backward=True))
    return _with_culprit(report, results.culprit(rows, as_dtype(worst.dtype)))


def _checks_of_calls(results: Calls, parameters: list[Tensor] | None, seed: int) -> list[Finding]:
    gradient = check_gradient(results, parameters, seed)
    if results.crash:
        return [Finding("exception", False, results.crash, "It does not take every valid input."), gradient]
    return [gradient]


def _with_culprit(report: Report, culprit: Culprit | None) -> Report:
    """Underflow only loses probability, so it never explains a result that is too high."""
    if culprit and culprit.symptom == "underflow" and report.worst.value > report.worst.truth:
        culprit = replace(culprit, symptom="subnormal")
    return replace(report, culprit=culprit)


def _scope(cases: list[BoundedCase], unjudged: dict[str, int]) -> str:
    results = cases[0].results
    phrases = {
        GIVEN: "{:,} inputs of yours" if len(results.inputs.rows_of(GIVEN)) > 1 else "Your input",
        DRAW: "{:,} draws from the circuit",
        STATE: "all {:,} states",
        HARD: "{:,} hard inputs",
        MASKED: "{:,} masked inputs",
    }
    counts = {kind: len(results.inputs.rows_of(kind)) for kind in phrases}
    tried = ", ".join(phrases[kind].format(count) for kind, count in counts.items() if count)
    reasons = " and ".join(f"{count:,} with {reason}" for reason, count in unjudged.items() if count)
    return (
        f"{tried}, in {' and '.join(case.name for case in cases)}. "
        f"The certified reference judged the first and the most doubtful, {len(results.rows):,} in all. "
        f"Inputs that could not be judged: {reasons or 'none'}."
    )


def _worst(cases: Sequence[Case]) -> tuple[Worst, int]:
    """The worst input of the gravest kind, and its row. It is in the widest dtype that has one, or the narrowest."""
    choices = [(case, case.graded(Grade.WRONG)) for case in cases]
    choices += [(case, case.failed) for case in cases]
    choices += [(case, case.doubtful) for case in cases]
    choices.append((cases[-1], cases[-1].graded(Grade.ROUNDING)))
    case, among = next((choice for choice in choices if choice[1].any()), choices[-1])
    row, head = place = case.worst(among)
    judged = case.results.judged
    worst = Worst(
        row=int(case.results.rows[row]) if judged.kind[row] == GIVEN else None,
        x=judged.x[row].copy(),
        observed=judged.observed[row].copy(),
        dtype=case.name,
        head=head,
        value=float(case.value[place]),
        truth=float(case.truth[place]),
        description=case.describe(place),
    )
    return worst, int(case.results.rows[row])


def _errors(case: Case) -> pd.DataFrame:
    rows, heads = np.indices(case.value.shape).reshape(2, -1)
    numbers = {name: getattr(case, name).ravel() for name in ("value", "truth", "error", "tolerance")}
    names = [case.input_name(row) for row in range(len(case.value))]
    grades = [Grade(grade).name.lower() for grade in case.grade.ravel()]
    return pd.DataFrame(
        {"input": [names[row] for row in rows], "head": heads, "dtype": case.name, **numbers, "grade": grades}
    )
