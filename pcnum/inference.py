"""Likelihoods, marginals and conditionals."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pcnum.arithmetic.precision import as_dtype, strict
from pcnum.arithmetic.schemes import PowerOfTwo, Scheme, check_scheme
from pcnum.arithmetic.values import Value
from pcnum.evidence import Evidence, mask_like
from pcnum.kernels import choose_evaluator
from pcnum.limits import require_memory, whole_number
from pcnum.model.arrays import as_numpy
from pcnum.model.circuit import Circuit

DEFAULT_SCHEME = PowerOfTwo()


def log_likelihood(
    circuit: Circuit,
    x: Any,
    scheme: Scheme = DEFAULT_SCHEME,
    dtype: torch.dtype = torch.float32,
    observed: Any = None,
    *,
    device: str | torch.device | None = None,
    path: str = "auto",
    tf32: bool = False,
) -> Tensor:
    """log p(x), computed in `dtype` and returned as float64 [batch], or [batch, heads] for a root with several.

    Variables that are False in `observed` are marginalised. The result is differentiable, once, in the circuit's
    parameters; an input of probability 0 gives -inf and adds nothing to the gradient. Both passes work in blocks, in
    bounded memory. `path` is "plain", "fast", or "auto" for the fast one where it exists. `tf32` lets a GPU use TF32
    in float32 matrix products, on the plain path.
    """
    evidence = Evidence(circuit, x, observed)
    circuit = circuit.on(device)
    if tf32 and path == "fast":
        raise ValueError("the fast path never uses TF32; leave out either tf32=True or path='fast'")
    settings = (check_scheme(scheme), as_dtype(dtype), "plain" if tf32 and path == "auto" else path)
    logits = [table.logits for table in circuit.tables]
    if torch.is_grad_enabled() and any(table.requires_grad for table in logits):
        evidence = evidence.snapshot()
    return _LogLikelihood.apply(circuit, evidence, settings, tf32, *logits).squeeze(1)


class _LogLikelihood(torch.autograd.Function):
    """Keeps no values for the backward pass, which evaluates each block again."""

    @staticmethod
    def forward(ctx: Any, circuit: Circuit, evidence: Evidence, settings: Any, tf32: bool, *logits: Tensor) -> Tensor:
        ctx.call = circuit, evidence, settings, tf32
        ctx.save_for_backward(*logits)
        log_p = torch.empty(len(evidence), circuit.heads, dtype=torch.float64, device=circuit.device)
        with strict(circuit.device, tf32=tf32):
            evaluator = choose_evaluator(circuit, *settings)
            for rows in evidence.slices(evaluator.block):
                log_p[rows] = evaluator.root(evidence.codes(rows))
        return log_p

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        circuit, evidence, settings, tf32 = ctx.call
        _ = ctx.saved_tensors  # raises if the weights have changed since the forward pass
        with strict(circuit.device, tf32=tf32):
            evaluator = choose_evaluator(circuit, *settings)
            flows = evaluator.flows((evidence.codes(rows), upstream[rows]) for rows in evidence.slices(evaluator.block))
        gradients = (table.gradient(flow) for table, flow in zip(circuit.tables, flows, strict=True))
        return None, None, None, None, *gradients


def conditional_log_likelihood(
    circuit: Circuit, x: Any, scheme: Scheme = DEFAULT_SCHEME, *, given: Any, observed: Any = None, **options: Any
) -> Tensor:
    """log p(observed variables | given variables). Both are masks; `options` are those of `log_likelihood`."""
    evidence = Evidence(circuit, x, observed)
    condition = evidence.known(mask_like(evidence.x, given, circuit, "given"))
    both = None if evidence.observed is None else evidence.observed | condition
    denominator = log_likelihood(circuit, evidence.x, scheme, observed=condition, **options)
    impossible = (denominator == -math.inf).nonzero()
    if len(impossible):
        raise ValueError(
            f"the given values of x[{int(impossible[0, 0])}] have probability 0 in {scheme.name}, "
            "so there is no conditional on them"
        )
    return log_likelihood(circuit, evidence.x, scheme, observed=both, **options) - denominator


def layer_values(
    circuit: Circuit,
    x: Any,
    scheme: Scheme = DEFAULT_SCHEME,
    *,
    dtype: torch.dtype = torch.float32,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> list[Value]:
    """What the scheme stores in every layer, leaves first, without gradients. `scheme.read` turns one into log p."""
    evidence = Evidence(circuit, x, observed)
    evidence.require_inputs()
    circuit, scheme, dtype = circuit.on(device), check_scheme(scheme), as_dtype(dtype)
    # Every layer is kept, and the one being made needs a few more tensors like its own, or one over its edges.
    sizes = [table.logits[:, 0].numel() for table in circuit.tables]
    edges = max((layer.logits if scheme.per_edge else layer.logits[..., 0]).numel() for layer in circuit.layers)
    size = len(evidence) * dtype.itemsize * (sum(sizes) + 3 * max(edges, *sizes))
    require_memory(size, f"keeping every layer's values for {len(evidence):,} inputs", circuit.device)
    with torch.no_grad(), strict(circuit.device):
        return list(choose_evaluator(circuit, scheme, dtype, path).values(evidence.codes()))


def bits_per_dimension(log_p: Any, variables: int) -> float:
    """The mean of -log2 p, for each variable. `log_p` may also be a list from either reference."""
    values = as_numpy(np.array(log_p, np.float64) if isinstance(log_p, list) else log_p, "log_p")
    if not values.size:
        raise ValueError("log_p is empty, so it has no mean")
    return -float(np.mean(values, dtype=np.float64)) / (whole_number("variables", variables) * math.log(2))
