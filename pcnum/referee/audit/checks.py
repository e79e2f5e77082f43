"""The audit's checks of values. Each gives evidence, and a likely cause or a cure unless it passes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.referee.audit.candidate import CandidateError
from pcnum.referee.audit.causes import LEAK, RANDOM, WEIGHTS_CURE, floor_cause, known_level, wrong_cause
from pcnum.referee.audit.grades import OUT_OF_RANGE, Case, Grade
from pcnum.referee.audit.inputs import GIVEN, MAX_STATES, STATE
from pcnum.referee.audit.report import Finding
from pcnum.referee.audit.results import Results
from pcnum.referee.audit.tolerance import LARGE
from pcnum.referee.tracing.report import OWN_SHIFTS

_ALONE = 4  # so many of the first and of the last inputs are also run alone
_FAR = 20  # nats


def run_checks(results: Results, cases: list[Case]) -> list[Finding]:
    """The more telling a check's failure, the earlier it comes. The widest dtype is the first case."""
    found = [check(cases) for check in (_batch, _nan, _floor, _range, _precision, _reference, _mass)]
    if results.crash:
        found.append(Finding("exception", False, results.crash, "It does not take every valid input."))
    return found


class Hit(NamedTuple):
    """The places `mask` of a case, and `evidence` that counts them and describes the worst."""

    case: Case
    mask: np.ndarray
    evidence: str


def _find(cases: list[Case], places: Callable[[Case], np.ndarray]) -> Hit | None:
    """The widest dtype that has any of these places."""
    for case in cases:
        mask = places(case)
        if mask.any():
            count = f"{mask.any(1).sum():,} of the {len(mask):,} inputs judged"
            return Hit(case, mask, f"{count}; {case.describe(case.worst(mask))}.")
    return None


def _batch(cases: list[Case]) -> Finding:
    results = cases[0].results
    everyone = np.arange(len(results.rows))
    for case in cases:
        worst, _ = case.worst(np.ones_like(case.given))
        batches = [("reversed", results.judged.rows_of(GIVEN)[::-1]), ("among the other judged inputs", everyone)]
        batches += [("alone", np.array([row])) for row in sorted({*everyone[:_ALONE], *everyone[-_ALONE:], worst})]
        for how, rows in batches:
            try:
                value, again = (results.call(results.rows[rows], case.dtype) for _ in range(2))
            except CandidateError as error:
                return Finding("batch", False, f"In another batch, {error}.", "It takes only some sizes of batch.")
            if found := _change(case, rows, value, again, "in the same call again", RANDOM):
                return found
            if found := _change(case, rows, case.value[rows], value, how, LEAK):
                return found
    return Finding("batch", True, "An input gets the same result alone, reversed, among others and twice.")


def _change(case: Case, rows: np.ndarray, first: np.ndarray, then: np.ndarray, how: str, cause: str) -> Finding | None:
    """A finding if an input's two results differ by more than the bounds allow, or by much."""
    same = (first == then) | (np.isnan(first) & np.isnan(then))
    with np.errstate(invalid="ignore"):
        gap = np.where(same, 0, np.nan_to_num(np.abs(first - then), nan=math.inf))
    wrong = gap > 2 * case.tolerance[rows]
    if wrong.any():
        wrong &= (case.grades(first, rows) == Grade.WRONG) | (case.grades(then, rows) == Grade.WRONG)
    changed = wrong if wrong.any() else gap > 2 * np.maximum(case.small[rows], LARGE)
    if not changed.any():
        return None
    row, head = np.argwhere(changed)[0]
    name = case.input_name(rows[row])
    evidence = f"In {case.name}, {name} gets {first[row, head]:.10g}, and {how} {then[row, head]:.10g}."
    if wrong.any():
        return Finding("batch", False, evidence, cause)
    return Finding("batch", False, evidence, f"{cause} Or it is at the end of its range.", inconclusive=True)


def _nan(cases: list[Case]) -> Finding:
    if hit := _find(cases, lambda case: case.failed & ~(case.value < math.inf)):
        cause = "inf - inf, 0 × inf or 0 / 0: a shift or a scale is not guarded where all of a region's values are 0"
        if np.isfinite(hit.case.truth[hit.mask]).any():
            cause += ", or a value overflows"
        return Finding("NaN", False, f"NaN or +inf on {hit.evidence}", cause + ".")
    if hit := _find(cases, lambda case: case.graded(Grade.OVERFLOW)):
        cure = f"A value can overflow there, and a fault would look the same. {_range_cure(hit.case)}"
        return Finding("NaN", False, f"NaN or +inf on {hit.evidence}", cure, inconclusive=True)
    return Finding("NaN", True, "No result is NaN or +inf.")


def _floor(cases: list[Case]) -> Finding:
    for case in cases:
        lifted = _lifted(case)
        if not lifted.any():
            continue
        level = float(np.nanmin(case.results.values[case.dtype]))
        if not -math.inf < level < 0:
            continue
        width = 16 * unit_roundoff(case.dtype) * (1 + abs(level)) + 1e-6
        flat = lifted & (case.value <= level + width)
        truths = case.truth[flat]
        if len(truths) and (truths.max() > truths.min() + 4 * width or known_level(level)):
            evidence = f"No result is below {level:.6g}, and {flat.any(1).sum():,} judged inputs are lifted to it"
            return Finding("floor", False, f"{evidence}; {case.describe(case.worst(flat))}.", floor_cause(level))
    if hit := _find(cases, lambda case: np.isfinite(case.value) & np.isinf(case.truth)):
        cause = floor_cause(hit.case.value[hit.case.worst(hit.mask)])
        return Finding("floor", False, f"A finite result for the probability 0 on {hit.evidence}", cause)
    lowest = cases[0].truth.min()
    return Finding("floor", True, f"None was found. The least likely input that was judged has log p = {lowest:.6g}.")


def _lifted(case: Case) -> np.ndarray:
    """The finite results that are higher than correct code makes them."""
    lifted = case.graded(Grade.WRONG) & (case.error > 0)
    # A plain probability that sticks at a subnormal number is lost outright on some other input. A clamp is not.
    far = case.error > _FAR
    if far.sum() > 1 and not (case.error == -math.inf).any():
        lifted |= far & (case.error > case.likely_rise + case.tolerance)
    return lifted & np.isfinite(case.value)


def _range(cases: list[Case]) -> Finding:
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


def _precision(cases: list[Case]) -> Finding:
    if hit := _find(cases, lambda case: case.graded(Grade.WEIGHTS)):
        evidence = f"It is right only to about float32 on {hit.evidence}"
        return Finding("precision", False, evidence, WEIGHTS_CURE, inconclusive=True)
    if len(cases) < 2:
        return Finding("precision", None, "It takes two dtypes to see whether the error shrinks.")
    wide, narrow = cases[:2]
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


def _reference(cases: list[Case]) -> Finding:
    if hit := _find(cases, lambda case: case.graded(Grade.WRONG)):
        return Finding("reference", False, f"Beyond the bound on {hit.evidence}", wrong_cause(hit.case, hit.mask))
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


def _mass(cases: list[Case]) -> Finding:
    case = cases[0]
    states = case.results.values[case.dtype][case.results.inputs.rows_of(STATE)]
    if not len(states):
        return Finding("mass", None, f"That takes at most {MAX_STATES:,} states, and a small circuit.")
    with np.errstate(invalid="ignore", over="ignore"):
        totals, masses = logsumexp(states, 0), case.results.log_masses()
        excess = np.where(totals == masses, 0, totals - masses)
        head = np.nan_to_num(np.abs(excess), nan=math.inf).argmax()
        total, evidence = excess[head], f"In {case.name}, all {len(states):,} states sum to {np.exp(totals[head]):.15g}"
        evidence += f", and the circuit's own mass is {np.exp(masses[head]):.15g}." if masses[head] else "."
    # Each result may be as far off as the largest tolerance, and then the sum is rounded.
    allowed = 2 * case.tolerance.max() + 64 * 2.0**-53
    if abs(total) <= allowed:
        return Finding("mass", True, evidence)
    if case.graded(Grade.WEIGHTS).any() and abs(total) <= allowed + case.weights_tolerance.max():
        return Finding("mass", False, evidence, WEIGHTS_CURE, inconclusive=True)
    cause = "It creates probability mass." if total > 0 else "It loses probability mass, or is not defined everywhere."
    return Finding("mass", False, evidence, cause, general=True)
