"""Likelihoods, marginals and conditionals."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import log_ratio, relative_logs
from pcnum.arithmetic.gradients import Query, Undifferentiable, differentiable, with_logits
from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import Precision, as_format, is_narrow, strict
from pcnum.arithmetic.schemes import PowerOfTwo, Scheme, check_scheme
from pcnum.arithmetic.trusted import FAR, ExtendedEvaluator, Tolerance, is_far, rounding_error, row_blocks
from pcnum.arithmetic.walk import Value, map_parts
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import require_memory, whole_number

POWER_OF_TWO = PowerOfTwo()
_NO_GRADIENT = (
    "some given values have a log-likelihood below -1e9, where a conditional's gradient is a difference of slopes that "
    "float64 cannot resolve; standardise the inputs, or leave that one out"
)


def log_likelihood(
    circuit: Circuit,
    x: Any,
    scheme: Scheme | None = None,
    dtype: Any = torch.float32,
    observed: Any = None,
    *,
    device: str | torch.device | None = None,
    path: str = "auto",
    tf32: bool = False,
) -> Tensor:
    """The log-likelihood of each input, in nats.

    With no scheme, in float32 or float64, it is within 1e-4 nats or 1e-6 of its size for every input: a row that
    underflow or rounding could spoil is computed again in a safer way. A named scheme follows its own algorithm,
    failures included. The result is differentiable in the circuit's parameters, and in a real-valued `x`.

    Args:
        circuit: The circuit.
        x: An array or tensor [batch, variables], a batch of images, a data frame or a file.
        scheme: The arithmetic to study, such as `NoFlo()`, or None for the one to trust.
        dtype: The format to compute in: one of torch's four, or an emulated one, such as a `Float` or a `Precision`.
        observed: A boolean mask shaped like `x` or like one input. False marginalises a variable.
        device: Where to compute; by default where the circuit is.
        path: "plain" for the torch walk, "fast" for the kernels, or "auto" for the kernels where there are some.
        tf32: Let a GPU use TF32 in float32 matrix products, on the plain path. The tolerance no longer holds.

    Returns:
        Float64 [batch], or [batch, heads] for a root with several outputs. An input of probability 0 gives -inf,
        and adds nothing to a gradient.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]], [[0.5, 0.5]]], [([[0, 1]], [[[1.0]]])])
        >>> pcnum.log_likelihood(circuit, [[1, 0]]).exp().item()
        0.375
        >>> pcnum.log_likelihood(circuit, [[1, 0]], observed=[True, False]).exp().item()
        0.75
    """
    evidence = Evidence(circuit, x, observed)
    return Query(circuit.on(device), evidence, scheme, dtype, path, tf32).run(x).squeeze(1)


def conditional_log_likelihood(
    circuit: Circuit,
    x: Any,
    scheme: Scheme | None = None,
    *,
    given: Any,
    observed: Any = None,
    dtype: Any = torch.float32,
    device: str | torch.device | None = None,
    path: str = "auto",
    tf32: bool = False,
) -> Tensor:
    """The log-likelihood of the observed variables, given some others.

    With no scheme, the tolerance of `log_likelihood` holds for this difference itself, however unlikely the given
    values are.

    Args:
        circuit: The circuit.
        x: Its inputs, which hold the values of both sets of variables.
        scheme: As in `log_likelihood`.
        given: A boolean mask of the variables to condition on, shaped like `x` or like one input.
        observed: A mask of the variables to ask about; by default all the others.
        dtype, device, path, tf32: As in `log_likelihood`.

    Returns:
        Float64 [batch], or [batch, heads]. Given values of probability 0 raise a ValueError.

    Example:
        >>> coins = [[[0.9, 0.1], [0.1, 0.9]]] * 2
        >>> circuit = pcnum.Circuit.from_arrays(coins, [([[0, 1]], [[[0.5, 0.5]]])])
        >>> round(pcnum.conditional_log_likelihood(circuit, [[1, 1]], given=[True, False]).exp().item(), 4)
        0.82
    """
    evidence = Evidence(circuit, x, observed)
    condition = evidence.mask(given, "given")
    above = Evidence(circuit, evidence.x, None if evidence.observed is None else evidence.observed | condition)
    below, circuit, dtype = Evidence(circuit, evidence.x, condition), circuit.on(device), as_format(dtype)
    if scheme is None and dtype == torch.float32 and not circuit.leaves.tabulated:
        # Such leaves can have steep slopes, which must cancel before they are rounded to float32.
        circuit, dtype = with_logits(circuit, [table.logits.double() for table in circuit.tables]), torch.float64
        x = x if differentiable(x) is None else x.double()
    denominator = Query(circuit, below, scheme, dtype, path, tf32).run(x)
    impossible = (denominator == -math.inf).nonzero()
    if len(impossible):
        raise ValueError(
            f"the given values of x[{int(impossible[0, 0])}] have probability 0{f' in {scheme.name}' if scheme else ''}"
            ", so there is no conditional on them"
        )
    result = Query(circuit, above, scheme, dtype, path, tf32).run(x) - denominator
    if scheme is None and not (isinstance(dtype, Precision) or is_narrow(dtype)):
        sure = Tolerance().allows(2 * rounding_error(circuit, dtype), result) & (denominator.abs() < FAR)
        rows = np.flatnonzero((~sure & (result > -math.inf)).any(1).tolist())
        if len(rows):
            exact, rough = _exact_ratios(circuit, above, below, rows), result[rows]
            slopes = (rough - rough.detach()).masked_fill(rough == -math.inf, 0)  # 0, with the right derivatives
            result = result.index_put((torch.as_tensor(rows, device=result.device),), exact + slopes)
        if is_far(denominator).any():
            result = Undifferentiable.apply(result, _NO_GRADIENT)
    return result.squeeze(1)


@torch.no_grad()
def _exact_ratios(circuit: Circuit, above: Evidence, below: Evidence, rows: np.ndarray) -> Tensor:
    evaluator, ratios = ExtendedEvaluator(circuit), []
    with strict(circuit.device):
        for block in row_blocks(rows, evaluator.block):
            ratios.append(log_ratio(evaluator.heads(above.codes(block)), evaluator.heads(below.codes(block))))
    return torch.cat(ratios).detach()


@torch.no_grad()
def weighted_heads(
    circuit: Circuit,
    evidence: Evidence,
    log_weights: Tensor,
    scheme: Scheme | None,
    dtype: torch.dtype,
    path: str = "auto",
    tf32: bool = False,
) -> Tensor:
    """log p + `log_weights` [heads], less a constant for each input: what a posterior is the softmax of.

    With no scheme, each is within 1e-4 nats, however unlikely the input is.
    """
    query = Query(circuit, evidence, scheme, dtype, path, tf32)
    query.tolerance = Tolerance(share=0)
    joint = query.run() + log_weights
    rows = np.flatnonzero(is_far(joint).tolist())
    if scheme is None and len(rows):
        evaluator = ExtendedEvaluator(circuit)
        weights = evaluator.scheme.leaf_from_log(log_weights, torch.float64)
        with strict(circuit.device):
            for block in row_blocks(rows, evaluator.block):
                weighted = evaluator.scheme.product([evaluator.heads(evidence.codes(block)), weights])
                joint[block] = relative_logs(weighted)
    return joint


def layer_values(
    circuit: Circuit,
    x: Any,
    scheme: Scheme = POWER_OF_TWO,
    *,
    dtype: Any = torch.float32,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
) -> list[Value]:
    """What a scheme stores in every layer, without gradients.

    Args:
        circuit, x: As in `log_likelihood`.
        scheme: The scheme whose values to show. Its `read` turns one into logarithms.
        dtype, observed, device, path: As in `log_likelihood`.

    Returns:
        A value for each layer, leaves first: a tensor [regions, batch, components], or a named tuple of tensors.
        An emulated format's numbers are given in float64. If it is wider than that, only `read` can use them.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]], [[0.5, 0.5]]], [([[0, 1]], [[[1.0]]])])
        >>> [value.flatten().tolist() for value in pcnum.layer_values(circuit, [[1, 0]], pcnum.Linear())]
        [[0.75, 0.5], [0.375]]
    """
    evidence = Evidence(circuit, x, observed)
    evidence.require_inputs()
    circuit, scheme, dtype = circuit.on(device), check_scheme(scheme), as_format(dtype)
    # Every layer is kept, and the one being made needs a few more tensors like its own, or one over its edges.
    sizes = [table.logits[:, 0].numel() for table in circuit.tables]
    edges = max((layer.logits if scheme.per_edge else layer.logits[..., 0]).numel() for layer in circuit.layers)
    size = len(evidence) * getattr(dtype, "itemsize", 32) * (sum(sizes) + 3 * max(edges, *sizes))
    require_memory(size, f"keeping every layer's values for {len(evidence):,} inputs", circuit.device)
    with torch.no_grad(), strict(circuit.device):
        values = list(choose_evaluator(circuit, scheme, dtype, path).values(evidence.codes()))
    if not isinstance(dtype, Precision) or dtype.is_wide:
        return values
    return [map_parts(lambda part: part.double() if part.is_floating_point() else part, value) for value in values]


def bits_per_dimension(log_p: Any, variables: int) -> float:
    """The mean of -log2 p, divided by the number of variables.

    Args:
        log_p: Log-likelihoods in nats, from `log_likelihood` or from either reference.
        variables: The number of variables in one input.

    Returns:
        The bits per dimension. Less is better.

    Example:
        >>> round(pcnum.bits_per_dimension(np.log([0.25, 0.25]), variables=2), 6)
        1.0
    """
    values = as_numpy(np.array(log_p, np.float64) if isinstance(log_p, list) else log_p, "log_p")
    if not values.size:
        raise ValueError("log_p is empty, so it has no mean")
    return -float(np.mean(values, dtype=np.float64)) / (whole_number("variables", variables) * math.log(2))
