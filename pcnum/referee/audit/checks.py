"""The audit's checks of values. Each gives evidence, and a likely cause or a cure unless it passes.

The widest dtype is the first case. A cause is a guess from the pattern of the errors, and no verdict rests on it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from pcnum.arithmetic.precision import DTYPES, dtype_name, unit_roundoff
from pcnum.circuit.circuit import Circuit
from pcnum.referee.audit.candidate import CandidateError
from pcnum.referee.audit.grades import OUT_OF_RANGE, BoundedCase, Case, Grade, gap
from pcnum.referee.audit.inputs import GIVEN, MAX_STATES, STATE
from pcnum.referee.audit.report import Finding
from pcnum.referee.audit.tolerance import LARGE, lowest_normal

ONE_DTYPE = Finding("precision", None, "It takes two dtypes to see whether the error shrinks.")
_RANDOM = "Something is random, or kept between calls: is dropout still on? Call the module's eval() first."
_LEAK = (
    "Inputs leak into each other: a maximum, a mean or a reshape runs over the batch axis, "
    "or a size is taken from the batch, as by one_hot without its number of classes."
)
_WEIGHTS_CURE = (
    "Normalised weights that are kept in float32 would do this, and so would a tiny epsilon or one step in float32. "
    "To tell them apart, convert the weights to the dtype that is asked for, and normalise them after that."
)


def checks_with_circuit(cases: list[BoundedCase]) -> list[Finding]:
    """The more telling a check's failure, the earlier it comes."""
    found = [batch(cases), nan(cases), floor(cases), _range(cases), _precision(cases), _reference(cases)]
    return [*found, _mass(cases[0])]


class Hit(NamedTuple):
    case: Case
    mask: np.ndarray
    evidence: str  # counts the places, and describes the worst


def find(cases: Sequence[Case], places: Callable[[Case], np.ndarray]) -> Hit | None:
    """The widest dtype that has any of these places."""
    for case in cases:
        if (mask := places(case)).any():
            count = f"{mask.any(1).sum():,} of the {len(mask):,} inputs judged"
            return Hit(case, mask, f"{count}; {case.describe(case.worst(mask))}.")
    return None


def batch(cases: Sequence[Case]) -> Finding:
    results = cases[0].results
    everyone = np.arange(len(results.rows))
    batches = [("reversed", results.judged.rows_of(GIVEN)[::-1]), ("among the other judged inputs", everyone)]
    for case in cases:
        try:
            first, again = (results.call(results.rows, case.dtype) for _ in range(2))
            if found := _change(case, everyone, first, again, "in the same call again", _RANDOM):
                return found
            for how, rows in [*batches, *(("alone", row) for row in everyone[:, None])]:
                value = results.call(results.rows[rows], case.dtype)
                if found := _change(case, rows, case.value[rows], value, how, _LEAK):
                    return found
        except CandidateError as error:
            return Finding("batch", False, f"In another batch, {error}.", "It takes only some sizes of batch.")
    return Finding("batch", True, f"{len(everyone)} inputs agree alone, reversed, among others and in a second call.")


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


def nan(cases: Sequence[Case]) -> Finding:
    if hit := find(cases, lambda case: case.failed & ~(case.value < math.inf)):
        cause = "inf - inf, 0 × inf or 0 / 0: a shift or a scale is not guarded where all of a region's values are 0"
        if np.isfinite(hit.case.truth[hit.mask]).any():
            cause += ", or a value overflows"
        if not hit.case.results.judged.complete[hit.mask.any(1)].any():
            cause += ". Or it does not marginalise: a module that takes no `observed` gets NaN for what is missing"
        return Finding("NaN", False, f"NaN or +inf on {hit.evidence}", cause + ".")
    if hit := find(cases, lambda case: case.graded(Grade.OVERFLOW)):
        cure = f"A value can overflow there, and a fault would look the same. {_range_cure(hit.case)}"
        return Finding("NaN", False, f"NaN or +inf on {hit.evidence}", cure, inconclusive=True)
    return Finding("NaN", True, "No result is NaN or +inf.")


def floor(cases: Sequence[Case]) -> Finding:
    for case in cases:
        level = float(np.nanmin(case.results.values[case.dtype][case.results.inputs.complete], initial=0))
        if -math.inf < level < 0 and (lifted := case.lifted_to(level, bool(_known_level(level)))):
            return Finding("floor", False, f"No result is below {level:.6g}, and {lifted}.", _floor_cause(level))
    if hit := find(cases, lambda case: np.isfinite(case.value) & np.isinf(case.truth)):
        cause = _floor_cause(hit.case.value[hit.case.worst(hit.mask)])
        return Finding("floor", False, f"A finite result for the probability 0 on {hit.evidence}", cause)
    lowest = cases[0].truth.min()
    return Finding("floor", True, f"None was found. The least likely input that was judged has log p = {lowest:.6g}.")


def _range(cases: list[BoundedCase]) -> Finding:
    if any(case.graded(Grade.WRONG).any() for case in cases):
        return Finding("range", None, "The limits of its range cannot be told apart from the other faults.")
    if hit := find(cases, lambda case: case.failed & case.graded(Grade.UNDERFLOW)):
        cause = f"Underflow: these inputs are out of its range in {hit.case.name}. {_range_cure(hit.case)}"
        return Finding("range", False, f"Underflow can explain {hit.evidence}", cause)
    if hit := find(cases, lambda case: case.doubtful & case.graded(Grade.SUBNORMAL)):
        cure = f"Rounding up to subnormal numbers can do this, and so can an epsilon. {_range_cure(hit.case)}"
        return Finding("range", False, f"It is too high on {hit.evidence}", cure, inconclusive=True)
    if hit := find(cases, lambda case: case.doubtful & case.graded(Grade.UNDERFLOW)):
        cure = f"Underflow can lose that much, and so can a fault. {_range_cure(hit.case)}"
        return Finding("range", False, f"It loses probability on {hit.evidence}", cure, inconclusive=True)
    if hit := find(cases, lambda case: case.harmless):
        evidence = f"Your inputs are within its range. Subnormal numbers cost it digits on {hit.evidence}"
        return Finding("range", True, evidence, caveat=True)
    return Finding("range", True, "Nothing was lost below the smallest numbers.")


def _range_cure(case: Case) -> str:
    if case.dtype == torch.float64:
        return "Keep logarithms, and give each output of a sum its own shift, as torch.logsumexp does."
    return "Use float64 and audit with dtypes=[torch.float64], or give each output of a sum its own shift."


def _precision(cases: Sequence[Case]) -> Finding:
    """Rounding shrinks with the unit roundoff, and a fault does not."""
    if hit := find(cases, lambda case: case.graded(Grade.WEIGHTS)):
        evidence = f"It is right only to about float32 on {hit.evidence}"
        return Finding("precision", False, evidence, _WEIGHTS_CURE, inconclusive=True)
    if len(cases) < 2:
        return ONE_DTYPE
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
    else:
        cause = f"It is right only to about {narrow.name}: look for an ignored dtype, a cast or a tiny epsilon."
    return Finding("precision", False, evidence, cause, general=bool(wide_wrong and narrow_wrong))


def _reference(cases: list[BoundedCase]) -> Finding:
    if hit := find(cases, lambda case: case.graded(Grade.WRONG)):
        cause = _wrong_cause(cases[0].circuit, hit.case, hit.mask)
        return Finding("reference", False, f"Beyond the bound on {hit.evidence}", cause)
    if hit := find(cases, lambda case: case.graded(Grade.LARGE)):
        cure = f"In {hit.case.name} the bound is too wide to tell rounding from a fault. {_bound_cure(hit.case)}"
        return Finding("reference", False, f"It is far off on {hit.evidence}", cure, inconclusive=True)
    widest = cases[0]
    if not np.isfinite(widest.tolerance).all():
        evidence = f"In {widest.name} the bound is infinite, so it proves nothing."
        return Finding("reference", False, evidence, _bound_cure(widest), inconclusive=True)
    within = np.all([case.graded(Grade.ROUNDING) for case in cases], axis=(0, 2))
    evidence = f"{within.sum():,} of the {len(within):,} inputs judged are within the bound of rounding."
    return Finding("reference", True, evidence if within.all() else f"{evidence} Another check describes the rest.")


def _bound_cure(case: Case) -> str:
    if case.dtype == torch.float64:
        return "Centre and scale the data and the leaves, so that the numbers in a density are smaller."
    return f"Audit with dtypes=[torch.float64], and use {case.name} only if you can afford this error."


def _mass(case: BoundedCase) -> Finding:
    results, states = case.results, case.results.inputs.rows_of(STATE)
    if not len(states):
        return Finding("mass", None, f"That takes a small circuit, with at most {MAX_STATES:,} states.")
    totals, whole = log_sum(results.values[case.dtype][states]), "" if case.circuit.normalised else "the circuit's mass"
    found = judge_sum("mass", case, totals, results.log_masses, f"all {len(states):,} states", whole)
    return replace(found, general=True)  # the reference says more about a wrong mass


def log_sum(log_p: np.ndarray) -> np.ndarray:
    return torch.from_numpy(log_p).logsumexp(0).numpy()


def judge_sum(check: str, case: Case, totals: np.ndarray, wanted: np.ndarray, named: str, whole: str = "") -> Finding:
    """The logarithms `totals` [heads] of the `named` terms should be `wanted`, which is 0 or that of the `whole`."""
    head = gap(totals, wanted).argmax()
    distance, (by_rounding, by_weights) = gap(totals, wanted)[head], case.sum_tolerances(wanted[head])
    evidence = f"In {case.name}, {named} sum to {np.exp(totals[head] - wanted[head]):.15g}"
    evidence += f" times {whole}." if whole else "."
    if distance <= by_rounding:
        return Finding(check, True, evidence)
    if distance <= by_weights:
        return Finding(check, False, evidence, _WEIGHTS_CURE, inconclusive=True)
    if totals[head] > wanted[head]:
        return Finding(check, False, evidence, "It creates mass: an epsilon, a clamp, or unnormalised weights.")
    return Finding(check, False, evidence, "It loses mass, or is not defined everywhere.")


def _floor_cause(level: float) -> str:
    return f"A clamp, an epsilon inside a logarithm, or a finite stand-in for -inf. {_known_level(level)}".strip()


def _known_level(level: float) -> str:
    """What a floor is, if it is a number that programmers choose."""
    logs = {f"log 1e-{power}": -power * math.log(10) for power in range(1, 324)}
    for dtype in DTYPES:
        logs[f"the logarithm of {dtype_name(dtype)}'s smallest normal number"] = lowest_normal(dtype)
        logs[f"the logarithm of {dtype_name(dtype)}'s epsilon"] = math.log(2 * unit_roundoff(dtype))
    return next((f"The level is {name}." for name, log in logs.items() if math.isclose(level, log, rel_tol=1e-6)), "")


def _wrong_cause(circuit: Circuit, case: Case, wrong: np.ndarray) -> str:
    usable = np.isfinite(case.value) & np.isfinite(case.truth)
    value, truth, allowed = case.value[usable], case.truth[usable], case.tolerance[usable]
    if not case.results.judged.complete[wrong.any(1)].any():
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
    return "It computes another function: check the order of variables, children and categories, and matrices' axes."
