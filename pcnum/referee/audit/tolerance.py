"""How far a correct implementation can be from the truth, whichever of the five schemes it follows.

The user picks no tolerance. An error beyond `rounding`, but within `underflow`, is a matter of range.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.precision import FORMATS, unit_roundoff
from pcnum.arithmetic.queries import log_likelihood
from pcnum.arithmetic.schemes import EdgeLogSumExp, Linear, LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import block_rows
from pcnum.referee.audit.inputs import Inputs
from pcnum.referee.bounds import bound_for

# Nats. A bound can be so wide that it would excuse a fault, so an error passes only if it is small too.
# One up to LARGE counts as small where pcnum's own schemes round about as badly.
SMALL, LARGE = 0.1, 1.0
_SCALED = (LogSumExp(), EdgeLogSumExp(), NoFlo(), PowerOfTwo(compensated=False))  # Linear rounds as the last does
_OTHER_ORDERS = 2  # times the bound, since other code may add in another order, and round its output to the dtype
_U32 = unit_roundoff(torch.float32)


def lowest_normal(dtype: torch.dtype) -> float:
    """The logarithm of the dtype's smallest normal number."""
    return math.log(FORMATS[dtype].smallest_normal)


def small(size: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """The nats up to which an error is small: `SMALL`, or 16 roundings of a log-likelihood of this size."""
    return np.maximum(SMALL, 16 * min(unit_roundoff(dtype), _U32) * size)


def rounding(circuit: Circuit, inputs: Inputs, dtype: torch.dtype) -> np.ndarray:
    """Nats [inputs, heads]: the largest bound without underflow, and what it costs to make the weights in `dtype`.

    Our schemes round each weight once. Others take a softmax in the dtype, which costs a region with n inputs up to
    n + 16 roundings. They compute leaves there too, and so round (|x| + |μ|)² / σ² for a Gaussian.
    """
    u = unit_roundoff(dtype)
    regions, terms = _sizes(circuit)
    # Sums of 16-bit numbers are accumulated in float32.
    weights = 16 * regions * u + terms * min(u, _U32) + u * _cancellation(circuit, inputs)
    return _OTHER_ORDERS * _largest(circuit, inputs, dtype, _SCALED, underflow=False) + weights


def underflow(circuit: Circuit, inputs: Inputs, dtype: torch.dtype, linear: bool) -> tuple[np.ndarray, np.ndarray]:
    """How far above the truth, and how far below it, a scheme can be that is out of its range."""
    schemes = (*_SCALED, Linear()) if linear else _SCALED
    return _largest(circuit, inputs, dtype, schemes, upward=True), _largest(circuit, inputs, dtype, schemes)


def float32_weights(circuit: Circuit, inputs: Inputs, size: np.ndarray) -> np.ndarray:
    """How far a log-likelihood of this size moves if the weights, or their logarithms, were made in float32."""
    regions, _ = _sizes(circuit)
    return _U32 * (4 * regions + 2 * size + _cancellation(circuit, inputs))


def scheme_results(circuit: Circuit, inputs: Inputs, dtype: torch.dtype, linear: bool) -> np.ndarray:
    """[schemes, inputs, heads]: what the schemes in fact give, where a bound says only what they might."""
    results = []
    for scheme in (*_SCALED, Linear()) if linear else _SCALED:
        with suppress(ValueError):  # PowerOfTwo refuses an input that its exponent cannot hold
            results.append(_evaluate(circuit, inputs, scheme, dtype))
    return np.stack(results)


@dataclass(frozen=True)
class _Float32Weights(EdgeLogSumExp):
    def store(self, probabilities: Tensor, dtype: torch.dtype) -> Tensor:
        return super().store(probabilities.float().double(), dtype)


def with_float32_weights(circuit: Circuit, inputs: Inputs) -> np.ndarray:
    """The float64 results of a correct implementation whose weights were rounded to float32."""
    return _evaluate(circuit, inputs, _Float32Weights(), torch.float64)


def _evaluate(circuit: Circuit, inputs: Inputs, scheme: Scheme, dtype: torch.dtype) -> np.ndarray:
    values = log_likelihood(circuit, inputs.x, scheme, dtype, inputs.observed, path="plain")
    return values.view(len(inputs), -1).cpu().numpy()


def _largest(
    circuit: Circuit, inputs: Inputs, dtype: torch.dtype, schemes: Iterable[Scheme], **kind: bool
) -> np.ndarray:
    bounds = (bound_for(scheme, dtype, circuit, **kind) for scheme in schemes)
    return reduce(np.maximum, (_evaluate(circuit, inputs, bound, torch.float64) for bound in bounds if bound))


def _sizes(circuit: Circuit) -> tuple[int, int]:
    """The number of regions that hold distributions, and of the terms in one distribution from each.

    A sparse circuit has very many, and only those under one child of each sum add up their errors.
    """
    shapes = [circuit.leaves.padded_shape, *(list(layer.logits.shape) for layer in circuit.layers)]
    if not circuit.is_sparse:
        return sum(shape[0] for shape in shapes), sum(shape[0] * shape[1] for shape in shapes)
    counts = np.zeros((circuit.starts[-1] + 1, 2), np.int64)  # the last row serves the padding
    counts[: circuit.starts[1]] = 1, shapes[0][1]
    for start, layer, (regions, terms, _) in zip(circuit.starts[1:], circuit.layers, shapes[1:], strict=False):
        by_partition = counts[layer.child_regions].sum(-2).reshape(regions, -1, 2)
        counts[start : start + regions] = by_partition.max(1) + (1, terms)
    return int(counts[-2, 0]), int(counts[-2, 1])


def _cancellation(circuit: Circuit, inputs: Inputs) -> np.ndarray:
    """[inputs, 1]: the error of the leaves in unit roundoffs, if they are computed in the dtype itself."""
    leaves, evidence = circuit.leaves, Evidence(circuit, inputs.x, inputs.observed)
    weights, blocks = leaves.weights(), evidence.slices(block_rows(leaves.logits.numel(), circuit.device))
    errors = [leaves.cancellation(weights, evidence.codes(rows).to(circuit.device)) for rows in blocks]
    return torch.cat(errors).cpu().numpy()[:, None]
