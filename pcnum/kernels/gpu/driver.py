"""The way into the GPU path: whether it works on a device, and its evaluator and stepper."""

import threading
import warnings

import torch

from pcnum.circuit.hardware import resolve_device
from pcnum.kernels.gpu.evaluator import GpuEvaluator
from pcnum.kernels.gpu.selfcheck import Mismatch, self_check
from pcnum.kernels.gpu.stepper import GpuStepper

__all__ = ["GpuEvaluator", "GpuStepper", "obstacle"]

_verdicts: dict[torch.device, str | None] = {}
_checking = threading.Lock()  # a process captures one graph at a time


def obstacle(device: torch.device) -> str | None:
    """Why the kernels must not be used on `device`, or None. The first call runs the self-check, and may warn."""
    device = resolve_device(device, device)
    if device not in _verdicts:
        with _checking:
            if device not in _verdicts:
                _verdicts[device] = reason = _try(device)
                if reason:
                    warnings.warn(f"{reason}. pcnum takes the plain path on {device}.", RuntimeWarning, stacklevel=2)
    return _verdicts[device]


def _try(device: torch.device) -> str | None:
    try:
        self_check(device)
    except Mismatch as error:
        return f"the GPU kernels failed their self-check in {error}"
    except Exception as error:  # Triton, its C compiler, ptxas and the driver share no narrower class
        return f"the GPU kernels could not be compiled or run ({type(error).__name__}: {error})"
    return None
