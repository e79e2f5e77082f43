"""Fast copies of the plain paths, and what each of them serves. `arithmetic.paths.choose_kernel` picks among them.

A kernel serves only the very classes of scheme that it was written for, since a subclass may compute anything.
"""

import warnings

import torch

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.paths import KERNELS, Kernel, Task
from pcnum.arithmetic.precision import is_narrow
from pcnum.arithmetic.schemes import LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.layers import ElementwiseLayer, MixtureLayer
from pcnum.circuit.leaves import GaussianLeaves

FAST_SCHEMES = (LogSumExp, NoFlo, PowerOfTwo)
_OTHER_KINDS = "kernels serve categorical leaves under elementwise products only, with normalised weights"
_WIDEST_ON_GPU = 8192  # components; a wider row does not fit in the registers


def _why_not_evaluate(circuit: Circuit, scheme: Scheme, dtype: torch.dtype) -> str | None:
    if type(scheme) not in FAST_SCHEMES:
        return f"kernels serve LogSumExp, NoFlo and PowerOfTwo themselves, not {scheme.name}"
    if dtype != torch.float32:
        return f"kernels compute in float32, not {dtype}"
    if not circuit.is_categorical_elementwise:
        return _OTHER_KINDS
    return None if circuit.device.type == "cpu" else _why_not_on_gpu(circuit)


def _why_not_on_gpu(circuit: Circuit) -> str | None:
    if max(table.logits.shape[2] for table in circuit.tables) > _WIDEST_ON_GPU:
        return f"the GPU kernels hold at most {_WIDEST_ON_GPU:,} components"
    try:
        from pcnum.kernels.gpu.selfcheck import obstacle
    except (ImportError, AttributeError) as error:
        reason = f"the GPU kernels need Triton 3.6 or later, and could not be imported ({error})"
        warnings.warn(f"{reason}. pcnum takes the plain path.", RuntimeWarning, stacklevel=1)
        return reason
    return obstacle(circuit.device)


def _why_not_in_place(circuit: Circuit) -> str | None:
    if not circuit.is_categorical_elementwise:
        return _OTHER_KINDS
    if all(p.dtype == torch.float32 and p.requires_grad and p.is_contiguous() for p in circuit.parameters()):
        return None
    return "the fused optimiser needs contiguous float32 parameters, none of them frozen"


def _why_not_step(circuit: Circuit, scheme: Scheme, dtype: torch.dtype) -> str | None:
    return _why_not_in_place(circuit) or _why_not_evaluate(circuit, scheme, dtype)


def _why_not_update(circuit: Circuit, scheme: Scheme, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64 or isinstance(scheme, ExtendedRange) or type(scheme).marginal is not Scheme.marginal:
        return "the fused optimiser keeps float32 weights, and takes a marginalised leaf to be 1"
    return _why_not_in_place(circuit)


def _why_not_sparse(circuit: Circuit, scheme: None, dtype: torch.dtype) -> str | None:
    if is_narrow(dtype):
        return f"the graphs' kernel computes in float64, and would hide the rounding of {dtype}"
    if circuit.is_categorical_elementwise or not circuit.is_sparse:
        return "the graphs' kernel serves the circuits of single nodes that the schemes' kernels do not"
    if any(isinstance(layer, MixtureLayer) and layer.child_regions.shape[2] > 1 for layer in circuit.layers):
        return "the graphs' kernel takes sums and products in layers of their own"
    return None


def is_tree_of_pairs(circuit: Circuit) -> bool:
    """True for a tree in which every layer takes outer products of pairs from one earlier layer."""
    return circuit.is_tree and all(
        not isinstance(layer, ElementwiseLayer) and layer.child_regions.shape[-1] == 2 and len(layer.sources) == 1
        for layer in circuit.layers
    )


def why_not_rat_spn(circuit: Circuit, scheme: Scheme | None, dtype: torch.dtype) -> str | None:
    is_gaussian = isinstance(circuit.leaves, GaussianLeaves)
    if dtype == torch.float32 and is_gaussian and circuit.normalised and is_tree_of_pairs(circuit):
        return None
    return "these kernels serve a RAT-SPN in float32 on the CPU"


def _why_not_classifier(circuit: Circuit, scheme: Scheme | None, dtype: torch.dtype) -> str | None:
    if scheme and type(scheme) not in (NoFlo, ExtendedRange):
        return f"a classifier's kernels serve NoFlo and ExtendedRange themselves, not {scheme.name}"
    if obstacle := why_not_rat_spn(circuit, scheme, dtype):
        return obstacle
    if any(table.logits.dtype != torch.float32 or not table.logits.is_contiguous() for table in circuit.tables):
        return "a classifier's kernels need contiguous float32 parameters"
    return None


KERNELS += [
    Kernel(Task.EVALUATE, "cpu", _why_not_evaluate, "pcnum.kernels.cpu.driver:CpuEvaluator"),
    Kernel(Task.EVALUATE, "cuda", _why_not_evaluate, "pcnum.kernels.gpu.driver:GpuEvaluator"),
    Kernel(Task.DEFAULT_QUERY, "cpu", _why_not_sparse, "pcnum.kernels.cpu.sparse:sparse_log_likelihood"),
    Kernel(Task.STEP, "cpu", _why_not_step, "pcnum.kernels.cpu.driver:CpuStepper"),
    Kernel(Task.STEP, "cuda", _why_not_step, "pcnum.kernels.gpu.driver:GpuStepper"),
    Kernel(Task.UPDATE, "cpu", _why_not_update, "pcnum.kernels.cpu.driver:WalkStepper"),
    Kernel(Task.COUNT, "cpu", _why_not_step, "pcnum.kernels.cpu.driver:CpuCounter"),
    Kernel(Task.CLASSIFIER_STEP, "cpu", _why_not_classifier, "pcnum.kernels.cpu.classifier:ClassifierKernel"),
    Kernel(Task.DROPOUT, "cpu", why_not_rat_spn, "pcnum.kernels.cpu.dropout:OuterKernel"),
]
