"""The audit: rounding or a bug, in anyone's implementation.

In the order of an audit: `inputs` makes the inputs, and `candidate` runs on them. `grades` adds the truth and what can
explain each error, within `tolerance`. `checks` and `gradient` turn the grades into findings, and `report` shows them.
Without a circuit, `variables` makes the inputs, and `alone` grades and checks the results.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.precision import as_dtype, dtype_name, is_narrow, unit_roundoff
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import MAX_SEED, whole_number
from pcnum.referee.audit.alone import SUPPORT, CaseAlone, cases_alone, checks_alone
from pcnum.referee.audit.candidate import as_function, leaving_no_mark
from pcnum.referee.audit.checks import checks_with_circuit
from pcnum.referee.audit.grades import BoundedCase, Case, Grade, Results
from pcnum.referee.audit.gradient import check_gradient, check_parameters
from pcnum.referee.audit.inputs import GIVEN, STATE, inputs_for
from pcnum.referee.audit.report import Finding, Report, Worst
from pcnum.referee.audit.variables import Sum, Variables
from pcnum.referee.probe import listed
from pcnum.referee.tracing.report import Culprit

_TRACED = 8  # of the user's inputs, beside the worst
_SYMPTOMS = {"guard": "a clamp or an epsilon", "narrow": "a step in fewer bits", "cancellation": "a cancellation"}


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
    Anything else is inconclusive, as is an audit in which nothing bears on the total mass. docs/audit.md describes the
    checks. Modules, compiled functions and random states are left as they were.

    Args:
        candidate: A function `(x, dtype)` that returns log-likelihoods in nats, as [batch] or [batch, heads]. It gets
            NumPy arrays if `x` is one, and otherwise CPU tensors. Or a module or its method, copied to each dtype.
        circuit: The circuit that the candidate should compute, or None to check only what needs no second copy.
        x: Inputs that the candidate has to cope with: an array, a tensor, a data frame or a file.
        dtypes: The dtypes to ask the candidate for. One of them must be float32 or float64.
        observed: A mask that is False for marginalised variables. With it, or with missing cells in `x`, the call is
            `candidate(x, dtype, observed)`. A module gets it as `observed` or `mask`, or else NaN for what is missing.
        seed: The seed of the inputs that the audit adds.
        parameters: A module's parameters, or float64 tensors that a function reads, in which the gradient is checked
            too. Those are moved a little and restored exactly, and their `grad` is not touched.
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
        raise ValueError("dtypes must include float32 or float64, since 16 bits have bounds too wide to tell a bug")
    if circuit is not None and categories is not None:
        raise ValueError("categories is for an audit without a circuit; this circuit has its own")
    as_tensors = not isinstance(x, np.ndarray)
    crash = Finding("exception", False, "", "It does not take every valid input.")
    # A caller's inference mode would hide the gradient. NaN is a result like any other here.
    with leaving_no_mark(), torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        tensors = None if parameters is None else check_parameters(parameters, candidate)
        if circuit is None:
            variables = Variables(x, observed, categories)
            inputs, sums = variables.inputs(seed, as_tensors)
            results = Results(candidate, inputs, formats, None)
            report = _report_alone(cases_alone(results, variables), sums)
            if variables.is_real.any():  # nothing says which real values are valid
                crash = replace(crash, cause=SUPPORT, inconclusive=True)
        else:
            results = Results(candidate, inputs_for(circuit, x, observed, seed, as_tensors), formats, circuit)
            report = _report_with(circuit, results)
        crashes = [replace(crash, evidence=results.crash)] if results.crash else []
        gradient = check_gradient(results, tensors, seed)
        if report.culprit is None and gradient.outcome == "failed":
            report = replace(report, culprit=results.culprit(results.rows, torch.float64, backward=True))
        return replace(report, checks=[*report.checks, *crashes, gradient])


def _report_alone(cases: list[CaseAlone], sums: dict[str, list[Sum]]) -> Report:
    narrow = cases[-1]
    scope = f"{_tried(narrow.results)} Without a circuit, code that rightly computes another distribution passes."
    report = Report(checks_alone(cases, sums), _worst([narrow])[0], _errors(narrow), scope, has_circuit=False)
    return _with_culprit(report, narrow.culprit)


def _report_with(circuit: Circuit, results: Results) -> Report:
    cases = [BoundedCase(results, dtype, circuit) for dtype in results.values]
    # Two different functions can agree on the probability 0.
    impossible = np.all([values == -math.inf for values in (results.screen, *results.values.values())], axis=(0, 2))
    unjudged = {
        "probability 0 on both sides": int(impossible.sum()),
        "a large error that a bound could explain": int(np.any([case.unclear() for case in cases], axis=0).sum()),
    }
    reasons = " and ".join(f"{count:,} with {reason}" for reason, count in unjudged.items() if count)
    scope = (
        f"{_tried(results)} The certified reference judged the first and the most doubtful, {len(results.rows):,} in "
        f"all. Inputs that could not be judged: {reasons or 'none'}."
    )
    (worst, row), errors = _worst(cases), pd.concat(map(_errors, cases), ignore_index=True)
    report = Report(checks_with_circuit(cases), worst, errors, scope, unjudged=sum(unjudged.values()))
    if report.passed:
        return report
    rows = np.unique([row, *results.inputs.rows_of(GIVEN)[:_TRACED]])
    return _with_culprit(report, results.culprit(rows, as_dtype(worst.dtype)))


def _with_culprit(report: Report, culprit: Culprit | None) -> Report:
    """A line whose effect is as large as the error is the cause, whatever the pattern of the errors suggests."""
    if culprit is None:
        return report
    error = report.worst.value - report.worst.truth
    if culprit.symptom == "underflow" and error > 0:  # underflow only loses probability
        culprit = replace(culprit, symptom="subnormal")
    checks = report.checks
    if culprit.symptom in _SYMPTOMS and culprit.effect >= abs(error) / 2:
        cause = f"The trace finds {_SYMPTOMS[culprit.symptom]} in `{culprit.source}`. {culprit.cure}".strip()
        guesses = [check for check in report.findings if check.check in ("precision", "reference")]
        checks = [replace(check, cause=cause) if check in guesses else check for check in checks]
    return replace(report, checks=checks, culprit=culprit)


def _tried(results: Results) -> str:
    kinds = pd.Series(results.inputs.kind).value_counts(sort=False)
    counts = [f"{kinds.pop(GIVEN):,} of your inputs"]
    counts += [f"{'all ' if kind == STATE else ''}{count:,} {kind}s" for kind, count in kinds.items()]
    return f"{', '.join(counts)}, in {' and '.join(map(dtype_name, results.values))}."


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
    columns = {"input": [case.input_name(row) for row in rows], "head": heads, "dtype": case.name}
    columns |= {name: getattr(case, name).ravel() for name in ("value", "truth", "error", "tolerance")}
    return pd.DataFrame(columns | {"grade": [Grade(grade).name.lower() for grade in case.grade.ravel()]})
