"""Fast copies of the plain path, and the choice between the two. Numba and Triton are imported only when needed."""

import warnings

import torch
from torch import Tensor

from pcnum.arithmetic.paths import FAST_PATHS, SHORTCUTS, check_path
from pcnum.arithmetic.plain import Evaluator
from pcnum.arithmetic.precision import is_narrow
from pcnum.arithmetic.schemes import LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.layers import MixtureLayer

FAST_SCHEMES = (LogSumExp, NoFlo, PowerOfTwo)
_OTHER_KINDS = "kernels serve categorical leaves under elementwise products only, with normalised weights"
_WIDEST_ON_GPU = 8192  # components; a wider row does not fit in the registers


def fast_evaluator(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, path: str) -> Evaluator | None:
    """The fast evaluator, if `path` allows it and there is one."""
    if not use_kernels(circuit, scheme, dtype, path):
        return None
    if circuit.device.type == "cuda":
        from pcnum.kernels.gpu.driver import GpuEvaluator

        return GpuEvaluator(circuit, scheme)
    from pcnum.kernels.cpu.driver import CpuEvaluator

    return CpuEvaluator(circuit, scheme)


def sparse_shortcut(circuit: Circuit, evidence: Evidence, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """A circuit of single sums and products. The kernel is as accurate as the default's last resort."""
    if circuit.device.type != "cpu" or is_narrow(dtype) or circuit.is_categorical_elementwise or not circuit.is_sparse:
        return None
    if any(isinstance(layer, MixtureLayer) and layer.child_regions.shape[2] > 1 for layer in circuit.layers):
        return None
    from pcnum.kernels.cpu.sparse_driver import sparse_log_likelihood

    log_p = sparse_log_likelihood(circuit, evidence)
    return log_p, torch.zeros_like(log_p)


FAST_PATHS.append(fast_evaluator)
SHORTCUTS.append(sparse_shortcut)


def use_kernels(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, path: str, obstacle: str | None = None) -> bool:
    """Whether kernels serve this call. `obstacle` is a reason against them that the caller already knows."""
    if check_path(path) == "plain":
        return False
    obstacle = obstacle or _why_no_kernel(scheme, dtype) or _why_no_backend(circuit)
    if path == "fast" and obstacle:
        raise ValueError(f"there is no fast path here: {obstacle}")
    return not obstacle


def _why_no_kernel(scheme: Scheme, dtype: torch.dtype) -> str | None:
    if type(scheme) not in FAST_SCHEMES:
        return f"kernels serve LogSumExp, NoFlo and PowerOfTwo themselves, not {scheme.name}"
    return None if dtype == torch.float32 else f"kernels compute in float32, not {dtype}"


def _why_no_backend(circuit: Circuit) -> str | None:
    if not circuit.is_categorical_elementwise:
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


def why_not_fusable(circuit: Circuit) -> str | None:
    """Why kernels cannot update this circuit's logits in place, or None if they can."""
    if not circuit.is_categorical_elementwise:
        return _OTHER_KINDS
    if all(p.dtype == torch.float32 and p.requires_grad and p.is_contiguous() for p in circuit.parameters()):
        return None
    return "the fused optimiser needs contiguous float32 parameters, none of them frozen"
