"""A RAT-SPN's heads without dropout, as one pass of the Monte Carlo kernel that drops nothing."""

import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.uncertainty.fast_variances import has_dropout_kernel
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.rounding import Rounding
from pcnum.uncertainty.samplers import KernelSampler


@torch.no_grad()
def fast_heads(circuit: Circuit, evidence: Evidence, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """One of the default's `SHORTCUTS`."""
    if not has_dropout_kernel(circuit, dtype):
        return None
    circuit.check_parameters()
    sampler, rounding = KernelSampler(circuit, Dropout(0, "node", False)), Rounding(circuit)
    masks = [torch.ones(1, *layer.logits.shape[:2], dtype=torch.bool, device="cpu") for layer in circuit.layers]
    log_p = torch.empty(len(evidence), circuit.heads, dtype=torch.float64, device="cpu")
    for rows in evidence.slices(sampler.block):
        log_p[rows] = sampler.log_heads(evidence, rows, masks)[0]
    return log_p, (rounding.error(dtype) + rounding.of_size(log_p))[:, None]
