"""The choice between the plain path and a fast copy of it. This is all that the core knows of the kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from pcnum.arithmetic.emulated import EmulatedEvaluator
from pcnum.arithmetic.plain import Evaluator, PlainEvaluator
from pcnum.arithmetic.precision import Dtype, Precision
from pcnum.arithmetic.schemes import Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import one_of

PATHS = ("auto", "plain", "fast")

FAST_PATHS: list[Callable[[Circuit, Scheme, torch.dtype, str], Evaluator | None]] = []
"""Each gives its evaluator if it serves the call and `path` allows it. `pcnum.kernels` adds its own."""

SHORTCUTS: list[Callable[[Circuit, Evidence, torch.dtype], tuple[Tensor, Tensor] | None]] = []
"""Kernels for the default alone, which follow no scheme. Each gives None if it does not serve the call.

Otherwise it gives log-likelihoods [batch, heads], with NaN where underflow could matter, and their error [batch, 1].
With the error 0, even -inf is the truth.
"""


def check_path(path: str) -> str:
    return one_of("path", path, PATHS)


def choose_evaluator(circuit: Circuit, scheme: Scheme, dtype: Dtype, path: str) -> Evaluator:
    """The fast evaluator if `path` allows it and there is one, else the plain one."""
    if isinstance(dtype, Precision):
        if check_path(path) == "fast":
            raise ValueError("there is no fast path here: an emulated format runs on the plain walk")
        return EmulatedEvaluator(circuit, scheme, dtype)
    for offer in FAST_PATHS:
        evaluator = offer(circuit, scheme, dtype, check_path(path))
        if evaluator is not None:
            return evaluator
    return PlainEvaluator(circuit, scheme, dtype)


def take_shortcut(circuit: Circuit, evidence: Evidence, dtype: torch.dtype, path: str) -> tuple[Tensor, Tensor] | None:
    """What the first of the `SHORTCUTS` that serves the call gives, if `path` allows it."""
    for shortcut in SHORTCUTS if check_path(path) != "plain" else []:
        found = shortcut(circuit, evidence, dtype)
        if found is not None:
            return found
    return None
