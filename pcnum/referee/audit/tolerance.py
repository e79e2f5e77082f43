"""How far a correct implementation can be from the truth, whichever of the five schemes it follows.

The user picks no tolerance. An error beyond `rounding`, but within the bounds with `underflow`, is a matter of range.
"""

import math
from contextlib import suppress
from functools import cached_property, reduce

import numpy as np
import torch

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


def size(log_p: np.ndarray | float) -> np.ndarray:
    return np.abs(np.nan_to_num(log_p, posinf=0, neginf=0))


def small(log_p: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """The nats up to which an error is small: `SMALL`, or 16 roundings of the log-likelihood."""
    return np.maximum(SMALL, 16 * min(unit_roundoff(dtype), _U32) * size(log_p))


class Bounds:
    """Nats [inputs, heads]. `linear` says whether the candidate may be one that multiplies plain probabilities."""

    def __init__(self, circuit: Circuit, inputs: Inputs, dtype: torch.dtype, linear: bool) -> None:
        self.circuit, self.inputs, self.dtype, self.linear = circuit, inputs, dtype, linear
        self.schemes = (*_SCALED, Linear()) if linear else _SCALED
        u, (regions, terms), leaves = unit_roundoff(dtype), _sizes(circuit), _cancellation(circuit, inputs)
        # Our schemes round each weight once. Others take a softmax in the dtype, which costs a region with n inputs up
        # to n + 16 roundings, with 16 bits accumulated in float32. They compute their leaves in the dtype too.
        weights = 16 * regions * u + terms * min(u, _U32) + u * leaves
        self.rounding = _OTHER_ORDERS * self._largest(_SCALED, underflow=False) + weights
        self._float32_roundings = 4 * regions + leaves

    def float32_weights(self, log_p: np.ndarray) -> np.ndarray:
        """How far a log-likelihood moves if the weights, or their logarithms, were made in float32."""
        return _U32 * (self._float32_roundings + 2 * size(log_p))

    @cached_property
    def underflow(self) -> tuple[np.ndarray, np.ndarray]:
        """How far above the truth, and how far below it, a scheme can be that is out of its range."""
        return self._largest(self.schemes, upward=True), self._largest(self.schemes)

    def scheme_results(self) -> np.ndarray:
        """[schemes, inputs, heads]: what the schemes in fact give, where a bound says only what they might."""
        results = []
        for scheme in self.schemes:
            with suppress(ValueError):  # PowerOfTwo refuses an input that its exponent cannot hold
                results.append(self._evaluate(scheme, self.dtype))
        return np.stack(results)

    def _evaluate(self, scheme: Scheme, dtype: torch.dtype) -> np.ndarray:
        values = log_likelihood(self.circuit, self.inputs.x, scheme, dtype, self.inputs.observed, path="plain")
        return values.view(len(self.inputs), -1).cpu().numpy()

    def _largest(self, schemes: tuple[Scheme, ...], **kind: bool) -> np.ndarray:
        bounds = (bound_for(scheme, self.dtype, self.circuit, **kind) for scheme in schemes)
        return reduce(np.maximum, (self._evaluate(bound, torch.float64) for bound in bounds if bound))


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
    """[inputs, 1]: the roundings of leaves that are computed in the dtype: (|x| + |μ|)² / σ² for a Gaussian."""
    leaves, evidence = circuit.leaves, Evidence(circuit, inputs.x, inputs.observed)
    weights, blocks = leaves.weights(), evidence.slices(block_rows(leaves.logits.numel(), circuit.device))
    errors = [leaves.cancellation(weights, evidence.codes(rows).to(circuit.device)) for rows in blocks]
    return torch.cat(errors).cpu().numpy()[:, None]
