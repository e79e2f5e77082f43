"""The candidate's gradient, held against differences of its own float64 values."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import dtype_name, unit_roundoff
from pcnum.referee.audit.candidate import CandidateError, ModuleCopies
from pcnum.referee.audit.grades import Results
from pcnum.referee.audit.inputs import DRAW, GIVEN, MASKED
from pcnum.referee.audit.report import Finding

_EACH_KIND = 8  # of the user's inputs, of draws and of masked inputs
_MOST_GROUPS = 16  # of tensors that are moved together
_STEPS = (1e-5, 1e-7, 1e-3, 1e-9)  # tried in turn, until one gives a clear slope
_SLACK = 1e-5  # of the slope, for the terms that a central difference leaves out


def check_parameters(parameters: Tensor | Iterable[Tensor], candidate: Any) -> list[Tensor]:
    """The tensors that a float64 call reads, each once."""
    if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
        parameters = [parameters]
    is_module = isinstance(candidate, ModuleCopies)
    tensors = [candidate.copy_of(tensor, torch.float64) if is_module else tensor for tensor in parameters]
    if not tensors:
        raise ValueError("parameters is empty; pass the float64 tensors that the candidate uses, or leave it out")
    for place, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise ValueError(f"parameters[{place}] must be a tensor, not a {type(tensor).__name__}")
        if tensor.dtype != torch.float64:
            cure = "audit the module itself, or let the candidate use a float64 copy and pass the parameters of that"
            raise ValueError(f"parameters[{place}] is {dtype_name(tensor.dtype)}, and differences need float64; {cure}")
    return list({id(tensor): tensor for tensor in tensors}.values())


def check_gradient(results: Results, parameters: list[Tensor] | None, seed: int) -> Finding:
    if parameters is None:
        return Finding("gradient", None, "Pass `parameters` to have it checked.")
    possible = np.isfinite(results.screen).any(1)
    kinds = (results.inputs.rows_of(kind) for kind in (GIVEN, DRAW, MASKED))
    rows = np.concatenate([rows[possible[rows]][:_EACH_KIND] for rows in kinds])
    try:
        if len(rows) and (objective := Objective(results, rows, np.random.default_rng(seed))).counted.any():
            return _compare(objective, parameters)
    except CandidateError as error:
        return Finding("gradient", False, f"For the gradient, {error}.", "It cannot be differentiated in float64.")
    cure = "Pass inputs that get a finite result in float64."
    return Finding("gradient", False, "No result is finite, so none has a gradient.", cure, inconclusive=True)


class Objective:
    """A sum of the candidate's finite results on some rows. Each has a random weight, so that errors do not cancel."""

    def __init__(self, results: Results, rows: np.ndarray, rng: np.random.Generator) -> None:
        self.results, self.rows, self.rng = results, rows, rng
        values = results.call(rows, torch.float64)
        self.counted = np.isfinite(values) & np.isfinite(results.screen[rows])
        self.values = values[self.counted]
        self.weights = rng.uniform(0.5, 1.5, len(self.values))
        # A candidate with a step in float32 has as much noise in its differences as error in its values.
        size, error = np.abs(self.values) + 1, np.abs(self.values - results.screen[rows][self.counted])
        measured = np.minimum(error.max(initial=0), 16 * unit_roundoff(torch.float32) * size)
        self.noise = 16 * unit_roundoff(torch.float64) * size + 2 * measured

    def gradients(self, parameters: list[Tensor]) -> list[Tensor | None]:
        """None for a tensor that autograd does not reach."""
        with ExitStack() as stack, torch.enable_grad():
            for tensor in parameters:
                if not tensor.requires_grad:
                    stack.callback(tensor.requires_grad_(True).requires_grad_, False)
            result = self.results.raw_call(self.rows, torch.float64)
            if not isinstance(result, Tensor) or not result.requires_grad:
                return [None] * len(parameters)
            upstream = np.zeros(self.counted.shape)
            upstream[self.counted] = self.weights
            weights = torch.from_numpy(upstream).to(result).reshape(result.shape)
            try:
                return list(torch.autograd.grad(result, parameters, weights, retain_graph=True, allow_unused=True))
            except Exception as error:
                raise CandidateError(f"the backward pass raised {error!r}") from error

    def slope(self, tensors: list[Tensor], directions: list[Tensor]) -> tuple[float, float] | None:
        """The slope by differences and how far it may be off, or None if no step gives a clear one."""
        for step in _STEPS:
            forward, backward = (self._change(tensors, directions, h) / h for h in (step, -step))
            # A smooth function's slope lies between those two, but for the noise.
            central, doubt = (forward + backward) / 2, np.abs(forward - backward) + self.noise / step
            size, total_doubt = self.weights @ np.abs(central), self.weights @ doubt
            # A slope is clear if it is known to 1%, or known to be next to 0.
            if np.isfinite(total_doubt) and total_doubt <= 1e-2 * size + 1e-5 * self.weights.sum():
                return float(self.weights @ central), float(total_doubt + _SLACK * size)
        return None

    def direction(self, tensor: Tensor, relative: bool) -> Tensor:
        """A `relative` one moves each entry in proportion to its size, which suits probabilities and variances."""
        steps = self.rng.choice([-1, 1], tensor.shape) * self.rng.uniform(0.5, 1, tensor.shape)
        size = tensor.detach().abs() if relative else 1
        return (size * torch.as_tensor(steps, device=tensor.device)).where(tensor.isfinite(), 0)

    def _change(self, tensors: list[Tensor], directions: list[Tensor], step: float) -> np.ndarray:
        """How the results change after a step. It writes through `data`, so a graph of the user's stays usable."""
        saved = [tensor.detach().clone() for tensor in tensors]
        try:
            for tensor, direction in zip(tensors, directions, strict=True):
                tensor.data.add_(direction, alpha=step)
            return self.results.call(self.rows, torch.float64)[self.counted] - self.values
        except CandidateError:  # the step has left the values that the candidate takes
            return np.full(len(self.values), np.nan)
        finally:
            for tensor, original in zip(tensors, saved, strict=True):
                tensor.data.copy_(original)


def _compare(objective: Objective, parameters: list[Tensor]) -> Finding:
    gradients = [None if found is None else found.to_dense() for found in objective.gradients(parameters)]
    for place, gradient in enumerate(gradients):
        if gradient is not None and not gradient.isfinite().all():
            cause = "0 × inf in the backward pass: guard the logarithm of 0, and any branch that `where` drops."
            return Finding("gradient", False, f"The gradient in parameters[{place}] holds NaN or inf.", cause)
    doubts = []
    for group in np.array_split(np.arange(len(parameters)), min(len(parameters), _MOST_GROUPS)):
        name = f"parameters[{group[0]}]" if len(group) == 1 else f"parameters[{group[0]}:{group[-1] + 1}]"
        tensors, is_clear = [parameters[place] for place in group], False
        for relative in (False, True, False):
            directions = [objective.direction(tensor, relative) for tensor in tensors]
            if slope := objective.slope(tensors, directions):
                pairs = zip((gradients[place] for place in group), directions, strict=True)
                claimed = sum(float((gradient * along).sum()) for gradient, along in pairs if gradient is not None)
                if abs(claimed - slope[0]) > slope[1]:
                    return _failure(name, claimed, *slope)
                is_clear = True
        if not is_clear:
            doubts.append((f"No step in {name} gives a clear slope.", "Compute in float64 throughout, off any kink."))
        elif all(gradients[place] is None for place in group):
            cure = "Pass the tensors that the candidate reads in each float64 call, and not those that it has copied."
            doubts.append((f"Neither its results nor its gradient depend on {name}.", cure))
    if doubts:
        return Finding("gradient", False, *doubts[0], inconclusive=True)
    evidence = f"On {len(objective.rows)} inputs, it agrees with differences in all {len(parameters):,} tensors."
    return Finding("gradient", True, evidence)


def _failure(name: str, claimed: float, measured: float, allowed: float) -> Finding:
    evidence = f"Along a random direction in {name}, its gradient gives the slope {claimed:.6g}"
    evidence += f", and its own values give {measured:.6g} ± {allowed:.1g}."
    if claimed == 0:
        return Finding("gradient", False, evidence, "No gradient gets there: look for a detach, no_grad or NumPy.")
    if abs(measured) > allowed:
        evidence += f" That is {claimed / measured:.4g} times as much."
    cause = "A shift or a normaliser is detached in one place and not in the other, or a custom backward is wrong."
    return Finding("gradient", False, evidence, cause)
