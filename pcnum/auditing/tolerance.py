"""How far a correct implementation can be from the truth, whichever of the five schemes it follows."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
import torch

from pcnum.arithmetic.precision import unit_roundoff
from pcnum.arithmetic.schemes import EdgeLogSumExp, Linear, LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.inference import log_likelihood
from pcnum.model.circuit import Circuit
from pcnum.model.leaves import GaussianLeaves
from pcnum.probing.bounds import bound_for

_SCALED = (LogSumExp(), EdgeLogSumExp(), NoFlo(), PowerOfTwo(compensated=False))  # Linear rounds as the last does
_OTHER_ORDERS = 2  # of the same operations, and an output that is rounded to the dtype


def rounding(circuit: Circuit, x: np.ndarray, observed: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Nats [inputs, heads]: the largest bound without underflow, and what it costs to make the weights in `dtype`."""
    bound = _largest(circuit, x, observed, dtype, _SCALED, underflow=False)
    return _OTHER_ORDERS * bound + _weights(circuit, x, observed, dtype)[:, None]


def underflow(
    circuit: Circuit, x: np.ndarray, observed: np.ndarray, dtype: torch.dtype, linear: bool
) -> tuple[np.ndarray, np.ndarray]:
    """How far above the truth, and how far below it, a scheme can be that is out of its range."""
    schemes = (*_SCALED, Linear()) if linear else _SCALED
    return _largest(circuit, x, observed, dtype, schemes, upward=True), _largest(circuit, x, observed, dtype, schemes)


def _largest(
    circuit: Circuit, x: np.ndarray, observed: np.ndarray, dtype: torch.dtype, schemes: Iterable[Scheme], **kind: bool
) -> np.ndarray:
    bounds = (bound_for(scheme, dtype, circuit, **kind) for scheme in schemes)
    nats = reduce(torch.maximum, (log_likelihood(circuit, x, b, torch.float64, observed) for b in bounds if b))
    return nats.view(len(x), -1).cpu().numpy()


def _weights(circuit: Circuit, x: np.ndarray, observed: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Our schemes round each weight once. Others take a softmax, or a Gaussian's square, in the dtype itself."""
    u, leaves = unit_roundoff(dtype), circuit.leaves
    tables = circuit.layers if isinstance(leaves, GaussianLeaves) else circuit.tables
    regions, terms = (sum(table.logits.shape[:axes].numel() for table in tables) for axes in (1, 2))
    total = np.full(len(x), 16 * regions * u + terms * min(u, unit_roundoff(torch.float32)))
    if isinstance(leaves, GaussianLeaves):
        scopes, (means, variances) = leaves.scopes.cpu().numpy(), np.split(leaves.weights().cpu().numpy(), 2, 1)
        for row, (values, seen) in enumerate(zip(x.reshape(len(x), -1), observed.reshape(len(x), -1), strict=True)):
            size = np.abs(values[scopes].astype(np.float64))[..., None] + np.abs(means)
            terms_here = size**2 / variances + np.abs(np.log(variances)) + 2
            counted = np.where((seen[scopes] & (scopes >= 0))[..., None], terms_here, 0)
            total[row] += (scopes.shape[1] + 8) * u * counted.sum(1).max(1).sum()
    return total
