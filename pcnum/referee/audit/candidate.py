"""Calling the code under test, and leaving it as it was."""

import copy
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pcnum.arithmetic.precision import dtype_name
from pcnum.circuit.arrays import as_numpy
from pcnum.referee.audit.inputs import GIVEN, Inputs
from pcnum.referee.tracing import trace
from pcnum.referee.tracing.report import Culprit

_BATCH = 1024  # of the audit's own inputs in one call
_MASKS = ("observed", "mask")


class CandidateError(ValueError):
    """The candidate raised an exception, or returned something else than log-likelihoods."""


@contextmanager
def leaving_no_mark() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        stack.enter_context(torch.random.fork_rng(range(gpus)))
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and it is slow to import
            # The audit's dtypes and batch sizes would use up the few recompilations that torch allows a function.
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        yield


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` pass a tensor with a history, such as an activation that a module has kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


class ModuleCopies:
    """A module, or a method of one, as a function `(x, dtype, observed)`. Only copies run, one for each dtype."""

    def __init__(self, original: Any, module: nn.Module, names: list[str]) -> None:
        self.original, self.module, self.takes_dtype = original, module, "dtype" in names
        self.mask = next((name for name in names if name in _MASKS), None)
        self.copies: dict[torch.dtype, dict[int, Any]] = {}  # the copy of each object, by the original's id

    def copy_of(self, part: Any, dtype: torch.dtype) -> Any:
        """What stands for the module, or for one of its tensors, in a call with this dtype."""
        if dtype not in self.copies:
            memo: dict[int, Any] = {}
            try:
                with _Detaching():
                    memo[id(self.original)] = copy.deepcopy(self.original, memo)
            except Exception as error:
                raise ValueError(f"the module cannot be copied ({error}), so pass a function (x, dtype)") from error
            for held in memo.values():  # `to` misses the tensors and the layers that are not registered
                if isinstance(held, Tensor) and held.is_floating_point():
                    held.data = held.data.to(dtype)
            memo[id(self.module)].to(dtype)
            self.copies[dtype] = memo
        return self.copies[dtype].get(id(part), part)

    def __call__(self, x: Any, dtype: torch.dtype, *observed: Any) -> Any:
        device = next((held.device for held in (*self.module.parameters(), *self.module.buffers())), None)
        x, *masks = (torch.as_tensor(given, device=device) for given in (x, *observed))
        keywords: dict[str, Any] = {"dtype": dtype} if self.takes_dtype else {}
        if masks and self.mask:
            keywords[self.mask] = masks[0]
        elif masks:
            x = x.to(dtype).where(masks[0], torch.nan)
        return self.copy_of(self.original, dtype)(x.to(dtype) if x.is_floating_point() else x, **keywords)


def as_function(candidate: Any) -> Callable[..., Any]:
    if not callable(candidate):
        raise ValueError(f"the candidate must be a function (x, dtype) or a torch module, not {candidate!r:.80}")
    module = getattr(candidate, "__self__", candidate)
    if not isinstance(module, nn.Module):
        return candidate
    method = getattr(module, "_orig_mod", module).forward if candidate is module else candidate
    arguments = [] if isinstance(method, torch.ScriptMethod) else list(inspect.signature(method).parameters.values())
    if len(arguments) > 1:
        second = arguments[1]
        is_required = second.default is second.empty and second.kind < second.VAR_POSITIONAL
        if second.name == "dtype" or (is_required and second.name not in _MASKS):
            return candidate  # it is a function (x, dtype) already
    return ModuleCopies(candidate, module, [argument.name for argument in arguments])


class Calls:
    """The candidate's `values` on all `inputs`, as [inputs, heads] for each dtype, the widest first.

    If it raises on the audit's own inputs, then `crash` says so, and only the user's inputs are kept.
    """

    def __init__(self, candidate: Any, inputs: Inputs, dtypes: Sequence[torch.dtype], heads: int | None) -> None:
        self.candidate, self.inputs, self.heads = candidate, inputs, heads
        self.crash, self.is_torch = "", False
        given = inputs.rows_of(GIVEN)
        self.values = {dtype: self.call(given, dtype) for dtype in dtypes}
        own = np.arange(len(given), len(inputs))
        blocks = np.split(own, range(_BATCH, len(own), _BATCH))
        try:
            self.values = {
                dtype: np.concatenate([first, *(self.call(block, dtype) for block in blocks)])
                for dtype, first in self.values.items()
            }
        except CandidateError as error:
            self.crash, self.inputs = f"On inputs that the audit made, {error}.", inputs.take(given)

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
            raise CandidateError(f"the candidate returned the shape {list(values.shape)}, not {shape}")
        return values.reshape(shape)

    def raw_call(self, rows: np.ndarray, dtype: torch.dtype) -> Any:
        """Whatever the candidate returns. It gets copies, of the kind that the user gave."""
        inputs = self.inputs
        arrays = [inputs.x[rows], inputs.observed[rows]] if inputs.masked else [inputs.x[rows]]
        x, *observed = map(torch.from_numpy, arrays) if inputs.as_tensors else arrays
        try:
            return self.candidate(x, dtype, *observed)
        except Exception as error:
            called = "candidate(x, dtype, observed)" if observed else "candidate(x, dtype)"
            if isinstance(self.candidate, ModuleCopies):
                called = "the module"
                if observed and not self.candidate.mask:
                    called = "with no `observed`, the module got NaN for what is missing, and"
            message = f"{called} raised {error!r} on {len(rows):,} inputs in {dtype_name(dtype)}"
            if dtype == torch.float64 and isinstance(error, RuntimeError) and "double" in str(error).lower():
                message += "; if it runs only in float32, pass dtypes=[torch.float32]"
            raise CandidateError(message) from error

    def culprit(self, rows: np.ndarray, dtype: torch.dtype, backward: bool = False) -> Culprit | None:
        """What a trace of the candidate finds on these rows."""
        if not self.is_torch:
            return None
        try:
            with torch.set_grad_enabled(backward):
                return trace(self.raw_call, rows, dtype, backward=backward).culprit
        except Exception:  # it fails on this batch, or has no gradient, which a check has said
            return None
