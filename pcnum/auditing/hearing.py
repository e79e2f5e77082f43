"""A candidate's results, and for the most doubtful of them the truth and a judgement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pcnum.arithmetic.precision import dtype_name, unit_roundoff
from pcnum.arithmetic.schemes import PowerOfTwo
from pcnum.auditing import tolerance
from pcnum.auditing.inputs import extra_inputs
from pcnum.evidence import Evidence
from pcnum.inference import log_likelihood
from pcnum.model.arrays import as_numpy
from pcnum.model.circuit import Circuit
from pcnum.reference.truth import Truth, true_log_likelihood

_BATCH, _EACH_WAY, _FEW = 1024, 2, 16


class Grade(IntEnum):
    ROUNDING, UNDERFLOW, WRONG = range(3)


class CandidateError(ValueError):
    """The candidate raised an exception, or returned something else than log-likelihoods."""


class Hearing:
    """The inputs are the user's `given` rows, then the audit's own. The reference judges the `rows` among them."""

    def __init__(
        self,
        candidate: Callable[..., Any],
        circuit: Circuit,
        evidence: Evidence,
        dtypes: Sequence[torch.dtype],
        seed: int,
        tensors: bool,
    ) -> None:
        self.candidate, self.circuit, self.tensors = candidate, circuit, tensors
        extra, self.every_state = extra_inputs(circuit, evidence, seed)
        self.given, self.masked = len(evidence), evidence.observed is not None
        self.x = np.concatenate([evidence.x, extra])
        self.observed = np.ones(self.x.shape, bool)
        if evidence.observed is not None:
            self.observed[: self.given] = evidence.observed
        self.crash: str | None = None
        self.values = {dtype: self.call(np.arange(self.given), dtype) for dtype in dtypes}
        try:
            blocks = np.split(np.arange(self.given, len(self.x)), range(_BATCH, len(extra), _BATCH))
            self.values = {
                dtype: np.concatenate([own, *(self.call(block, dtype) for block in blocks)])
                for dtype, own in self.values.items()
            }
        except CandidateError as error:
            self.crash, self.every_state = f"On inputs that the audit made, {error}.", False
            self.x, self.observed = self.x[: self.given], self.observed[: self.given]
        self.rows = self._doubtful()
        self.inputs = self.x[self.rows], self.observed[self.rows]
        self.truth = true_log_likelihood(circuit, *self.inputs)
        self.cases = [Case(self, dtype) for dtype in dtypes]

    def call(self, rows: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """float64 [rows, heads]. The candidate gets copies, of the kind that the user gave."""
        x, *mask = (torch.from_numpy(a[rows]) if self.tensors else a[rows] for a in (self.x, self.observed))
        where = f"on {len(rows):,} inputs in {dtype_name(dtype)}"
        try:
            result = self.candidate(x, dtype, *mask[: self.masked])
        except Exception as error:
            arguments = "x, dtype, observed" if self.masked else "x, dtype"
            raise CandidateError(f"candidate({arguments}) raised {error!r} {where}") from error
        try:
            values = as_numpy(result, "the candidate's result").astype(np.float64)
        except ValueError as error:
            raise CandidateError(str(error)) from error
        shape = [len(rows), self.circuit.heads]
        if [side for side in values.shape if side != 1] != [side for side in shape if side != 1]:
            raise CandidateError(f"the candidate returned the shape {list(values.shape)} {where}, not {shape}")
        return values.reshape(shape)

    def name(self, row: int) -> str:
        if row < self.given:
            return f"x[{row}]"
        if self.every_state:
            return "the state " + " ".join(map(str, self.x[row].astype(int).ravel()))
        return f"the audit's own input {row - self.given}"

    def _doubtful(self) -> np.ndarray:
        """The first inputs, and those that are farthest from our float64 result in each way. That only selects them."""
        screen = log_likelihood(self.circuit, self.x, PowerOfTwo(), torch.float64, self.observed)
        ours = screen.view(len(self.x), -1).cpu().numpy()
        chosen = [np.arange(min(self.given, _FEW)), np.arange(self.given, len(self.x))[:_EACH_WAY]]
        for values in self.values.values():
            with np.errstate(invalid="ignore"):
                off = np.where(values == ours, 0, values - ours) / (1 + np.abs(np.nan_to_num(ours, neginf=0)))
            finite, nearness = np.where(np.isfinite(off), off, 0), 1 / (1 + np.abs(ours))
            for score in (finite, -finite, np.isnan(off), off == math.inf, (off == -math.inf) * nearness):
                for part in np.split(np.arange(len(ours)), [self.given]):
                    worst = part[np.argsort(-score[part].max(1).astype(float), kind="stable")[:_EACH_WAY]]
                    chosen.append(worst[score[worst].max(1) > 0])
        return np.unique(np.concatenate(chosen))


@dataclass
class Case:
    """One dtype's results on the judged rows, each [rows, heads]."""

    hearing: Hearing
    dtype: torch.dtype

    def __post_init__(self) -> None:
        hearing = self.hearing
        self.name = dtype_name(self.dtype)
        self.value, self.truth = hearing.values[self.dtype][hearing.rows], hearing.truth.high
        self.tolerance = tolerance.rounding(hearing.circuit, *hearing.inputs, self.dtype)
        self.error, self.grade = self.errors(self.value), self.grades(self.value)
        self.own = np.broadcast_to((hearing.rows < hearing.given)[:, None], self.value.shape)

    def errors(self, value: np.ndarray, places: Any = slice(None)) -> np.ndarray:
        return Truth(self.truth[places], self.hearing.truth.low[places]).error_of(value)

    def grades(self, value: np.ndarray, places: Any = slice(None)) -> np.ndarray:
        error, allowed = self.errors(value, places), self.tolerance[places]
        near = np.isfinite(error) & (np.abs(error) <= allowed)
        if near.all():
            return np.full(value.shape, Grade.ROUNDING)
        up, down = (side[places] + allowed for side in self.range)
        excused = np.where(np.isnan(error), up == math.inf, (-down <= error) & (error <= up))
        return np.select(
            [near, excused & (self.truth[places] > -math.inf)], [Grade.ROUNDING, Grade.UNDERFLOW], Grade.WRONG
        )

    @cached_property
    def range(self) -> tuple[np.ndarray, np.ndarray]:
        """A candidate that has returned less than any probability that the dtype holds is not `Linear`."""
        values = self.hearing.values[self.dtype]
        smallest = math.log(torch.finfo(self.dtype).tiny) + math.log(unit_roundoff(self.dtype))
        linear = not (np.isfinite(values) & (values < smallest - 1)).any()
        return tolerance.underflow(self.hearing.circuit, *self.hearing.inputs, self.dtype, linear)

    @property
    def failed(self) -> np.ndarray:
        """Underflow counts on the user's inputs alone, since the audit's own may be out of a sound scheme's range."""
        return (self.grade == Grade.WRONG) | ((self.grade == Grade.UNDERFLOW) & self.own)

    def worst(self, among: np.ndarray) -> tuple[int, int]:
        """The largest error for its tolerance, on one of the user's inputs if any is `among` the places."""
        among = among & self.own if (among & self.own).any() else among
        with np.errstate(invalid="ignore", divide="ignore"):
            excess = np.nan_to_num(np.where(self.error == 0, 0, np.abs(self.error) / self.tolerance), nan=math.inf)
        row, head = np.unravel_index(np.where(among, excess, -1).argmax(), among.shape)
        return int(row), int(head)

    def describe(self, place: tuple[int, int]) -> str:
        head = f", head {place[1]}," * (self.value.shape[1] > 1)
        text = (
            f"in {self.name}, {self.hearing.name(self.hearing.rows[place[0]])}{head} gets {self.value[place]:.10g}, "
            f"and the truth is {self.truth[place]:.10g}"
        )
        if np.isfinite(self.error[place]):
            text += f": {abs(self.error[place]):.2g} nats off, where rounding explains {self.tolerance[place]:.2g}"
        return text
