"""What a candidate's results are held against, and what can explain each error."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pcnum.arithmetic.precision import dtype_name, unit_roundoff
from pcnum.arithmetic.queries import log_likelihood
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.referee.audit import tolerance
from pcnum.referee.audit.candidate import Calls
from pcnum.referee.audit.inputs import DRAW, GIVEN, HARD, MASKED, STATE, audit_inputs
from pcnum.reference.truth import Truth, true_log_likelihood

_FIRST, _EACH_WAY = 16, 2  # the reference judges the user's first inputs, and the worst in each way to be wrong
_DOUBLINGS = 3 * math.log(2)  # rounding to a subnormal number at most doubles a value
_FAR = 20  # nats


class Grade(IntEnum):
    ROUNDING = 0  # small, and within the bound of rounding
    LARGE = 1  # within that bound only because the bound is large
    UNDERFLOW = 2  # too low, within the bound of a scheme that is out of its range
    SUBNORMAL = 3  # too high, as far as rounding to subnormal numbers goes
    OVERFLOW = 4  # NaN or +inf, where a value can overflow
    WEIGHTS = 5  # beyond float64's bound, by what weights kept in float32 would cost
    WRONG = 6


OUT_OF_RANGE = (Grade.UNDERFLOW, Grade.SUBNORMAL, Grade.OVERFLOW)


def gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance of two results. Equal infinities have none, nor has NaN on both sides. One NaN is infinitely far."""
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(invalid="ignore"):
        return np.where(same, 0, np.nan_to_num(np.abs(first - second), nan=math.inf, posinf=math.inf))


class Case(ABC):
    """One dtype's results on the judged inputs, as the checks see them. Every array is [inputs, heads]."""

    tolerance: np.ndarray  # the nats that rounding can explain
    small: np.ndarray  # the nats up to which an error is harmless
    grade: np.ndarray
    against = "the truth is"

    def __init__(self, results: Calls, dtype: torch.dtype) -> None:
        self.results, self.dtype, self.name = results, dtype, dtype_name(dtype)
        self.value, self.truth = results.values[dtype][results.rows], results.truth.high
        self.error = results.truth.error_of(self.value)
        self.given = np.broadcast_to((results.judged.kind == GIVEN)[:, None], self.value.shape)

    @property
    @abstractmethod
    def failed(self) -> np.ndarray: ...

    @property
    def doubtful(self) -> np.ndarray:
        """What neither fails nor passes."""
        return ~self.graded(Grade.ROUNDING) & ~self.failed

    @abstractmethod
    def could_be_right(self, value: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Where a bound, be it one with underflow, covers these further results."""

    @abstractmethod
    def lowest(self) -> float:
        """The level of a floor, if there is one."""

    @abstractmethod
    def lifted_to(self, level: float, is_customary: bool) -> str:
        """The evidence that results are lifted to this level, or nothing. Programmers choose a customary level."""

    @abstractmethod
    def sum_tolerances(self, log_sum: float) -> tuple[float, float]:
        """The nats by which a sum of results may be off through rounding, and through weights kept in float32."""

    def graded(self, *grades: Grade) -> np.ndarray:
        return np.isin(self.grade, grades)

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
        text = f"in {self.name}, {name} gets {self.value[place]:.10g}"
        if self.against:
            text += f", and {self.against} {self.truth[place]:.10g}"
        if np.isfinite(error) and error != 0:
            side = "high" if error > 0 else "low"
            text += f": {abs(error):.3g} nats too {side}, where rounding explains {self.tolerance[place]:.2g}"
        return text


class Results(Calls):
    """With a circuit, pcnum's own result in float64 screens all inputs, and the slow reference judges a few."""

    def __init__(
        self,
        candidate: Callable[..., Any],
        circuit: Circuit,
        evidence: Evidence,
        dtypes: Sequence[torch.dtype],
        seed: int,
        tensors: bool,
    ) -> None:
        self.circuit, inputs = circuit, audit_inputs(circuit, evidence, seed)
        super().__init__(
            candidate, inputs, dtypes, circuit.heads, masked=evidence.observed is not None, tensors=tensors
        )
        screen = log_likelihood(circuit, self.inputs.x, dtype=torch.float64, observed=self.inputs.observed)
        self.screen = screen.view(len(self.inputs), -1).cpu().numpy()
        self.rows = self._doubtful()
        self.judged = self.inputs.take(self.rows)
        self.truth = true_log_likelihood(circuit, self.judged.x, self.judged.observed)

    def may_be_linear(self, dtype: torch.dtype) -> bool:
        """False once the candidate has returned less than any probability that the dtype holds."""
        values = self.values[dtype]
        smallest = tolerance.lowest_normal(dtype) + math.log(unit_roundoff(dtype))
        return not (np.isfinite(values) & (values < smallest - 1)).any()

    def log_masses(self) -> np.ndarray:
        if self.circuit.normalised:
            return super().log_masses()
        return true_log_likelihood(self.circuit, self.inputs.x[:1], np.zeros(self.circuit.variables, bool)).high[0]

    def impossible(self) -> np.ndarray:
        """[inputs]: True for probability 0 on both sides, on which two different functions can agree."""
        return np.all([values == -math.inf for values in (self.screen, *self.values.values())], axis=(0, 2))

    def differences(self, dtype: torch.dtype) -> np.ndarray:
        """[inputs, heads]: the candidate's results minus the screen. It is 0 where both are -inf."""
        return Truth.of(self.screen).error_of(self.values[dtype])

    def _doubtful(self) -> np.ndarray:
        """The first inputs, and those that are farthest from the screen in each way. The screen only selects them."""
        given = self.inputs.rows_of(GIVEN)
        chosen = [given[:_FIRST], *(self.inputs.rows_of(kind)[:_EACH_WAY] for kind in (DRAW, STATE, HARD, MASKED))]
        for dtype in self.values:
            for scores in self._scores(dtype):
                score = scores.max(1).astype(float)
                for part in (given, np.arange(len(given), len(score))):
                    worst = part[np.argsort(-score[part], kind="stable")[:_EACH_WAY]]
                    chosen.append(worst[score[worst] > 0])
        return np.unique(np.concatenate(chosen))

    def _scores(self, dtype: torch.dtype) -> list[np.ndarray]:
        """One score [inputs, heads] for each way to be wrong, so that errors of range cannot crowd out a fault."""
        error, size = self.differences(dtype), np.abs(np.nan_to_num(self.screen, neginf=0))
        finite = np.where(np.isfinite(error), error, 0)
        relative, large = finite / (1 + size), finite / tolerance.small(size, dtype)
        subnormal = self.screen < tolerance.lowest_normal(dtype)
        scores = [np.isnan(error), error == math.inf]
        for among in (subnormal, ~subnormal):
            scores.append(np.where(among & (error == -math.inf), 1 / (1 + size), 0))
            for sign in (1, -1):
                scores += [among * sign * relative, np.where(among & (sign * large > 1), sign * large, 0)]
        return scores


class BoundedCase(Case):
    """With a circuit, the errors are those against the reference, and the schemes' bounds grade them."""

    results: Results

    def __init__(self, results: Results, dtype: torch.dtype) -> None:
        super().__init__(results, dtype)
        self.size = np.abs(np.nan_to_num(self.truth, neginf=0))
        self.small = tolerance.small(self.size, dtype)
        self.linear = results.may_be_linear(dtype)
        self.tolerance = tolerance.rounding(results.circuit, results.judged, dtype)
        self.grade = self.grades(self.value)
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
        return super().doubtful & ~self.harmless

    def could_be_right(self, value: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.grades(value, rows) != Grade.WRONG

    def lowest(self) -> float:
        return float(np.fmin.reduce(self.results.values[self.dtype], None))

    def lifted_to(self, level: float, is_customary: bool) -> str:
        lifted = self.graded(Grade.WRONG) & (self.error > 0)
        # A plain probability that sticks at a subnormal number is lost outright on some other input. A clamp is not.
        far = self.error > _FAR
        if far.sum() > 1 and not (self.error == -math.inf).any():
            lifted |= far & (self.error > self.likely_rise + self.tolerance)
        width = 16 * unit_roundoff(self.dtype) * (1 + abs(level)) + 1e-6  # the level is rounded on its way out
        flat = lifted & (self.value <= level + width)
        truths = self.truth[flat]
        if not len(truths) or not (is_customary or truths.max() > truths.min() + 4 * width):
            return ""  # with one truth at an odd level, any fault would look the same
        return f"{flat.any(1).sum():,} judged inputs are lifted to it; {self.describe(self.worst(flat))}"

    def sum_tolerances(self, log_sum: float) -> tuple[float, float]:
        # Each result may be as far off as the largest tolerance, and then the sum is rounded.
        rounding = 2 * self.tolerance.max() + 64 * unit_roundoff(torch.float64)
        return rounding, rounding + (self.weights_tolerance.max() if self.graded(Grade.WEIGHTS).any() else 0)

    def unclear(self) -> np.ndarray:
        """Of all the inputs, judged or not: True for a large error, unless this dtype has failed."""
        results = self.results
        small = tolerance.small(np.abs(np.nan_to_num(results.screen, neginf=0)), self.dtype)
        large = ~(np.abs(results.differences(self.dtype)) <= np.maximum(small, tolerance.LARGE))
        large[results.rows] = self.doubtful & ~self.graded(Grade.WEIGHTS)
        return large.any(1) & ~self.failed.any()

    def grades(self, value: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """Which bound each value is within. `LARGE` and `WEIGHTS` are left to the caller."""
        error, allowed = self.results.truth[rows].error_of(value), self.tolerance[rows]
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
        found = tolerance.scheme_results(self.results.circuit, self.results.judged, self.dtype, self.linear)
        return self.results.truth.error_of(found)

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
