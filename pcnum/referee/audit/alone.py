"""An audit without a circuit: a candidate is held against its own widest dtype, and against sums of its results."""

import math
from dataclasses import replace

import numpy as np
import torch

from pcnum.arithmetic.precision import dtype_name, unit_roundoff
from pcnum.referee.audit import checks, tolerance
from pcnum.referee.audit.grades import Case, Grade, Results, fits_float32, gap
from pcnum.referee.audit.inputs import MASKED, MAX_STATES, STATE
from pcnum.referee.audit.report import Finding
from pcnum.referee.audit.variables import Sum, Variables
from pcnum.referee.tracing.report import Culprit

_GRID_ERROR = 1e-3  # of an integral that passes
_EDGE_ERROR = 0.04  # of an integral over a density with edges, as a uniform one has, where both grids err alike
SUPPORT = "If its density ends before there, return -inf beyond the end. If not, add such an input to x."
_U32 = unit_roundoff(torch.float32)


class CaseAlone(Case):
    """The tolerance is what a long sum usually rounds, and no proof. So only large errors on given inputs are wrong."""

    def __init__(self, results: Results, dtype: torch.dtype, variables: Variables, culprit: Culprit | None) -> None:
        super().__init__(results, dtype)
        self.variables, self.culprit, wide = variables, culprit, next(iter(results.values))
        self.against = "" if dtype == wide else f"in {dtype_name(wide)}"
        self.is_single = wide == torch.float32 or fits_float32(results.screen)
        # The errors of n terms have both signs, and so grow as √n. The terms may be larger than their sum, by about n.
        self.terms, gaps = len(variables.sizes), gap(self.value, self.truth)
        self.roundings = 32 + 4 * math.sqrt(self.terms)
        self.unit = max(unit_roundoff(dtype), _U32 if self.is_single else 0)
        self.tolerance = self.roundings * self.unit * (1 + self.terms + tolerance.size(self.truth))
        self.grade = np.where(self.given & (gaps > tolerance.SMALL), Grade.WRONG, Grade.LARGE)
        self.grade[gaps <= self.tolerance] = Grade.ROUNDING
        self.grade[~(self.value < math.inf)] = Grade.WRONG

    def lifted_to(self, level: float, is_customary: bool) -> str:
        """A true distribution can have ties at its lowest value too. So it takes a guard, or a chosen level."""
        inputs = self.results.inputs
        flat = inputs.complete & (self.results.values[self.dtype] <= level + 1e-6 * (1 + abs(level))).any(1)
        count = len(np.unique(inputs.x[flat], axis=0))
        is_guarded = self.culprit is not None and self.culprit.symptom == "guard"
        is_uniform = np.isclose(level, -np.log(self.variables.sizes.clip(1)).sum())  # as log 1e-n is, for ten values
        is_chosen = (is_customary and not is_uniform) or level == round(level)
        is_floor = (is_guarded or is_chosen) if count > 1 else (is_guarded and is_chosen)
        return f"{count:,} different inputs get that" if is_floor else ""

    def sum_tolerances(self, log_sum: float) -> tuple[float, float]:
        # float64 has room for a wide margin. float32 gets none, since what each variable adds to the mass multiplies.
        size = 1 + float(tolerance.size(log_sum))
        by_rounding = self.roundings * min(16 * self.unit * (self.terms + size), _U32 * size)
        # A variable's n values have logarithms of about log n, and those may have been rounded to float32.
        return by_rounding, 8 * _U32 * (1 + np.log(self.variables.points.clip(1))).sum()


def cases_alone(results: Results, variables: Variables) -> list[CaseAlone]:
    # In 16 bits nearly every line loses digits.
    culprit = results.culprit(results.rows, [dtype for dtype in results.values if dtype.itemsize >= 4][-1])
    if culprit and culprit.symptom in ("cancellation", "rounding") and culprit.effect < tolerance.SMALL:
        culprit = None
    return [CaseAlone(results, dtype, variables, culprit) for dtype in results.values]


def checks_alone(cases: list[CaseAlone], sums: dict[str, list[Sum]]) -> list[Finding]:
    """Only the widest dtype shows a floor, since underflow can make one in the others."""
    widest = cases[0]
    marginals = _marginals(widest, sums[MASKED])
    mass = _mass(widest, sums[STATE], marginals)
    floor = checks.floor([widest])
    least = math.exp(min(widest.truth.min(), 0))
    if mass.passed and widest.variables.sizes.all() and least > 100 * widest.sum_tolerances(0)[0]:
        floor = Finding("floor", True, "A floor as high as the least likely state would have shown in the mass.")
    return [checks.batch(cases), _nan(cases), floor, _precision(cases), _traced(widest), mass, marginals]


def _nan(cases: list[CaseAlone]) -> Finding:
    found, results = checks.nan(cases), cases[0].results
    is_lost = np.any([~(values < math.inf) for values in results.values.values()], axis=(0, 2))
    if is_lost.any() and cases[0].variables.may_be_outside(results.inputs.x[is_lost]).all():
        return replace(found, cause=SUPPORT, inconclusive=True)
    return found


def _precision(cases: list[CaseAlone]) -> Finding:
    """With no truth, all that is known of an error is the distance between two dtypes."""
    wide, narrow = cases[0], cases[-1]
    if wide is narrow:
        return checks.ONE_DTYPE
    if wide.is_single and wide.dtype == torch.float64:
        cure = "Compute in the dtype that is asked for, so that float64 can judge float32."
        return Finding("precision", False, "Its float64 results have only float32's digits.", cure, inconclusive=True)
    if hit := checks.find([narrow], lambda case: gap(case.value, case.truth) > case.tolerance):
        cause = f"In {narrow.name} it loses more than rounding usually does: it is out of range, cancels or is clamped."
        is_wrong = narrow.failed[hit.mask].any()
        return Finding("precision", False, f"The dtypes differ on {hit.evidence}", cause, inconclusive=not is_wrong)
    return Finding("precision", True, f"The dtypes agree on the {len(narrow.value)} inputs judged.")


def _traced(case: CaseAlone) -> Finding:
    if not case.results.is_torch:
        return Finding("trace", None, "Only a candidate that returns tensors is traced.")
    if (culprit := case.culprit) is None:
        return Finding("trace", True, f"On {len(case.value)} inputs, no line spoils the result.")
    evidence = f"Line {culprit.line} stands out from ordinary rounding."
    cure = culprit.cure or "See whether the line that the trace blames is meant to do that."
    # A floor on a variance belongs to the model, and the audit's own inputs may be out of a sound scheme's range.
    return Finding("trace", False, evidence, cure, general=True, inconclusive=culprit.symptom != "narrow")


def _mass(case: CaseAlone, states: list[Sum], marginals: Finding) -> Finding:
    """Every other check can pass with any total mass. So this one is inconclusive unless something bears on that."""
    results, variables = case.results, case.variables
    if states and not results.crash:
        grid = " of a grid" if variables.is_real.any() else ""
        return _judge("mass", case, STATE, states[0], f"all {len(results.inputs.rows_of(STATE)):,} states{grid}")
    evidence = "Nothing that was tried bears on the total mass."
    if not variables.is_real.any():
        rows = np.flatnonzero(results.inputs.complete)
        rows = rows[np.unique(results.inputs.x[rows], axis=0, return_index=True)[1]]
        total = checks.log_sum(results.screen[rows]) if len(rows) else results.log_masses
        found = checks.judge_sum("mass", case, total.clip(min=0), results.log_masses, f"{len(rows):,} distinct inputs")
        if total.max() > 0 and not found.passed:
            if variables.are_discrete:
                return found
            evidence = f"{found.evidence} That is a fault unless they are densities."
    if marginals.passed is not None and variables.points.all():
        return Finding("mass", None, "There are too many states, so the marginals stand in.")
    cure = f"Pass a mask `observed` to marginalise with, an instance with at most {MAX_STATES:,} states, or a circuit."
    if not variables.points.all():
        cure = f"Give `categories`, so that every variable can be summed over. {cure}"
    return Finding("mass", False, evidence, cure, general=True, inconclusive=True)


def _marginals(case: CaseAlone, sums: list[Sum]) -> Finding:
    """With nothing observed the probability is 1, and any other marginal is the sum over its variable's values."""
    if not sums or case.results.crash:
        return Finding("marginals", None, "Pass `observed` to have them checked.")
    found = [_judge("marginals", case, MASKED, sums[0], "the states under an empty mask")]
    found += [_judge("marginals", case, MASKED, link, "one variable's values") for link in sums[1:]]
    if off := sorted((finding for finding in found if not finding.passed), key=lambda finding: finding.inconclusive):
        return replace(off[0], evidence=f"{len(off):,} of {len(found):,} sums are off. {off[0].evidence}")
    summed = f"{len(sums) - 1:,} of the {len(case.variables.sizes):,} variables"
    return Finding("marginals", True, f"An empty mask gets the probability 1, and the sums over {summed} agree.")


def _judge(check: str, case: CaseAlone, kind: str, terms: Sum, named: str) -> Finding:
    results, rows = case.results, case.results.inputs.rows_of(kind)[terms.terms]
    wanted, whole = results.log_masses, ""
    if terms.terms.start:
        wanted, whole = results.screen[rows[0] - 1], "their marginal"
    weighted = results.screen[rows, None] + np.log(terms.weights.T[..., None])  # [terms, 2 grids, heads]
    total = np.logaddexp(*checks.log_sum(weighted)) - math.log(2)
    found = checks.judge_sum(check, case, total, wanted, named, whole)
    if found.passed or (terms.weights == 1).all():
        return found
    if (gap(total, wanted) <= _GRID_ERROR).all():
        return Finding(check, True, found.evidence)
    # A grid can miss mass, in a tail or a narrow peak. It finds too much only at a peak, and then the two disagree.
    outside = case.variables.may_be_outside(results.inputs.x[rows])
    grids = checks.log_sum(weighted[~outside])
    allowed = _EDGE_ERROR if outside.any() or np.isinf(results.screen[rows]).any() else _GRID_ERROR
    if (np.logaddexp(*grids) - math.log(2) - wanted > allowed + 10 * gap(*grids)).any():
        return found
    cure = "The grid may miss a peak, an edge or a far tail. Pass inputs that spread as the model does, or a circuit."
    if outside.any() and not (total - wanted < _EDGE_ERROR).all():
        cure = f"The grid reaches below 0 or above 1, and your inputs do not. {SUPPORT}"
    return Finding(check, False, found.evidence, cure, inconclusive=True)
