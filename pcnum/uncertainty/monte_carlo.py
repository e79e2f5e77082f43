"""Monte Carlo dropout: the baseline that the moments stand in for."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic.precision import strict
from pcnum.evidence import Evidence
from pcnum.kernels import check_path
from pcnum.limits import MAX_PASSES, MAX_SEED, require_memory, whole_number
from pcnum.model.circuit import Circuit
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.moments import working_dtype
from pcnum.uncertainty.posteriors import Posterior, log_priors
from pcnum.uncertainty.quick import has_dropout_kernel
from pcnum.uncertainty.sampled import sampled_heads


@torch.no_grad()
def dropout_samples(
    circuit: Circuit, x: Any, p: float = 0.2, masks: str = "edge", passes: int = 100, **options: Any
) -> Tensor:
    """The log heads in each pass, as float64 [passes, batch, heads]. A head that loses every path is -inf.

    The options are `root`, `observed`, `device` and `path` as in `dropout_moments`, `seed=0`,
    `dtype=torch.float64`, and `shared=True`, which gives all inputs the same masks. Masks of its own for each input
    take far longer.
    """
    count, device, blocks = _blocks(circuit, x, p, masks, passes, **options)
    require_memory(8 * passes * count * circuit.heads, f"keeping {passes:,} passes of {count:,} inputs", device)
    heads = torch.empty(passes, count, circuit.heads, dtype=torch.float64, device=device)
    with strict(device):
        for some, rows, values in blocks:
            heads[some, rows] = values
    return heads


@torch.no_grad()
def monte_carlo_posterior(
    circuit: Circuit,
    x: Any,
    p: float = 0.2,
    masks: str = "edge",
    passes: int = 100,
    *,
    priors: Any = None,
    **options: Any,
) -> Posterior:
    """The mean and variance of the posterior over the passes of `dropout_samples`, which are not kept."""
    count, device, blocks = _blocks(circuit, x, p, masks, passes, **options)
    prior = log_priors(priors, circuit.heads).to(device)
    mean, squares = (prior.new_zeros(count, circuit.heads) for _ in range(2))
    defined = prior.new_zeros(count, 1)
    with strict(device):
        for _, rows, heads in blocks:
            values = (heads + prior).softmax(2)
            offsets = (values - mean[rows]).nan_to_num_(0)  # Welford's update, a block at a time
            defined[rows] += (~values[..., :1].isnan()).sum(0)
            mean[rows] += (offsets.sum(0) / defined[rows]).nan_to_num_(0)
            squares[rows] += (offsets * (values - mean[rows])).nansum(0)
    for row in (defined == 0).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"x[{row}] has probability 0 in every class in all {passes:,} passes, so it has no posterior; "
            "try more passes, a smaller p or root=False"
        )
    return Posterior(mean / mean.sum(1, keepdim=True), squares / defined, passes - defined[:, 0].long())


def _blocks(
    circuit: Circuit,
    x: Any,
    p: float,
    masks: str,
    passes: int,
    *,
    root: bool = True,
    seed: int = 0,
    shared: bool = True,
    dtype: torch.dtype = torch.float64,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> tuple[int, torch.device, Iterator[tuple[slice, slice, Tensor]]]:
    evidence, dropout, dtype = Evidence(circuit, x, observed), Dropout(p, masks, root), working_dtype(dtype)
    passes, seed = whole_number("passes", passes, most=MAX_PASSES), whole_number("seed", seed, 0, MAX_SEED)
    circuit = circuit.on(device)
    circuit.check_parameters()
    require_memory(40 * sum(t.logits.numel() for t in circuit.tables), "masking this circuit's weights", circuit.device)
    if check_path(path) != "plain" and shared and has_dropout_kernel(circuit, dtype):
        from pcnum.kernels.cpu.dropout import OuterKernel

        return len(evidence), circuit.device, OuterKernel(circuit, dropout).samples(evidence, passes, seed)
    if path == "fast":
        raise ValueError("the fast path is for a RAT-SPN in float32 on the CPU, with shared masks")
    return len(evidence), circuit.device, sampled_heads(circuit, evidence, dropout, passes, seed, shared, dtype)
