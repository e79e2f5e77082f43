"""Fast copies of the plain path, and the choice between the two. Numba and Triton are imported only when needed."""

import warnings

import torch

from pcnum.arithmetic.counts import Counter, EvaluatingCounter
from pcnum.arithmetic.plain import Evaluator, PlainEvaluator
from pcnum.arithmetic.schemes import LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.arithmetic.step import Adam, PlainStepper, Stepper
from pcnum.dropout.quick import serves
from pcnum.limits import one_of
from pcnum.model.circuit import Circuit

PATHS = ("auto", "plain", "fast")
FAST_SCHEMES = (LogSumExp, NoFlo, PowerOfTwo)
_OTHER_KINDS = "kernels serve categorical leaves under elementwise products only"
_WIDEST_ON_GPU = 8192  # components; a wider row does not fit in the registers


def choose_evaluator(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, path: str) -> Evaluator:
    """The fast evaluator if `path` allows it and there is one, else the plain one."""
    if not _use_kernels(path, _no_kernel(scheme, dtype), circuit):
        return PlainEvaluator(circuit, scheme, dtype)
    if circuit.device.type == "cuda":
        from pcnum.kernels.gpu.driver import GpuEvaluator

        return GpuEvaluator(circuit, scheme)
    from pcnum.kernels.cpu.driver import CpuEvaluator

    return CpuEvaluator(circuit, scheme)


def choose_stepper(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, adam: Adam, path: str) -> Stepper:
    """The fastest training step that `path` allows.

    On the CPU, a scheme or dtype without kernels still has the fused optimiser under its plain walk.
    """
    obstacle = _not_fusable(circuit)
    if _use_kernels(path, obstacle or _no_kernel(scheme, dtype), circuit):
        if circuit.device.type == "cuda":
            from pcnum.kernels.gpu.driver import GpuStepper

            return GpuStepper(circuit, scheme, adam)
        from pcnum.kernels.cpu.driver import CpuStepper

        return CpuStepper(circuit, scheme, adam)
    if path == "auto" and not obstacle and circuit.device.type == "cpu" and dtype != torch.float64:
        from pcnum.kernels.cpu.driver import WalkStepper

        return WalkStepper(circuit, scheme, dtype, adam)
    return PlainStepper(circuit, scheme, dtype, adam)


def choose_counter(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, path: str) -> Counter:
    """The fastest way to expected counts that `path` allows."""
    if (
        circuit.device.type == "cpu"
        and _use_kernels(path, _no_kernel(scheme, dtype), circuit)
        and not _not_fusable(circuit)
    ):
        from pcnum.kernels.cpu.driver import CpuCounter

        return CpuCounter(circuit, scheme)
    return EvaluatingCounter(lambda: choose_evaluator(circuit, scheme, dtype, path))


def has_dropout_kernel(circuit: Circuit, dtype: torch.dtype) -> bool:
    return circuit.device.type == "cpu" and dtype == torch.float32 and not circuit.categories and serves(circuit)


def check_path(path: str) -> str:
    return one_of("path", path, PATHS)


def _use_kernels(path: str, obstacle: str | None, circuit: Circuit) -> bool:
    if check_path(path) == "plain":
        return False
    obstacle = obstacle or _no_backend(circuit)
    if path == "fast" and obstacle:
        raise ValueError(f"there is no fast path here: {obstacle}")
    return not obstacle


def _no_kernel(scheme: Scheme, dtype: torch.dtype) -> str | None:
    if type(scheme) not in FAST_SCHEMES:
        return f"kernels serve LogSumExp, NoFlo and PowerOfTwo themselves, not {scheme.name}"
    return None if dtype == torch.float32 else f"kernels compute in float32, not {dtype}"


def _no_backend(circuit: Circuit) -> str | None:
    if not circuit.short_form:
        return _OTHER_KINDS
    if circuit.device.type == "cpu":
        return None
    if max(table.logits.shape[2] for table in circuit.tables) > _WIDEST_ON_GPU:
        return f"the GPU kernels hold at most {_WIDEST_ON_GPU:,} components"
    try:
        from pcnum.kernels.gpu.driver import obstacle
    except (ImportError, AttributeError) as error:
        reason = f"the GPU kernels need Triton 3.6 or later, and could not be imported ({error})"
        warnings.warn(f"{reason}. pcnum takes the plain path.", RuntimeWarning, stacklevel=1)
        return reason
    return obstacle(circuit.device)


def _not_fusable(circuit: Circuit) -> str | None:
    if not circuit.short_form:
        return _OTHER_KINDS
    if all(p.dtype == torch.float32 and p.requires_grad and p.is_contiguous() for p in circuit.parameters()):
        return None
    return "the fused optimiser needs contiguous float32 parameters, none of them frozen"
