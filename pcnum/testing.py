"""The audit, for a user's own test suite."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pcnum.api.functions import audit
from pcnum.circuit.circuit import Circuit
from pcnum.referee.audit.report import Report


def assert_faithful(
    candidate: Callable[..., Any],
    circuit: Circuit | None,
    x: Any,
    *,
    dtypes: Iterable[torch.dtype] = (torch.float32, torch.float64),
    observed: Any = None,
    seed: int = 0,
    parameters: Tensor | Iterable[Tensor] | None = None,
    categories: int | Sequence[int] | None = None,
) -> Report:
    """Run `pcnum.audit`, and raise an AssertionError with its report if it fails or is inconclusive.

    Args:
        candidate: A function `(x, dtype)` that returns log-likelihoods in nats, or a torch module.
        circuit: The circuit that the candidate should compute, or None.
        x: Inputs that the candidate has to cope with.
        dtypes: The dtypes to ask the candidate for.
        observed: A mask that is False for marginalised variables, and is the candidate's third argument.
        seed: The seed of the inputs that the audit adds.
        parameters: A module's parameters, or float64 tensors that a function reads, to check the gradient in.
        categories: Without a circuit, how many values each variable takes.
    Returns:
        The report, which has passed.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> def mine(x, dtype):
        ...     return torch.tensor([0.25, 0.75], dtype=dtype)[x].log()
        >>> pcnum.testing.assert_faithful(mine, circuit, [[0], [1]]).outcome
        'passed'
    """
    __tracebackhide__ = True
    report = audit(
        candidate, circuit, x, dtypes=dtypes, observed=observed, seed=seed, parameters=parameters, categories=categories
    )
    if not report.passed:
        raise AssertionError(str(report))
    return report
