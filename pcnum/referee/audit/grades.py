"""What can explain each error that the reference has measured."""

import math
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pcnum.arithmetic.precision import dtype_name
from pcnum.referee.audit import tolerance
from pcnum.referee.audit.inputs import GIVEN
from pcnum.referee.audit.results import Results
from pcnum.reference.truth import Truth

_DOUBLINGS = 3 * math.log(2)  # rounding to a subnormal number at most doubles a value


class Grade(IntEnum):
    ROUNDING = 0  # small, and within the bound of rounding
    LARGE = 1  # within that bound only because the bound is large
    UNDERFLOW = 2  # too low, within the bound of a scheme that is out of its range
    SUBNORMAL = 3  # too high, as far as rounding to subnormal numbers goes
    OVERFLOW = 4  # NaN or +inf, where a value can overflow
    WEIGHTS = 5  # beyond float64's bound, by what weights kept in float32 would cost
    WRONG = 6


OUT_OF_RANGE = (Grade.UNDERFLOW, Grade.SUBNORMAL, Grade.OVERFLOW)


class Case:
    """One dtype's results on the judged inputs. Every array is [inputs, heads]."""

    def __init__(self, results: Results, dtype: torch.dtype) -> None:
        self.results, self.dtype, self.name = results, dtype, dtype_name(dtype)
        self.value, self.truth = results.values[dtype][results.rows], results.truth.high
        self.size = np.abs(np.nan_to_num(self.truth, neginf=0))
        self.small = tolerance.small(self.size, dtype)
        self.given = np.broadcast_to((results.judged.kind == GIVEN)[:, None], self.value.shape)
        self.linear = results.may_be_linear(dtype)
        self.tolerance = tolerance.rounding(results.circuit, results.judged, dtype)
        self.error, self.grade = self.errors(self.value), self.grades(self.value)
        within_bound = self.grade == Grade.ROUNDING
        self.grade[within_bound & ~self._small_errors(within_bound)] = Grade.LARGE
        if self._weights_explain():
            self.grade[self.grade == Grade.WRONG] = Grade.WEIGHTS
        self.harmless = self._harmless()

    @property
    def failed(self) -> np.ndarray:
        """What is wrong, or lost on one of the user's inputs. The audit's own may be out of a sound scheme's range."""
        return (self.grade == Grade.WRONG) | (self.graded(Grade.UNDERFLOW, Grade.OVERFLOW) & self.given)

    @property
    def doubtful(self) -> np.ndarray:
        """What neither fails nor passes."""
        return (self.grade != Grade.ROUNDING) & ~self.failed & ~self.harmless

    def unclear(self) -> np.ndarray:
        """Of all the inputs, judged or not: True for a large error, unless this dtype has failed."""
        results = self.results
        small = tolerance.small(np.abs(np.nan_to_num(results.screen, neginf=0)), self.dtype)
        large = ~(np.abs(results.differences(self.dtype)) <= np.maximum(small, tolerance.LARGE))
        large[results.rows] = self.doubtful & ~self.graded(Grade.WEIGHTS)
        return large.any(1) & ~self.failed.any()

    def graded(self, *grades: Grade) -> np.ndarray:
        return np.isin(self.grade, grades)

    def errors(self, value: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        return Truth(self.truth[rows], self.results.truth.low[rows]).error_of(value)

    def grades(self, value: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """Which bound each value is within. `LARGE` and `WEIGHTS` are left to the caller."""
        error, allowed = self.errors(value, rows), self.tolerance[rows]
        near = np.isfinite(error) & (np.abs(error) <= allowed)
        if near.all():
            return np.full(value.shape, Grade.ROUNDING)
        up, down = (side[rows] + allowed for side in self.range_bounds)
        # The bound lets any lost value rise to the smallest number, which rounding to nearest seldom does. So a rise
        # must also be one that a scheme shows, or a plain probability that is stuck among the subnormal numbers.
        stuck = self.linear & (value < tolerance.lowest_normal(self.dtype))
        raised = (error <= up) & ((error <= self.likely_rise[rows] + allowed) | stuck)
        conditions = {
            Grade.ROUNDING: near,
            Grade.WRONG: self.truth[rows] == -math.inf,
            Grade.OVERFLOW: ~(value < math.inf) & (up == math.inf),
            Grade.UNDERFLOW: (error < 0) & (error >= -down),
            Grade.SUBNORMAL: (error > 0) & raised,
        }
        return np.select(list(conditions.values()), list(conditions), Grade.WRONG)

    @cached_property
    def range_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return tolerance.underflow(self.results.circuit, self.results.judged, self.dtype, self.linear)

    @cached_property
    def weights_tolerance(self) -> np.ndarray:
        allowed = tolerance.float32_weights(self.results.circuit, self.results.judged, self.size)
        return np.minimum(allowed, tolerance.small(self.size, torch.float32))

    @cached_property
    def scheme_errors(self) -> np.ndarray:
        """[schemes, inputs, heads]: the errors of pcnum's own schemes in this dtype."""
        return self.errors(tolerance.scheme_results(self.results.circuit, self.results.judged, self.dtype, self.linear))

    @cached_property
    def likely_rise(self) -> np.ndarray:
        """How far subnormal numbers raise a result: twice as far as in any of the schemes, and a few doublings more."""
        rises = np.where(np.isfinite(self.scheme_errors), self.scheme_errors, 0)
        return 2 * rises.max(0).clip(min=0) + _DOUBLINGS

    def _small_errors(self, among: np.ndarray) -> np.ndarray:
        """The small errors `among` these places. Up to `LARGE` counts as small if the schemes round about as badly."""
        off = np.abs(self.error)
        small = among & (off <= self.small)
        if (small == among).all():
            return small
        ours = np.abs(self.scheme_errors)
        rounding = ours.max(initial=0, where=np.isfinite(ours) & (ours <= self.tolerance))
        return small | (among & (off <= min(4 * rounding, tolerance.LARGE)))

    def _harmless(self) -> np.ndarray:
        """The errors of range that pass: small ones on the audit's own inputs, where pcnum's schemes err too."""
        among = self.graded(Grade.UNDERFLOW, Grade.SUBNORMAL) & ~self.given
        if not among.any():
            return among
        return self._small_errors(among) & ~(np.abs(self.scheme_errors) <= self.tolerance / 16).all(0)

    def _weights_explain(self) -> bool:
        """True if weights kept in float32 can explain all that is wrong in float64, and nothing points elsewhere."""
        wrong, results = self.grade == Grade.WRONG, self.results
        if self.dtype != torch.float64 or not wrong.any():
            return False
        if not (np.abs(self.error) <= self.weights_tolerance)[wrong].all():
            return False
        rounded = tolerance.with_float32_weights(results.circuit, results.judged)
        if (np.abs(self.value[wrong] - rounded[wrong]) <= 2 * self.tolerance[wrong]).all():
            return True
        with np.errstate(over="ignore"):
            all_in_float32 = (self.value.astype(np.float32) == self.value).all()
        return not all_in_float32 and not self._looks_like_epsilon()

    def _looks_like_epsilon(self) -> bool:
        """An epsilon only adds: less than a rounded weight would, or amounts of many sizes, far more to some inputs."""
        if (self.error[self.graded(Grade.WRONG)] < 0).any():
            return False
        errors = self.results.differences(self.dtype)
        errors = errors[np.isfinite(errors) & (errors > 0)]
        if errors.max(initial=0) < 1e-3 * torch.finfo(torch.float32).eps:
            return True
        sizes = np.unique(np.log(errors).round(1))  # a few weights that were all rounded up give a few sizes
        return bool(len(sizes) >= 8 and errors.max() > 20 * np.median(errors))

    def worst(self, among: np.ndarray) -> tuple[int, int]:
        """The largest error for its tolerance, on one of the user's inputs if any is `among` the places."""
        if (among & self.given).any():
            among = among & self.given
        limit = np.minimum(self.tolerance, self.small)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            excess = np.nan_to_num(np.where(self.error == 0, 0, np.abs(self.error) / limit), nan=math.inf)
        row, head = np.unravel_index(np.where(among, excess, -1).argmax(), among.shape)
        return int(row), int(head)

    def input_name(self, row: int) -> str:
        return self.results.inputs.name(self.results.rows[row])

    def describe(self, place: tuple[int, int]) -> str:
        name, error = self.input_name(place[0]), self.error[place]
        if self.value.shape[1] > 1:
            name += f", head {place[1]},"
        text = f"in {self.name}, {name} gets {self.value[place]:.10g}, and the truth is {self.truth[place]:.10g}"
        if np.isfinite(error) and error != 0:
            side = "high" if error > 0 else "low"
            text += f": {abs(error):.3g} nats too {side}, where rounding explains {self.tolerance[place]:.2g}"
        return text
