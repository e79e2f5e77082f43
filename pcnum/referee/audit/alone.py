"""The audit without a circuit: what any distribution's log-likelihood must satisfy."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp
from torch import Tensor

from pcnum.arithmetic.precision import dtype_name, unit_roundoff
from pcnum.circuit.arrays import as_numpy, values_and_mask
from pcnum.referee.audit.candidate import Calls, CandidateError
from pcnum.referee.audit.causes import LEAK, RANDOM, WEIGHTS_CURE, floor_cause, known_level
from pcnum.referee.audit.gradient import check_gradient
from pcnum.referee.audit.inputs import GIVEN, MASKED, MAX_STATES, STATE, inputs_alone
from pcnum.referee.audit.report import Finding, Report, Worst, with_culprit
from pcnum.referee.audit.tolerance import SMALL
from pcnum.referee.tracing.report import CURES

_SOME = 8  # inputs of each kind that are traced, or run in other batches
_MOST_CATEGORIES = 4096


def audit_alone(
    candidate: Callable[..., Any],
    x: Any,
    observed: Any,
    categories: int | Sequence[int] | None,
    dtypes: list[torch.dtype],
    parameters: list[Tensor] | None,
    seed: int,
) -> Report:
    given, mask, sizes = _read(x, observed, categories)
    inputs = inputs_alone(given, mask, sizes, seed)
    with torch.no_grad(), np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        calls = Calls(candidate, inputs, dtypes, None, masked=mask is not None, tensors=not isinstance(x, np.ndarray))
        checks = Checks(calls, dtypes, sizes)
        found = [checks.batch(), checks.nan(), checks.floor(), checks.precision(), checks.traced()]
        found += [checks.mass(), checks.marginals(), check_gradient(calls, parameters, seed)]
        if calls.crash:
            found.append(Finding("exception", False, calls.crash, "It does not take every valid input."))
        own = len(calls.inputs) - len(given)
        scope = (
            f"{len(given):,} inputs of yours and {own:,} of the audit's, in {' and '.join(map(dtype_name, dtypes))}. "
            "Without a circuit, code that rightly computes another distribution passes."
        )
        report = Report(found, checks.worst(), checks.errors(), scope, has_circuit=False)
    return report if report.passed else with_culprit(report, checks.culprit)


def _read(x: Any, observed: Any, categories: Any) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    if isinstance(x, pd.DataFrame | str | PurePath):
        raise ValueError("without a circuit, x must be an array or a tensor; for a table, pass read_data(table).x")
    given, present = values_and_mask(x, "x")
    if given.ndim < 2 or not given.size:
        raise ValueError(
            f"x must hold at least one input, as [batch, variables], and has the shape {list(given.shape)}"
        )
    variables, sizes = given[0].size, np.asarray(0 if categories is None else categories).ravel()
    if (
        sizes.dtype.kind not in "iu"
        or len(sizes) not in (1, variables)
        or not 0 <= min(sizes) <= max(sizes) <= _MOST_CATEGORIES
    ):
        raise ValueError(
            f"categories must be a whole number from 0 to {_MOST_CATEGORIES:,}, or one for each of the {variables:,} "
            f"variables, not {categories!r:.80}"
        )
    sizes, mask = np.resize(sizes.astype(np.int64), variables), given == given  # NaN is a missing cell
    if present is not None:
        mask = mask & present
    if observed is not None:
        wanted = as_numpy(observed, "observed")
        if wanted.dtype != bool or wanted.shape not in (given.shape, given.shape[1:]):
            raise ValueError(
                f"observed must be a boolean mask that is shaped like x, {list(given.shape)}, or like one row"
            )
        mask = mask & wanted
    flat = given.reshape(len(given), -1).astype(float)
    wrong = mask.reshape(flat.shape) & (sizes > 0) & ((flat < 0) | (flat >= sizes) | (flat != flat.round()))
    if wrong.any():
        row, variable = np.argwhere(wrong)[0]
        raise ValueError(
            f"x[{row}] has {flat[row, variable]:g} for variable {variable}, "
            f"whose categories are 0 to {sizes[variable] - 1}"
        )
    return given, None if observed is None and mask.all() else mask, sizes


def _gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(same, 0, np.nan_to_num(np.abs(first - second), nan=math.inf, posinf=math.inf))


class Checks:
    """The widest dtype stands in for the truth. With no bound to go by, `allowed` is what long sums usually round."""

    def __init__(self, calls: Calls, dtypes: list[torch.dtype], sizes: np.ndarray) -> None:
        self.calls, self.inputs, self.sizes = calls, calls.inputs, sizes
        self.wide, self.narrow = dtypes[0], dtypes[-1]
        self.values = calls.screen = calls.values[self.wide]
        self.gaps = _gap(calls.values[self.narrow], self.values)
        finite = self.values[np.isfinite(self.values)]
        self.is_single = self.wide == torch.float32 or bool(
            finite.any() and (finite.astype(np.float32) == finite).all()
        )
        lowest = np.argsort(self.values.min(1))
        rows = [self.inputs.rows_of(GIVEN)[:_SOME], lowest[:_SOME], np.argsort(-self.gaps.max(1))[:_SOME]]
        self.some = np.unique(np.concatenate([*rows, np.flatnonzero(np.isnan(self.values).any(1))[:1]]))
        self.culprit = calls.culprit(self.some, dtypes[0] if self.narrow.itemsize < 4 else self.narrow)

    def allowed(self, dtype: torch.dtype, values: np.ndarray) -> np.ndarray:
        unit = max(unit_roundoff(dtype), unit_roundoff(torch.float32) if self.is_single else 0)
        size = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
        return (32 + 4 * math.sqrt(len(self.sizes))) * unit * (1 + len(self.sizes) + size)

    def batch(self) -> Finding:
        for dtype, values in self.calls.values.items():
            batches = {"in another batch": [self.some[::-1]], "alone": np.split(self.some, len(self.some))}
            for how, rows in ((how, rows) for how, several in batches.items() for rows in several):
                try:
                    first, again = (self.calls.call(rows, dtype) for _ in range(2))
                except CandidateError as error:
                    return Finding("batch", False, f"In another batch, {error}.", "It takes only some sizes of batch.")
                for other, when, cause in ((again, "twice", RANDOM), (values[rows], how, LEAK)):
                    changed = _gap(first, other) > 2 * self.allowed(dtype, first)
                    if changed.any():
                        row, head = np.argwhere(changed)[0]
                        name, pair = self.inputs.name(rows[row]), f"{other[row, head]:.10g} and {first[row, head]:.10g}"
                        return Finding("batch", False, f"Run {when} in {dtype_name(dtype)}, {name} gets {pair}.", cause)
        return Finding("batch", True, "An input gets the same result alone, among others and twice.")

    def nan(self) -> Finding:
        for dtype, values in self.calls.values.items():
            rows = np.flatnonzero(~(values < math.inf).all(1))
            if len(rows):
                first = self.inputs.name(rows[0])
                evidence = f"In {dtype_name(dtype)}, {len(rows):,} inputs get NaN or +inf, and the first is {first}."
                return Finding("NaN", False, evidence, CURES["NaN"][1])
        return Finding("NaN", True, "No result is NaN or +inf.")

    def floor(self) -> Finding:
        """Different inputs share the lowest result, and a guard is at work or the level is one that people choose."""
        complete = self.inputs.observed.reshape(len(self.inputs), -1).all(1)
        values = self.values[complete]
        level = float(np.nanmin(values, initial=0))
        flat = (values <= level + 1e-6 * (1 + abs(level))).any(1)
        count = len(np.unique(self.inputs.x[complete][flat], axis=0))
        is_guarded = self.culprit is not None and self.culprit.symptom == "guard"
        if -math.inf < level < 0 and (count > 1 or is_guarded):
            is_chosen = bool(known_level(level)) and not np.isclose(level, -np.log(self.sizes.clip(1)).sum())
            evidence = f"No result is below {level:.6g}, and {count:,} different inputs get that."
            if is_chosen or level == round(level) or (is_guarded and count > 1):
                return Finding("floor", False, evidence, floor_cause(level))
        return Finding("floor", True, f"None was found. The least likely input gets log p = {level:.6g}.")

    def precision(self) -> Finding:
        if self.wide == self.narrow:
            return Finding("precision", None, "It takes two dtypes to compare.")
        if self.is_single and self.wide == torch.float64:
            cure = "Compute in the dtype that is asked for, so that float64 can judge float32."
            return Finding(
                "precision", False, "Its float64 results have only float32's digits.", cure, inconclusive=True
            )
        evidence = f"{self.worst().description[0].upper()}{self.worst().description[1:]}."
        beyond = self.gaps > self.allowed(self.narrow, self.values)
        if not beyond.any():
            return Finding("precision", True, evidence)
        is_certain = (beyond & (self.gaps > SMALL))[self.inputs.rows_of(GIVEN)].any()
        cause = (
            f"In {dtype_name(self.narrow)} it loses more than rounding usually does: it is out of range, or cancels."
        )
        return Finding("precision", False, evidence, cause, inconclusive=not is_certain)

    def traced(self) -> Finding:
        culprit = self.culprit
        if not self.calls.is_torch:
            return Finding("trace", None, "Only a candidate that returns tensors is traced.")
        if culprit is None or (culprit.symptom in ("cancellation", "rounding") and culprit.effect < SMALL):
            return Finding("trace", True, f"On {len(self.some)} inputs, no line spoils the result.")
        evidence = f"Line {culprit.line} stands out from ordinary rounding."
        # A floor on a variance belongs to the model, and the audit's own inputs may be out of a sound scheme's range.
        return Finding("trace", False, evidence, culprit.cure, general=True, inconclusive=culprit.symptom != "narrow")

    def mass(self) -> Finding:
        states = self.values[self.inputs.rows_of(STATE)]
        if not len(states):
            return Finding("mass", None, f"That takes `categories`, and at most {MAX_STATES:,} states.")
        totals = logsumexp(states, 0)
        total = totals[_gap(totals, np.zeros_like(totals)).argmax()]
        evidence = f"In {dtype_name(self.wide)}, all {len(states):,} states sum to {np.exp(total):.15g}."
        cause = "It creates probability mass: an epsilon, a clamp, or weights that are not normalised."
        return self._sum("mass", abs(total), 0, evidence, cause if total > 0 else "It loses probability mass.")

    def marginals(self) -> Finding:
        rows = self.inputs.rows_of(MASKED)
        if not len(rows):
            return Finding("marginals", None, "Pass `observed` to have them checked.")
        counts = self.inputs.observed[rows].reshape(len(rows), -1)
        pairs, start = [(rows[0], np.zeros_like(self.values[0]))], 1
        while start < len(rows):
            size = self.sizes[(counts[start] != counts[start + 1]).argmax()]
            pairs.append((rows[start], logsumexp(self.values[rows[start + 1 : start + 1 + size]], 0)))
            start += 1 + size
        places = itertools.product(pairs, range(self.values.shape[1]))
        found = [(self.values[row, head], total[head], row) for (row, total), head in places]
        value, total, row = max(found, key=lambda item: _gap(*item[:2]) / self.allowed(self.wide, item[1]))
        evidence = (
            f"Of {len(pairs)} marginals, the farthest from its sum is {self.inputs.name(row)}, "
            f"with {value:.10g} for {total:.10g}."
        )
        cause = "An epsilon, a clamp or unnormalised weights change the mass, or a leaf that is not observed is not 1."
        return self._sum("marginals", float(_gap(value, total)), total, evidence, cause)

    def _sum(self, check: str, gap: float, total: float, evidence: str, cause: str) -> Finding:
        if gap <= 16 * self.allowed(self.wide, np.array(total)) and gap <= self.allowed(torch.float32, np.array(total)):
            return Finding(check, True, evidence)
        if gap <= 8 * unit_roundoff(torch.float32) * len(self.sizes):
            return Finding(check, False, evidence, WEIGHTS_CURE, inconclusive=True)
        return Finding(check, False, evidence, cause)

    def worst(self) -> Worst:
        """The input on which the dtypes differ most, and one of the user's if any of them is far off."""
        excess = self.gaps / self.allowed(self.narrow, self.values)
        given = excess[self.inputs.rows_of(GIVEN)]
        row, head = map(int, np.unravel_index((given if given.max() > 1 else excess).argmax(), excess.shape))
        value, truth = float(self.calls.values[self.narrow][row, head]), float(self.values[row, head])
        narrow, wide = dtype_name(self.narrow), dtype_name(self.wide)
        text = f"in {narrow}, {self.inputs.name(row)} gets {value:.10g}"
        text += f", and in {wide} {truth:.10g}" if narrow != wide else ""
        place = row if self.inputs.kind[row] == GIVEN else None
        return Worst(place, self.inputs.x[row], self.inputs.observed[row], narrow, head, value, truth, text)

    def errors(self) -> pd.DataFrame:
        rows, heads = np.repeat(self.some, self.values.shape[1]), np.tile(range(self.values.shape[1]), len(self.some))
        value, truth = self.calls.values[self.narrow][rows, heads], self.values[rows, heads]
        columns = {"input": list(map(self.inputs.name, rows)), "head": heads, "dtype": dtype_name(self.narrow)}
        numbers = {"value": value, "truth": truth, "error": np.where(value == truth, 0, value - truth)}
        return pd.DataFrame(columns | numbers | {"tolerance": self.allowed(self.narrow, truth)})
