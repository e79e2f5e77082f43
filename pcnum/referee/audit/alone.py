"""What a candidate is held against if there is no circuit: its own results in the widest dtype."""

import math
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcnum.arithmetic.precision import dtype_name, unit_roundoff
from pcnum.circuit.arrays import TableValues, values_and_mask
from pcnum.circuit.evidence import Evidence
from pcnum.referee.audit.candidate import Calls
from pcnum.referee.audit.grades import Case, Grade, gap
from pcnum.referee.audit.inputs import GIVEN, inputs_alone
from pcnum.referee.audit.tolerance import SMALL
from pcnum.reference.truth import Truth

_SOME = 8  # inputs of each kind that are judged
_MOST_CATEGORIES = 4096


class ResultsAlone(Calls):
    """The widest dtype stands in for the truth. `sizes` are the variables' numbers of values, or 0."""

    def __init__(
        self,
        candidate: Callable[..., Any],
        x: Any,
        observed: Any,
        categories: Any,
        dtypes: list[torch.dtype],
        seed: int,
    ) -> None:
        evidence, self.sizes = _read(x, observed, categories)
        inputs, masked = inputs_alone(evidence.x, evidence.observed, self.sizes, seed), evidence.observed is not None
        super().__init__(candidate, inputs, dtypes, None, masked=masked, tensors=not isinstance(x, np.ndarray))
        self.wide, narrow = dtypes[0], dtypes[-1]
        self.screen = self.values[self.wide]
        finite = self.screen[np.isfinite(self.screen)]
        fits_float32 = bool(finite.any() and (finite.astype(np.float32) == finite).all())
        self.is_single = self.wide == torch.float32 or fits_float32
        self.rows = self._doubtful(narrow)
        self.judged, self.truth = self.inputs.take(self.rows), Truth.of(self.screen[self.rows])
        # In 16 bits every line is narrow, and none stands out.
        self.blamed = self.culprit(self.rows, self.wide if narrow.itemsize < 4 else narrow)

    def allowed(self, dtype: torch.dtype, log_p: Any) -> np.ndarray:
        """With no bound to go by, this is what a long sum usually rounds.

        The errors of n terms have both signs, and so grow as √n. The terms may be larger than their sum, by about n.
        """
        unit = max(unit_roundoff(dtype), unit_roundoff(torch.float32) if self.is_single else 0)
        terms, size = len(self.sizes), np.abs(np.nan_to_num(log_p, posinf=0, neginf=0))
        return (32 + 4 * math.sqrt(terms)) * unit * (1 + terms + size)

    def _doubtful(self, narrow: torch.dtype) -> np.ndarray:
        """The first inputs, the least likely, those on which the dtypes differ most, and one for each way to fail."""
        given, gaps = self.inputs.rows_of(GIVEN), gap(self.values[narrow], self.screen)
        chosen = [given[:_SOME], np.argsort(self.screen.min(1))[:_SOME], np.argsort(-gaps.max(1))[:_SOME]]
        chosen += [np.flatnonzero(~(values < math.inf).all(1))[:1] for values in self.values.values()]
        allowed = self.allowed(narrow, self.screen)
        for excess in (gaps / allowed, (gaps / allowed)[given], (gaps / np.maximum(allowed, SMALL))[given]):
            chosen.append(excess.max(1).argmax(keepdims=True))
        return np.unique(np.concatenate(chosen))


class CaseAlone(Case):
    """The tolerance is no proof. So only a large error on a user's input is wrong, and others are in doubt."""

    results: ResultsAlone

    def __init__(self, results: ResultsAlone, dtype: torch.dtype) -> None:
        super().__init__(results, dtype)
        self.against = "" if dtype == results.wide else f"in {dtype_name(results.wide)}"
        self.tolerance = self.small = results.allowed(dtype, self.truth)
        gaps = gap(self.value, self.truth)
        self.grade = np.where(self.given & (gaps > SMALL), Grade.WRONG, Grade.LARGE)
        self.grade[gaps <= self.tolerance] = Grade.ROUNDING
        self.complete = results.inputs.observed.reshape(len(results.inputs), -1).all(1)

    @property
    def failed(self) -> np.ndarray:
        return self.graded(Grade.WRONG) | ~(self.value < math.inf)

    def could_be_right(self, value: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.zeros(value.shape, bool)

    def lowest(self) -> float:
        return float(np.nanmin(self.results.values[self.dtype][self.complete], initial=0))

    def lifted_to(self, level: float, is_customary: bool) -> str:
        """A true distribution can have ties at its lowest value too. So it takes a guard, or a chosen level."""
        results = self.results
        flat = self.complete & (results.values[self.dtype] <= level + 1e-6 * (1 + abs(level))).any(1)
        count = len(np.unique(results.inputs.x[flat], axis=0))
        is_guarded = results.blamed is not None and results.blamed.symptom == "guard"
        is_uniform = np.isclose(level, -np.log(results.sizes.clip(1)).sum())  # ten values give log 1e-1 a variable
        is_chosen = (is_customary and not is_uniform) or level == round(level)
        is_floor = (is_guarded or is_chosen) if count > 1 else (is_guarded and is_chosen)
        return f"{count:,} different inputs get that" if is_floor else ""

    def sum_tolerances(self, log_sum: float) -> tuple[float, float]:
        # float64 has room for a wide margin, but no dtype gets more than float32's own allowance.
        own, in_float32 = (float(self.results.allowed(dtype, log_sum)) for dtype in (self.dtype, torch.float32))
        return min(16 * own, in_float32), 8 * unit_roundoff(torch.float32) * len(self.results.sizes)


def _read(x: Any, observed: Any, categories: Any) -> tuple[Evidence, np.ndarray]:
    """With no circuit to say how many variables there are, `x` does."""
    if isinstance(x, pd.DataFrame | str | PurePath):
        raise ValueError("without a circuit, x must be an array or a tensor; for a table, pass read_data(table).x")
    given, present = values_and_mask(x, "x")
    if given.ndim < 2 or not given.size:
        raise ValueError(f"x must hold at least one input, as [batch, variables], not {list(given.shape)}")
    variables, sizes = given[0].size, np.asarray(0 if categories is None else categories).ravel()
    are_counts = sizes.dtype.kind in "iu" and ((sizes >= 0) & (sizes <= _MOST_CATEGORIES)).all()
    if not are_counts or len(sizes) not in (1, variables):
        raise ValueError(
            f"categories must be a whole number from 0 to {_MOST_CATEGORIES:,}, or one for each of the {variables:,} "
            f"variables, not {categories!r:.80}"
        )
    if np.isnan(given).any():  # a missing cell
        present = ~np.isnan(given) if present is None else present & ~np.isnan(given)
    sizes = np.resize(sizes.astype(np.int64), variables)
    return Evidence.without_circuit(TableValues(given, present), observed, sizes), sizes
