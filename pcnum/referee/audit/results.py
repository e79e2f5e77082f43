"""A candidate's results on all the inputs, and the truth for the most doubtful of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pcnum.arithmetic.precision import dtype_name, unit_roundoff
from pcnum.arithmetic.queries import log_likelihood
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.referee.audit import tolerance
from pcnum.referee.audit.inputs import DRAW, GIVEN, HARD, MASKED, STATE, audit_inputs
from pcnum.reference.truth import true_log_likelihood

_BATCH = 1024  # of the audit's own inputs in one call
_FIRST, _EACH_WAY = 16, 2  # the reference judges the user's first inputs, and the worst in each way to be wrong


class CandidateError(ValueError):
    """The candidate raised an exception, or returned something else than log-likelihoods."""


class Results:
    """For all `inputs`: the candidate's `values` in each dtype, and pcnum's own float64 `screen`, each [inputs, heads].

    The reference gives the `truth` for the `rows` among them, which are also kept as `judged`.
    """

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
        self.inputs, self.masked = audit_inputs(circuit, evidence, seed), evidence.observed is not None
        self.crash: str | None = None
        given = self.inputs.rows_of(GIVEN)
        self.values = {dtype: self.call(given, dtype) for dtype in dtypes}
        own = np.arange(len(given), len(self.inputs))
        blocks = np.split(own, range(_BATCH, len(own), _BATCH))
        try:
            self.values = {
                dtype: np.concatenate([first, *(self.call(block, dtype) for block in blocks)])
                for dtype, first in self.values.items()
            }
        except CandidateError as error:
            self.crash, self.inputs = f"On inputs that the audit made, {error}.", self.inputs.take(given)
        screen = log_likelihood(circuit, self.inputs.x, dtype=torch.float64, observed=self.inputs.observed)
        self.screen = screen.view(len(self.inputs), -1).cpu().numpy()
        self.rows = self._doubtful()
        self.judged = self.inputs.take(self.rows)
        self.truth = true_log_likelihood(circuit, self.judged.x, self.judged.observed)

    def call(self, rows: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """The candidate's results, as float64 [rows, heads]."""
        result = self.raw_call(rows, dtype)
        try:
            values = as_numpy(result, "the candidate's result").astype(np.float64)
        except ValueError as error:
            raise CandidateError(str(error)) from error
        shape = [len(rows), self.circuit.heads]
        if [side for side in values.shape if side != 1] != [side for side in shape if side != 1]:
            raise CandidateError(
                f"the candidate returned the shape {list(values.shape)} {_where(rows, dtype)}, not {shape}"
            )
        return values.reshape(shape)

    def raw_call(self, rows: np.ndarray, dtype: torch.dtype) -> Any:
        """Whatever the candidate returns. It gets copies, of the kind that the user gave."""
        arrays = (self.inputs.x[rows], self.inputs.observed[rows])
        x, observed = map(torch.from_numpy, arrays) if self.tensors else arrays
        try:
            return self.candidate(x, dtype, observed) if self.masked else self.candidate(x, dtype)
        except Exception as error:
            arguments = "x, dtype, observed" if self.masked else "x, dtype"
            raise CandidateError(f"candidate({arguments}) raised {error!r} {_where(rows, dtype)}") from error

    def may_be_linear(self, dtype: torch.dtype) -> bool:
        """False once the candidate has returned less than any probability that the dtype holds."""
        values = self.values[dtype]
        smallest = tolerance.lowest_normal(dtype) + math.log(unit_roundoff(dtype))
        return not (np.isfinite(values) & (values < smallest - 1)).any()

    def log_masses(self) -> np.ndarray:
        """[heads]: the logarithm of the sum over all states, which is 0 unless the weights are not normalised."""
        if self.circuit.normalised:
            return np.zeros(self.circuit.heads)
        return true_log_likelihood(self.circuit, self.inputs.x[:1], np.zeros(self.circuit.variables, bool)).high[0]

    def impossible(self) -> np.ndarray:
        """[inputs]: True for probability 0 on both sides, on which two different functions can agree."""
        return np.all([values == -math.inf for values in (self.screen, *self.values.values())], axis=(0, 2))

    def differences(self, dtype: torch.dtype) -> np.ndarray:
        """[inputs, heads]: the candidate's results minus the screen. It is 0 where both are -inf."""
        with np.errstate(invalid="ignore"):
            return np.where(self.values[dtype] == self.screen, 0, self.values[dtype] - self.screen)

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


def _where(rows: np.ndarray, dtype: torch.dtype) -> str:
    return f"on {len(rows):,} inputs in {dtype_name(dtype)}"
