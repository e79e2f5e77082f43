"""The audit's checks of values. Each gives evidence, and a likely cause or a cure unless it passes.

The widest dtype is the first case. A cause is a guess from the pattern of the errors, and no verdict rests on it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from pcnum.arithmetic.precision import DTYPES, FORMATS, dtype_name, unit_roundoff
from pcnum.referee.audit.alone import CaseAlone
from pcnum.referee.audit.candidate import CandidateError
from pcnum.referee.audit.grades import OUT_OF_RANGE, BoundedCase, Case, Grade, gap
from pcnum.referee.audit.inputs import GIVEN, MASKED, MAX_STATES, STATE
from pcnum.referee.audit.report import Finding
from pcnum.referee.audit.tolerance import LARGE, SMALL
from pcnum.referee.tracing.report import OWN_SHIFTS

AnyCase = TypeVar("AnyCase", bound=Case)
_ENDS = 4  # with a circuit, so many of the first and of the last judged inputs are also run alone
_RANDOM = "Something is random, or kept between calls: is dropout still on?"
_LEAK = "Inputs leak into each other: a maximum, a mean or a reshape runs over the batch axis."
_WEIGHTS_CURE = (
    "Normalised weights that are kept in float32 would do this, and so would a tiny epsilon or one step in float32. "
    "To tell them apart, convert the weights to the dtype that is asked for, and normalise them after that."
)


def checks_with_circuit(cases: list[BoundedCase]) -> list[Finding]:
    """The more telling a check's failure, the earlier it comes."""
    found = [_batch(cases, _ENDS), _nan(cases), _floor(cases), _range(cases), _precision(cases), _reference(cases)]
    return [*found, replace(_mass(cases[0]), general=True)]  # the reference says more about a wrong mass


def checks_alone(cases: list[CaseAlone]) -> list[Finding]:
    """Without a circuit, only the widest dtype shows a floor, since underflow can make one in the others."""
    widest = cases[0]
    found = [_batch(cases, len(widest.value)), _nan(cases), _floor([widest]), _precision(cases), _traced(widest)]
    return [*found, _mass(widest), _marginals(widest)]


@dataclass(frozen=True)
class _Hit(Generic[AnyCase]):
    """The places `mask` of a case, and `evidence` that counts them and describes the worst."""

    case: AnyCase
    mask: np.ndarray
    evidence: str


def _find(cases: Sequence[AnyCase], places: Callable[[AnyCase], np.ndarray]) -> _Hit[AnyCase] | None:
    """The widest dtype that has any of these places."""
    for case in cases:
        mask = places(case)
        if mask.any():
            count = f"{mask.any(1).sum():,} of the {len(mask):,} inputs judged"
            return _Hit(case, mask, f"{count}; {case.describe(case.worst(mask))}.")
    return None


def _batch(cases: Sequence[Case], ends: int) -> Finding:
    results = cases[0].results
    everyone = np.arange(len(results.rows))
    for case in cases:
        worst, _ = case.worst(np.ones_like(case.given))
        batches = [("reversed", results.judged.rows_of(GIVEN)[::-1]), ("among the other judged inputs", everyone)]
        batches += [("alone", np.array([row])) for row in sorted({*everyone[:ends], *everyone[-ends:], worst})]
        for how, rows in batches:
            try:
                value, again = (results.call(results.rows[rows], case.dtype) for _ in range(2))
            except CandidateError as error:
                return Finding("batch", False, f"In another batch, {error}.", "It takes only some sizes of batch.")
            if found := _change(case, rows, value, again, "in the same call again", _RANDOM):
                return found
            if found := _change(case, rows, case.value[rows], value, how, _LEAK):
                return found
    return Finding("batch", True, "An input gets the same result alone, reversed, among others and twice.")


def _change(case: Case, rows: np.ndarray, first: np.ndarray, then: np.ndarray, how: str, cause: str) -> Finding | None:
    """A finding if an input's two results differ by more than the bounds allow, or by much."""
    distance = gap(first, then)
    wrong = distance > 2 * case.tolerance[rows]  # they may err on opposite sides
    if wrong.any():
        wrong &= ~(case.could_be_right(first, rows) & case.could_be_right(then, rows))
    changed = wrong if wrong.any() else distance > 2 * np.maximum(case.small[rows], LARGE)
    if not changed.any():
        return None
    row, head = np.argwhere(changed)[0]
    name = case.input_name(rows[row])
    evidence = f"In {case.name}, {name} gets {first[row, head]:.10g}, and {how} {then[row, head]:.10g}."
    if wrong.any():
        return Finding("batch", False, evidence, cause)
    return Finding("batch", False, evidence, f"{cause} Or it is at the end of its range.", inconclusive=True)


def _nan(cases: Sequence[Case]) -> Finding:
    if hit := _find(cases, lambda case: case.failed & ~(case.value < math.inf)):
        cause = "inf - inf, 0 × inf or 0 / 0: a shift or a scale is not guarded where all of a region's values are 0"
        if np.isfinite(hit.case.truth[hit.mask]).any():
            cause += ", or a value overflows"
        return Finding("NaN", False, f"NaN or +inf on {hit.evidence}", cause + ".")
    if hit := _find(cases, lambda case: case.graded(Grade.OVERFLOW)):
        cure = f"A value can overflow there, and a fault would look the same. {_range_cure(hit.case)}"
        return Finding("NaN", False, f"NaN or +inf on {hit.evidence}", cure, inconclusive=True)
    return Finding("NaN", True, "No result is NaN or +inf.")


def _floor(cases: Sequence[Case]) -> Finding:
    for case in cases:
        level = case.lowest()
        if -math.inf < level < 0 and (lifted := case.lifted_to(level, bool(_known_level(level)))):
            return Finding("floor", False, f"No result is below {level:.6g}, and {lifted}.", _floor_cause(level))
    if hit := _find(cases, lambda case: np.isfinite(case.value) & np.isinf(case.truth)):
        cause = _floor_cause(hit.case.value[hit.case.worst(hit.mask)])
        return Finding("floor", False, f"A finite result for the probability 0 on {hit.evidence}", cause)
    lowest = cases[0].truth.min()
    return Finding("floor", True, f"None was found. The least likely input that was judged has log p = {lowest:.6g}.")


def _range(cases: list[BoundedCase]) -> Finding:
    if any(case.graded(Grade.WRONG).any() for case in cases):
        return Finding("range", None, "The limits of its range cannot be told apart from the other faults.")
    if hit := _find(cases, lambda case: case.failed & case.graded(Grade.UNDERFLOW)):
        cause = f"Underflow: these inputs are out of its range in {hit.case.name}. {_range_cure(hit.case)}"
        return Finding("range", False, f"Underflow can explain {hit.evidence}", cause)
    if hit := _find(cases, lambda case: case.doubtful & case.graded(Grade.SUBNORMAL)):
        cure = f"Rounding up to subnormal numbers can do this, and so can an epsilon. {_range_cure(hit.case)}"
        return Finding("range", False, f"It is too high on {hit.evidence}", cure, inconclusive=True)
    if hit := _find(cases, lambda case: case.doubtful & case.graded(Grade.UNDERFLOW)):
        cure = f"Underflow can lose that much, and so can a fault. {_range_cure(hit.case)}"
        return Finding("range", False, f"It loses probability on {hit.evidence}", cure, inconclusive=True)
    if hit := _find(cases, lambda case: case.harmless):
        evidence = f"Your inputs are within its range. Subnormal numbers cost it digits on {hit.evidence}"
        return Finding("range", True, evidence, caveat=True)
    return Finding("range", True, "Nothing was lost below the smallest numbers.")


def _range_cure(case: Case) -> str:
    if case.dtype == torch.float64:
        return OWN_SHIFTS
    return "Use float64 and audit with dtypes=[torch.float64], or give each output of a sum its own shift."


def _precision(cases: Sequence[Case]) -> Finding:
    if hit := _find(cases, lambda case: case.graded(Grade.WEIGHTS)):
        evidence = f"It is right only to about float32 on {hit.evidence}"
        return Finding("precision", False, evidence, _WEIGHTS_CURE, inconclusive=True)
    if len(cases) < 2:
        return Finding("precision", None, "It takes two dtypes to see whether the error shrinks.")
    if isinstance(cases[0], CaseAlone):
        return _agreement(cases[0], cases[-1])
    return _shrinking(cases[0], cases[1])


def _agreement(wide: CaseAlone, narrow: Case) -> Finding:
    """With no truth, all that is known of an error is the distance between two dtypes."""
    if wide.results.is_single and wide.dtype == torch.float64:
        cure = "Compute in the dtype that is asked for, so that float64 can judge float32."
        return Finding("precision", False, "Its float64 results have only float32's digits.", cure, inconclusive=True)
    if hit := _find([narrow], lambda case: ~case.graded(Grade.ROUNDING)):
        cause = f"In {narrow.name} it loses more than rounding usually does: it is out of range, or cancels."
        is_wrong = narrow.graded(Grade.WRONG).any()
        return Finding("precision", False, f"The dtypes differ on {hit.evidence}", cause, inconclusive=not is_wrong)
    return Finding("precision", True, f"The dtypes agree; {narrow.describe(narrow.worst(np.ones_like(narrow.given)))}.")


def _shrinking(wide: Case, narrow: Case) -> Finding:
    """Rounding shrinks with the unit roundoff, and a fault does not."""
    both = np.isfinite(wide.error) & np.isfinite(narrow.error) & np.isfinite(wide.truth)
    both &= ~wide.graded(*OUT_OF_RANGE) & ~narrow.graded(*OUT_OF_RANGE)
    if not both.any():
        return Finding("precision", None, "No input has a finite error in both dtypes.")
    fine, coarse = (np.abs(case.error[both]).max() for case in (wide, narrow))
    evidence = (
        f"The largest error is {coarse:.2g} nats in {narrow.name} and {fine:.2g} in {wide.name}. "
        f"Rounding would shrink about {unit_roundoff(narrow.dtype) / unit_roundoff(wide.dtype):.0e} times."
    )
    wide_wrong, narrow_wrong = (case.graded(Grade.WRONG)[both].any() for case in (wide, narrow))
    if not wide_wrong and not narrow_wrong:
        if (np.abs(narrow.error[both]) <= wide.tolerance[both]).all() and coarse:
            evidence += f" Asked for {narrow.name}, it seems to compute in {wide.name}."
        return Finding("precision", True, evidence)
    if wide_wrong and narrow_wrong:
        cause = "A wider dtype does not cure it, so it is not rounding."
    elif narrow_wrong:
        cause = f"Only {narrow.name} is wrong: TF32, autocast, a 16-bit step, or an epsilon that depends on the dtype."
    elif both.sum() >= 8 and (wide.error[both] > 0).all():
        cause = f"It is always a little too high, by what {narrow.name} would hide: look for a tiny epsilon."
    else:
        cause = f"It is right only to about {narrow.name}: look for an ignored dtype, a cast or a tiny epsilon."
    return Finding("precision", False, evidence, cause, general=bool(wide_wrong and narrow_wrong))


def _reference(cases: list[BoundedCase]) -> Finding:
    if hit := _find(cases, lambda case: case.graded(Grade.WRONG)):
        return Finding("reference", False, f"Beyond the bound on {hit.evidence}", _wrong_cause(hit.case, hit.mask))
    if hit := _find(cases, lambda case: case.graded(Grade.LARGE)):
        cure = f"In {hit.case.name} the bound is too wide to tell rounding from a fault. {_bound_cure(hit.case)}"
        return Finding("reference", False, f"It is far off on {hit.evidence}", cure, inconclusive=True)
    widest = cases[0]
    if not np.isfinite(widest.tolerance).all():
        evidence = f"In {widest.name} the bound is infinite, so it proves nothing."
        return Finding("reference", False, evidence, _bound_cure(widest), inconclusive=True)
    within = np.all([case.graded(Grade.ROUNDING) for case in cases], axis=(0, 2))
    if within.all():
        return Finding("reference", True, f"The {len(within):,} inputs judged are within the bound of rounding.")
    evidence = f"{within.sum():,} of the {len(within):,} inputs judged are within the bound of rounding."
    return Finding("reference", True, f"{evidence} Another check describes the rest.")


def _bound_cure(case: Case) -> str:
    if case.dtype == torch.float64:
        return "Centre and scale the data and the leaves, so that the numbers in a density are smaller."
    return f"Audit with dtypes=[torch.float64], and use {case.name} only if you can afford this error."


def _traced(case: CaseAlone) -> Finding:
    culprit = case.results.blamed
    if not case.results.is_torch:
        return Finding("trace", None, "Only a candidate that returns tensors is traced.")
    if culprit is None or (culprit.symptom in ("cancellation", "rounding") and culprit.effect < SMALL):
        return Finding("trace", True, f"On {len(case.value)} inputs, no line spoils the result.")
    evidence = f"Line {culprit.line} stands out from ordinary rounding."
    # A floor on a variance belongs to the model, and the audit's own inputs may be out of a sound scheme's range.
    return Finding("trace", False, evidence, culprit.cure, general=True, inconclusive=culprit.symptom != "narrow")


def _mass(case: Case) -> Finding:
    results = case.results
    states = results.values[case.dtype][results.inputs.rows_of(STATE)]
    if not len(states):
        return Finding("mass", None, f"That takes a small circuit or `categories`, with at most {MAX_STATES:,} states.")
    totals, masses = _log_sum(states), results.log_masses()
    head = gap(totals, masses).argmax()
    with np.errstate(over="ignore"):
        evidence = f"In {case.name}, all {len(states):,} states sum to {np.exp(totals[head]):.15g}"
        evidence += f", and the circuit's own mass is {np.exp(masses[head]):.15g}." if masses[head] else "."
    cause = "It loses probability mass, or is not defined everywhere."
    if totals[head] > masses[head]:
        cause = "It creates probability mass: an epsilon, a clamp, or weights that are not normalised."
    return _judge_sum("mass", case, totals[head], masses[head], evidence, cause)


def _marginals(case: CaseAlone) -> Finding:
    """With nothing observed the probability is 1, and any other marginal is the sum over its variable's values."""
    results, inputs = case.results, case.results.inputs
    rows = inputs.rows_of(MASKED)
    if not len(rows):
        return Finding("marginals", None, "Pass `observed` to have them checked.")
    masks = inputs.observed[rows].reshape(len(rows), -1)
    marginals, sums, start = [rows[0]], [results.log_masses()], 1
    while start < len(rows):  # in the order in which `inputs_alone` makes them
        size = results.sizes[(masks[start] != masks[start + 1]).argmax()]
        marginals.append(rows[start])
        sums.append(_log_sum(results.screen[rows[start + 1 : start + 1 + size]]))
        start += 1 + size
    values, totals = results.screen[marginals], np.stack(sums)
    excess = gap(values, totals) / results.allowed(case.dtype, totals)
    place = np.unravel_index(excess.argmax(), excess.shape)
    evidence = (
        f"Of {len(marginals)} marginals, the farthest from its sum is {inputs.name(marginals[place[0]])}, "
        f"with {values[place]:.10g} for {totals[place]:.10g}."
    )
    cause = "An epsilon, a clamp or unnormalised weights change the mass, or a leaf that is not observed is not 1."
    return _judge_sum("marginals", case, values[place], totals[place], evidence, cause)


def _log_sum(log_p: np.ndarray) -> np.ndarray:
    from scipy.special import logsumexp  # slow to import

    with np.errstate(invalid="ignore", over="ignore"):
        return logsumexp(log_p, 0)


def _judge_sum(check: str, case: Case, found: Any, wanted: Any, evidence: str, cause: str) -> Finding:
    distance, (by_rounding, by_weights) = gap(found, wanted), case.sum_tolerances(wanted)
    if distance <= by_rounding:
        return Finding(check, True, evidence)
    if distance <= by_weights:
        return Finding(check, False, evidence, _WEIGHTS_CURE, inconclusive=True)
    return Finding(check, False, evidence, cause)


def _floor_cause(level: float) -> str:
    return f"A clamp, an epsilon inside a logarithm, or a finite stand-in for -inf. {_known_level(level)}".strip()


def _known_level(level: float) -> str:
    """What a floor is, if it is a number that programmers choose."""
    near = partial(math.isclose, level, rel_tol=1e-6)
    for dtype in DTYPES:
        facts, name = FORMATS[dtype], dtype_name(dtype)
        if near(math.log(facts.smallest_normal)):
            known = " libcirkit 0.3.1 clamps every layer there." if dtype == torch.float64 else ""
            return f"The level is the logarithm of {name}'s smallest normal number.{known}"
        if near(math.log(2 * facts.unit_roundoff)):
            return f"The level is the logarithm of {name}'s epsilon."
    return next((f"The level is log 1e-{power}." for power in range(1, 324) if near(-power * math.log(10))), "")


def _wrong_cause(case: BoundedCase, wrong: np.ndarray) -> str:
    circuit = case.results.circuit
    usable = np.isfinite(case.value) & np.isfinite(case.truth)
    value, truth, allowed = case.value[usable], case.truth[usable], case.tolerance[usable]
    if not any(observed.all() for observed in case.results.judged.observed[wrong.any(1)]):
        return "Only inputs with missing variables are wrong. Where `observed` is False, a leaf must be exactly 1."
    if (case.value[wrong] == -math.inf).all():
        return "A possible input is given probability 0: a wrong index or mask, or weights that were cut off."
    if len(np.unique(truth)) > 2:
        factors = {
            "The sign is reversed: this is a loss, not a log-likelihood.": -1,
            "The logarithm is to base 2.": 1 / math.log(2),
            "The logarithm is to base 10.": 1 / math.log(10),
            "It is divided by the number of variables.": 1 / circuit.variables,
            "These are bits per dimension, not log-likelihoods.": -1 / (circuit.variables * math.log(2)),
        }
        for cause, factor in factors.items():
            if (np.abs(value - factor * truth) <= 2 * allowed).all():
                return cause
        if (truth < 700).all() and np.allclose(value, np.exp(truth), 1e-3, 1e-30):
            return "These are probabilities, not their logarithms."
        offset = np.median(value - truth)
        if (np.abs(value - truth - offset) <= 2 * allowed.max()).all() and abs(offset) > 4 * allowed.max():
            return f"Every result is off by {offset:+.6g}: a normalising constant is missing, or counted twice."
    if (case.error[wrong] > 0).all():
        cause = "It is only ever too high, so it creates mass: an epsilon, a factor left out, or unnormalised weights."
        merges = any(arity > 2 for layer in circuit.layers for arity, _ in layer.groups)
        if merges and circuit.is_categorical_elementwise and np.median(case.error[wrong]) > 0.01:
            cause += " Look at the products of three or more children, too."
        return cause
    if (case.error[wrong] < 0).all():
        return "It is only ever too low, so it loses mass: terms left out of a sum, or a factor taken twice."
    return (
        "It computes another function: check the order of variables, children and categories, and each matrix's axes."
    )
