"""The audit's checks. Each gives evidence, and a likely cause if it fails."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import logsumexp

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.auditing.causes import floor_cause, known_level, wrong_cause
from pcnum.auditing.hearing import CandidateError, Case, Grade, Hearing
from pcnum.auditing.inputs import MAX_STATES
from pcnum.auditing.report import Finding

_ALONE, _FAR = 4, 20  # inputs; nats


def run_checks(hearing: Hearing) -> list[Finding]:
    """The more telling a check's failure, the earlier it comes. The widest dtype is the first case."""
    checks = (_batch, _nan, _floor, _underflow, _precision, _reference, _mass)
    found = [check(hearing) for check in checks]
    if hearing.crash:
        found.append(Finding("exception", False, hearing.crash, "It does not take every valid input."))
    return found


def _failures(hearing: Hearing, masks: Iterator[np.ndarray]) -> Iterator[tuple[Case, np.ndarray, str]]:
    for case, mask in zip(hearing.cases, masks, strict=True):
        if mask.any():
            count = f"{mask.any(1).sum():,} of the {len(mask):,} inputs judged"
            yield case, mask, f"{count}; {case.describe(case.worst(mask))}."


def _batch(hearing: Hearing) -> Finding:
    everyone = np.arange(len(hearing.rows))
    for case in hearing.cases:
        own = everyone[hearing.rows < hearing.given]
        alone = [*everyone[:_ALONE], *everyone[-_ALONE:], case.worst(np.ones_like(case.own))[0]]
        batches = [("reversed", own[::-1]), ("among the other judged inputs", everyone)]
        for how, places in batches + [("alone", np.array([place])) for place in dict.fromkeys(alone)]:
            try:
                value, again = (hearing.call(hearing.rows[places], case.dtype) for _ in range(2))
            except CandidateError as error:
                return Finding("batch", False, f"In another batch, {error}.", "It takes only some sizes of batch.")
            if evidence := _difference(case, places, value, again, "in the same call again"):
                cause = "Something is random, or kept between calls: is dropout still on?"
                return Finding("batch", False, evidence, cause)
            if evidence := _difference(case, places, case.value[places], value, how):
                cause = "Inputs leak into each other: a maximum, a mean or a reshape runs over the batch axis."
                return Finding("batch", False, evidence, cause)
    return Finding("batch", True, "An input gets the same result alone, reversed, among others and twice.")


def _difference(case: Case, places: np.ndarray, first: np.ndarray, second: np.ndarray, how: str) -> str | None:
    """The first input whose two results differ by more than rounding or underflow can explain, in words."""
    with np.errstate(invalid="ignore"):
        same = (first == second) | (np.abs(first - second) <= 2 * case.tolerance[places])
    same |= np.isnan(first) & np.isnan(second)
    if not same.all():
        same |= np.maximum(case.grades(first, places), case.grades(second, places)) < Grade.WRONG
    if same.all():
        return None
    row, head = np.argwhere(~same)[0]
    name = case.hearing.name(case.hearing.rows[places[row]])
    return f"In {case.name}, {name} gets {first[row, head]:.10g}, and {how} {second[row, head]:.10g}."


def _nan(hearing: Hearing) -> Finding:
    masks = (case.failed & ~(case.value < math.inf) for case in hearing.cases)
    for case, mask, evidence in _failures(hearing, masks):
        cause = "inf - inf, 0 × inf or 0 / 0: a shift or a scale is not guarded where all of a region's values are 0"
        if np.isfinite(case.truth[mask]).any():
            cause += ", or a value overflows"
        return Finding("NaN", False, f"NaN or +inf on {evidence}", cause + ".")
    return Finding("NaN", True, "No result is NaN or +inf without a reason.")


def _floor(hearing: Hearing) -> Finding:
    for case in hearing.cases:
        # A scheme that underflows loses some inputs outright, and does not stop at a level far above them all.
        stops = (case.error > _FAR) & ~(case.error == -math.inf).any() & ((case.error > _FAR).sum() > 2)
        lifted = ((case.grade == Grade.WRONG) | stops) & (case.error > 0) & np.isfinite(case.value)
        level = float(np.nanmin(hearing.values[case.dtype])) if lifted.any() else -math.inf
        width = 16 * unit_roundoff(case.dtype) * (1 + abs(level)) + 1e-6
        flat = lifted & (case.value <= level + width)
        truths = case.truth[flat]
        if len(truths) and level < 0 and (truths.max() > truths.min() + 4 * width or known_level(level)):
            evidence = f"No result is below {level:.6g}, and {flat.any(1).sum():,} judged inputs are lifted to it"
            return Finding("floor", False, f"{evidence}; {case.describe(case.worst(flat))}.", floor_cause(level))
    masks = (np.isfinite(case.value) & np.isinf(case.truth) for case in hearing.cases)
    for case, mask, evidence in _failures(hearing, masks):
        cause = floor_cause(case.value[case.worst(mask)])
        return Finding("floor", False, f"A finite result for the probability 0 on {evidence}", cause)
    lowest = hearing.truth.high.min()
    return Finding("floor", True, f"None was found. The least likely input that was judged has log p = {lowest:.6g}.")


def _underflow(hearing: Hearing) -> Finding:
    if any((case.grade == Grade.WRONG).any() for case in hearing.cases):
        return Finding("range", None, "Underflow cannot be told apart from the other faults.")
    for case, _, evidence in _failures(hearing, (case.failed for case in hearing.cases)):
        cause = (
            f"Underflow: these inputs are out of its range in {case.name}. Try a wider dtype, or a shift for each sum."
        )
        return Finding("range", False, f"Underflow can explain {evidence}", cause)
    for _, _, evidence in _failures(hearing, (case.grade == Grade.UNDERFLOW for case in hearing.cases)):
        return Finding("range", True, f"Your inputs are within its range. It underflows on {evidence}", caveat=True)
    return Finding("range", True, "Nothing underflowed.")


def _precision(hearing: Hearing) -> Finding:
    if len(hearing.cases) < 2:
        return Finding("precision", None, "It takes two dtypes to see whether the error shrinks.")
    wide, narrow = hearing.cases[:2]
    both = np.isfinite(wide.error) & np.isfinite(narrow.error) & np.isfinite(wide.truth)
    both &= (wide.grade != Grade.UNDERFLOW) & (narrow.grade != Grade.UNDERFLOW)
    if not both.any():
        return Finding("precision", None, "No input has a finite error in both dtypes.")
    fine, coarse = (np.abs(case.error[both]).max() for case in (wide, narrow))
    evidence = (
        f"The largest error is {coarse:.2g} nats in {narrow.name} and {fine:.2g} in {wide.name}. "
        f"Rounding would shrink about {unit_roundoff(narrow.dtype) / unit_roundoff(wide.dtype):.0e} times."
    )
    wrong_in = [(case.grade[both] == Grade.WRONG).any() for case in (wide, narrow)]
    if all(wrong_in):
        return Finding(
            "precision", False, evidence, "A wider dtype does not cure it, so it is not rounding.", general=True
        )
    if wrong_in[0] and both.sum() >= 8 and (wide.error[both] > 0).all():
        cause = f"It is always a little too high, by what {narrow.name} would hide: look for a tiny epsilon."
        return Finding("precision", False, evidence, cause)
    if wrong_in[0]:
        cause = (
            f"It is right only to about {narrow.name}: the dtype is ignored, a step or the weights are kept in "
            f"{narrow.name}, or there is a tiny epsilon."
        )
        return Finding("precision", False, evidence, cause)
    if wrong_in[1]:
        cause = (
            f"Only {narrow.name} is wrong: TF32, autocast or a 16-bit step, or an epsilon that depends on the dtype."
        )
        return Finding("precision", False, evidence, cause)
    if (np.abs(narrow.error[both]) <= wide.tolerance[both]).all() and coarse:
        evidence += f" Asked for {narrow.name}, it seems to compute in {wide.name}."
    return Finding("precision", True, evidence)


def _reference(hearing: Hearing) -> Finding:
    for case, mask, evidence in _failures(hearing, (case.grade == Grade.WRONG for case in hearing.cases)):
        return Finding("reference", False, f"Beyond the bound on {evidence}", wrong_cause(case, mask))
    if any(case.failed.any() for case in hearing.cases):
        return Finding("reference", True, "Every error is within the bound, if underflow is allowed for.")
    widest = hearing.cases[0]
    if not np.isfinite(widest.tolerance).all():
        cause = "Audit it in a wider dtype."
        return Finding("reference", False, f"In {widest.name} the bound is infinite, so it proves nothing.", cause)
    return Finding("reference", True, f"The {len(hearing.rows):,} inputs judged are within the bound of rounding.")


def _mass(hearing: Hearing) -> Finding:
    case = hearing.cases[0]
    if not hearing.every_state:
        return Finding("mass", None, f"That takes at most {MAX_STATES:,} states, and a small circuit.")
    states = hearing.values[case.dtype][hearing.given :]
    with np.errstate(invalid="ignore", over="ignore"):
        totals = logsumexp(states, 0)
        total = totals[np.nan_to_num(np.abs(totals), nan=math.inf).argmax()]
        evidence = f"In {case.name}, all {len(states):,} states sum to {np.exp(total):.15g}."
    # Each result may be as far off as the largest tolerance, and then the sum is rounded.
    if abs(total) <= 2 * case.tolerance.max() + 64 * 2.0**-53:
        return Finding("mass", True, evidence)
    cause = "It creates probability mass." if total > 0 else "It loses probability mass, or is not defined everywhere."
    return Finding("mass", False, evidence, cause, general=True)
