"""Calling the code under test."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import dtype_name
from pcnum.circuit.arrays import as_numpy
from pcnum.referee.audit.inputs import GIVEN, Inputs
from pcnum.referee.tracing import trace
from pcnum.referee.tracing.report import Culprit
from pcnum.reference.truth import Truth

_BATCH = 1024  # of the audit's own inputs in one call


class CandidateError(ValueError):
    """The candidate raised an exception, or returned something else than log-likelihoods."""


def as_function(candidate: Any) -> Callable[..., Any]:
    """A module that takes only `x`, and perhaps `observed`, is copied to each dtype that it does not have."""
    if not callable(candidate):
        raise ValueError(
            f"the candidate must be a function (x, dtype) -> log-likelihoods or a torch module, not {candidate!r}"
        )
    if not isinstance(candidate, torch.nn.Module):
        return candidate
    if list(inspect.signature(candidate.forward).parameters)[1:2] not in ([], ["observed"], ["mask"]):
        return candidate
    held = [*candidate.parameters(), *candidate.buffers()]
    dtypes = {tensor.dtype for tensor in held if tensor.is_floating_point()}

    @cache
    def in_dtype(dtype: torch.dtype) -> torch.nn.Module:
        return candidate if dtypes <= {dtype} else copy.deepcopy(candidate).to(dtype)

    def call(x: Any, dtype: torch.dtype, *observed: Any) -> Any:
        x, *masks = (torch.as_tensor(given, device=held[0].device if held else None) for given in (x, *observed))
        return in_dtype(dtype)(x.to(dtype) if x.is_floating_point() else x, *masks)

    return call


class Calls:
    """The candidate's `values` on all `inputs`, as [inputs, heads] for each dtype.

    If it raises on the audit's own inputs, then `crash` says so, and only the user's inputs are kept.
    """

    # A subclass says what these are held against.
    screen: np.ndarray  # the best that is known of every input
    rows: np.ndarray  # the inputs that are judged
    judged: Inputs  # the same, taken out
    truth: Truth  # of those

    def __init__(
        self,
        candidate: Callable[..., Any],
        inputs: Inputs,
        dtypes: Sequence[torch.dtype],
        heads: int | None,
        *,
        masked: bool,
        tensors: bool,
    ) -> None:
        self.candidate, self.inputs, self.heads, self.masked, self.tensors = candidate, inputs, heads, masked, tensors
        self.crash: str | None = None
        self.is_torch = False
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

    def call(self, rows: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """The candidate's results, as float64 [rows, heads]."""
        result = self.raw_call(rows, dtype)
        try:
            values = as_numpy(result, "the candidate's result").astype(np.float64)
        except ValueError as error:
            raise CandidateError(str(error)) from error
        self.is_torch = isinstance(result, Tensor)
        self.heads = self.heads or max(1, values.size // len(rows))
        shape = [len(rows), self.heads]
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

    def log_masses(self) -> np.ndarray:
        """[heads]: the logarithm of what all states should sum to."""
        return np.zeros(self.screen.shape[1])

    def culprit(self, rows: np.ndarray, dtype: torch.dtype, backward: bool = False) -> Culprit | None:
        """What a trace of the candidate finds on these rows."""
        if not self.is_torch:
            return None
        try:
            with torch.set_grad_enabled(backward):
                return trace(self.raw_call, rows, dtype, backward=backward).culprit
        except (ValueError, RuntimeError):  # it fails on this batch, or has no gradient, which a check has said
            return None


def _where(rows: np.ndarray, dtype: torch.dtype) -> str:
    return f"on {len(rows):,} inputs in {dtype_name(dtype)}"
