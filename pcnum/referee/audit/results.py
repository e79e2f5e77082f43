"""A candidate's results on all the inputs, and the truth for the most doubtful of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.arithmetic.queries import log_likelihood
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.referee.audit import tolerance
from pcnum.referee.audit.candidate import Calls
from pcnum.referee.audit.inputs import DRAW, GIVEN, HARD, MASKED, STATE, audit_inputs
from pcnum.reference.truth import true_log_likelihood

_FIRST, _EACH_WAY = 16, 2  # the reference judges the user's first inputs, and the worst in each way to be wrong


class Results(Calls):
    """Here the `screen` is pcnum's own result in float64.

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
