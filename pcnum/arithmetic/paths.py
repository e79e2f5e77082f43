"""The one choice between the plain path and a fast copy of it. This is all that the core knows of the kernels."""

from collections.abc import Callable
from enum import Enum
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from pcnum.arithmetic.emulation import EmulatedEvaluator
from pcnum.arithmetic.plain import Evaluator, PlainEvaluator
from pcnum.arithmetic.precision import Dtype, Precision
from pcnum.arithmetic.schemes import Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import one_of

PATHS = ("auto", "plain", "fast")


class Task(Enum):
    """What a kernel can do. The kernels of one task take the same arguments."""

    EVALUATE = "evaluation in a scheme"
    DEFAULT_QUERY = "a query that names no scheme"
    """These follow no scheme. From (circuit, evidence) they give log-likelihoods [batch, heads], with NaN where
    underflow could matter, and their error [batch, 1]. With the error 0, even -inf is the truth."""
    STEP = "a step of Adam"
    UPDATE = "Adam's update under the plain walk"
    COUNT = "expected counts"
    CLASSIFIER_STEP = "a classifier's step"
    DROPOUT = "dropout's moments and passes"


class Kernel(NamedTuple):
    """A fast path. Its `name`, "module:attribute", is imported only once it is chosen, and Numba or Triton with it."""

    task: Task
    device: str
    obstacle: Callable[[Circuit, Any, torch.dtype], str | None]  # why it cannot serve this scheme and dtype, or None
    name: str


KERNELS: list[Kernel] = []
"""The rooms above add theirs when `pcnum` is imported."""


def check_path(path: str) -> str:
    return one_of("path", path, PATHS)


def choose_kernel(
    task: Task,
    circuit: Circuit,
    scheme: Scheme | None,
    dtype: Dtype,
    path: str,
    *,
    obstacle: str | None = None,
    optional: bool = False,
) -> Any:
    """The class or function that serves this call, or None for the plain path.

    `obstacle` is a reason against kernels that the caller knows. If there is none for the path "fast", a ValueError
    gives the reason, unless this kernel is `optional` because the caller has another to try.
    """
    if check_path(path) == "plain":
        return None
    if isinstance(dtype, Precision):
        obstacle = "an emulated format runs on the plain walk"
    elif obstacle is None:
        device = circuit.device.type
        obstacle = f"there is no kernel for {task.value} on the device {device}"
        for kernel in KERNELS:
            if (kernel.task, kernel.device) == (task, device):
                obstacle = kernel.obstacle(circuit, scheme, dtype)
                if obstacle is None:
                    return resolve_name(kernel.name)
    if path == "fast" and not optional:
        raise ValueError(f"there is no fast path here: {obstacle}")
    return None


def choose_evaluator(circuit: Circuit, scheme: Scheme, dtype: Dtype, path: str, *, step: int = 0) -> Evaluator:
    """The fast evaluator if `path` allows it and there is one, else the plain one. `step` is that of training."""
    if kernel := choose_kernel(Task.EVALUATE, circuit, scheme, dtype, path):
        return kernel(circuit, scheme)
    if isinstance(dtype, Precision):
        return EmulatedEvaluator(circuit, scheme, dtype, step=step)
    return PlainEvaluator(circuit, scheme, dtype)
