"""What a candidate's results are held against, and what can explain each error."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pcnum.arithmetic.precision import dtype_name, unit_roundoff
from pcnum.arithmetic.queries import log_likelihood
from pcnum.circuit.circuit import Circuit
from pcnum.referee.audit import tolerance
from pcnum.referee.audit.candidate import Calls
from pcnum.referee.audit.inputs import GIVEN, Inputs
from pcnum.reference.truth import Truth, true_log_likelihood

_FIRST, _EACH_WAY = 16, 2  # inputs that are judged: the user's first, and the worst in each way to be wrong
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
    return np.where(same, 0, np.nan_to_num(np.abs(first - second), nan=math.inf, posinf=math.inf))


def fits_float32(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.any() and (finite.astype(np.float32) == finite).all())


class Results(Calls):
    """All inputs are held against a `screen`, and a few `rows` of them, the `judged`, against the `truth`.

    With a circuit, those are pcnum's own float64 and the slow reference. Without, the widest dtype stands in for both.
    """

    def __init__(self, candidate: Any, inputs: Inputs, dtypes: Sequence[torch.dtype], circuit: Circuit | None) -> None:
        super().__init__(candidate, inputs, dtypes, None if circuit is None else circuit.heads)
        inputs, self.screen = self.inputs, self.values[dtypes[0]]
        if circuit is not None:
            ours = log_likelihood(circuit, inputs.x, dtype=torch.float64, observed=inputs.observed)
            self.screen = ours.view(len(inputs), -1).cpu().numpy()
        self.rows = self._doubtful()
        self.judged, self.truth = inputs.take(self.rows), Truth.of(self.screen[self.rows])
        self.log_masses = np.zeros(self.screen.shape[1])  # what all states should sum to
        if circuit is not None:
            self.truth = true_log_likelihood(circuit, self.judged.x, self.judged.observed)
            if not circuit.normalised:
                self.log_masses = true_log_likelihood(circuit, inputs.x[:1], np.zeros(circuit.variables, bool)).high[0]

    def differences(self, dtype: torch.dtype) -> np.ndarray:
        """[inputs, heads]: the candidate's results minus the screen. It is 0 where both are -inf."""
        return Truth.of(self.screen).error_of(self.values[dtype])

    def _doubtful(self) -> np.ndarray:
        """The first inputs of each kind, which take in both extremes, and the worst in each way."""
        given = self.inputs.rows_of(GIVEN)
        chosen = [given[:_FIRST], *(self.inputs.rows_of(kind)[:_EACH_WAY] for kind in np.unique(self.inputs.kind))]
        for dtype in self.values:
            for scores in self._scores(dtype):
                score = scores.max(1).astype(float)
                for part in (given, np.arange(len(given), len(score))):
                    worst = part[np.argsort(-score[part], kind="stable")[:_EACH_WAY]]
                    chosen.append(worst[score[worst] > 0])
        return np.unique(np.concatenate(chosen))

    def _scores(self, dtype: torch.dtype) -> list[np.ndarray]:
        """One score [inputs, heads] for each way to be wrong, so that errors of range cannot crowd out a fault."""
        error, size = self.differences(dtype), tolerance.size(self.screen)
        finite = np.where(np.isfinite(error), error, 0)
        relative, large = finite / (self.inputs.x[0].size + size), finite / tolerance.small(self.screen, dtype)
        subnormal = self.screen < tolerance.lowest_normal(dtype)
        scores = [np.isnan(error), error == math.inf, size]  # the least likely inputs meet a floor first
        for among in (subnormal, ~subnormal):
            scores.append(np.where(among & (error == -math.inf), 1 / (1 + size), 0))
            for sign in (1, -1):
                scores += [among * sign * relative, np.where(among & (sign * large > 1), sign * large, 0)]
        return scores


class Case(ABC):
    """One dtype's results on the judged inputs, as the checks see them. Every array is [inputs, heads]."""

    tolerance: np.ndarray  # the nats that rounding can explain
    grade: np.ndarray
    against = "the truth is"

    def __init__(self, results: Results, dtype: torch.dtype) -> None:
        self.results, self.dtype, self.name = results, dtype, dtype_name(dtype)
        self.value, self.truth = results.values[dtype][results.rows], results.truth.high
        self.error, self.small = results.truth.error_of(self.value), tolerance.small(self.truth, dtype)
        self.given = np.broadcast_to((results.judged.kind == GIVEN)[:, None], self.value.shape)
        self.harmless = np.zeros(self.value.shape, bool)  # the errors of range that pass

    @property
    def failed(self) -> np.ndarray:
        """What is wrong, or lost on one of the user's inputs. The audit's own may be out of a sound scheme's range."""
        return self.graded(Grade.WRONG) | (self.graded(Grade.UNDERFLOW, Grade.OVERFLOW) & self.given)

    @property
    def doubtful(self) -> np.ndarray:
        """What neither fails nor passes."""
        return ~(self.graded(Grade.ROUNDING) | self.harmless | self.failed)

    def could_be_right(self, value: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Where a bound, be it one with underflow, covers these further results."""
        return np.zeros(value.shape, bool)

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


class BoundedCase(Case):
    """With a circuit, the errors are those against the reference, and the schemes' bounds grade them."""

    def __init__(self, results: Results, dtype: torch.dtype, circuit: Circuit) -> None:
        super().__init__(results, dtype)
        # It does not multiply plain probabilities if it ever returns less than any probability that the dtype holds.
        values, smallest = results.values[dtype], tolerance.lowest_normal(dtype) + math.log(unit_roundoff(dtype))
        linear = not (np.isfinite(values) & (values < smallest - 1)).any()
        self.circuit, self.bounds = circuit, tolerance.Bounds(circuit, results.judged, dtype, linear)
        self.tolerance = self.bounds.rounding
        self.grade = self.grades(self.value)
        within_bound = self.grade == Grade.ROUNDING
        self.grade[within_bound & ~self._small_errors(within_bound)] = Grade.LARGE
        if self._weights_explain():
            self.grade[self.grade == Grade.WRONG] = Grade.WEIGHTS
        # An error of range passes if it is small, on one of the audit's own inputs, and where pcnum's schemes err too.
        if (among := self.graded(Grade.UNDERFLOW, Grade.SUBNORMAL) & ~self.given).any():
            self.harmless = self._small_errors(among) & ~(np.abs(self.scheme_errors) <= self.tolerance / 16).all(0)

    def could_be_right(self, value: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.grades(value, rows) != Grade.WRONG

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
        small = tolerance.small(results.screen, self.dtype)
        large = ~(np.abs(results.differences(self.dtype)) <= np.maximum(small, tolerance.LARGE))
        large[results.rows] = self.doubtful & ~self.graded(Grade.WEIGHTS)
        return large.any(1) & ~self.failed.any()

    def grades(self, value: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """Which bound each value is within. `LARGE` and `WEIGHTS` are left to the caller."""
        error, allowed = self.results.truth[rows].error_of(value), self.tolerance[rows]
        near = np.isfinite(error) & (np.abs(error) <= allowed)
        if near.all():
            return np.full(value.shape, Grade.ROUNDING)
        up, down = (side[rows] + allowed for side in self.bounds.underflow)
        # The bound lets any lost value rise to the smallest number, which rounding to nearest seldom does. So a rise
        # must also be one that a scheme shows, or a plain probability that is stuck among the subnormal numbers.
        stuck = self.bounds.linear & (value < tolerance.lowest_normal(self.dtype))
        raised = (error <= up) & ((error <= self.likely_rise[rows] + allowed) | stuck)
        conditions = {
            Grade.ROUNDING: near,
            Grade.WRONG: self.truth[rows] == -math.inf,
            Grade.OVERFLOW: ~(value < math.inf) & (up == math.inf),
            Grade.UNDERFLOW: (error < 0) & (error >= -down),
            Grade.SUBNORMAL: (error > 0) & raised,
        }
        return np.select(list(conditions.values()), list(conditions), Grade.WRONG)

    @property
    def weights_tolerance(self) -> np.ndarray:
        return np.minimum(self.bounds.float32_weights(self.truth), tolerance.small(self.truth, torch.float32))

    @cached_property
    def scheme_errors(self) -> np.ndarray:
        """[schemes, inputs, heads]: the errors of pcnum's own schemes in this dtype."""
        return self.results.truth.error_of(self.bounds.scheme_results())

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

    def _weights_explain(self) -> bool:
        """True if weights kept in float32 can explain all that is wrong in float64, and nothing points elsewhere."""
        wrong = self.grade == Grade.WRONG
        if self.dtype != torch.float64 or not wrong.any() or fits_float32(self.value):
            return False
        errors = self.error[wrong]
        # An epsilon only adds, and it can add far less than a weight's rounding would.
        is_epsilon = (errors > 0).all() and errors.max() < 1e-3 * torch.finfo(torch.float32).eps
        return bool((np.abs(errors) <= self.weights_tolerance[wrong]).all() and not is_epsilon)
