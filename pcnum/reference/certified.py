"""The fast reference: ball arithmetic from python-flint, which proves an interval around the truth."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np

from pcnum.model.circuit import Arrays, Circuit
from pcnum.model.evidence import Evidence
from pcnum.reference.exact import code_blocks, leaf_probabilities, working_bits


@dataclass(frozen=True)
class Enclosure:
    """mpmath numbers with lower <= log p <= upper. Both are -inf where p is exactly 0."""

    lower: Any
    upper: Any

    def __contains__(self, value: Any) -> bool:
        return bool(self.lower <= value <= self.upper)

    def __float__(self) -> float:
        return float(self.midpoint)

    @property
    def midpoint(self) -> Any:
        return mpmath.ldexp(mpmath.fadd(self.lower, self.upper, exact=True), -1)

    @property
    def width(self) -> Any:
        return mpmath.mpf(0) if self.lower == self.upper else self.upper - self.lower


def ball_layers(arrays: Arrays, codes: np.ndarray) -> Iterator[list[list[Any]]]:
    """Yield each layer's probabilities at flint's working precision: for each region, [components, batch] flattened."""
    from flint import arb, arb_mat

    leaves, layers = arrays
    regions = [list(map(arb, leaf_probabilities(leaves, v, codes).ravel().tolist())) for v in range(len(leaves))]
    yield regions[:]
    for children, weights in layers:
        for row, matrix in zip(children.tolist(), weights, strict=True):
            product, *others = (regions[child] for child in row if child >= 0)
            for other in others:
                product = list(map(arb.__mul__, product, other))
            regions.append((arb_mat(matrix.tolist()) * arb_mat(matrix.shape[1], len(codes), product)).entries())
        yield regions[-len(children) :]


def certified_log_likelihood(circuit: Circuit, x: Any, digits: int = 50, *, observed: Any = None) -> list[Any]:
    """An `Enclosure` of log p(x) for each input (a list for each, if the root has several heads).

    It is widened by the error that `reference_log_likelihood` may have at the same `digits`, so it holds that too.
    """
    from flint import ctx

    evidence, bits = Evidence(circuit, x, observed), working_bits(digits)
    arrays, results = circuit.to_arrays(), []
    with ctx.workprec(bits):
        for codes in code_blocks(circuit, evidence, bits):
            *_, (root,) = ball_layers(arrays, codes)
            results += [[_enclose(p, digits) for p in root[row :: len(codes)]] for row in range(len(codes))]
    return [heads[0] for heads in results] if circuit.heads == 1 else results


def _enclose(probability: Any, digits: int) -> Enclosure:
    from flint import arb

    if probability.is_zero():
        return Enclosure(mpmath.mpf(-math.inf), mpmath.mpf(-math.inf))
    log_p = probability.log()
    log_p += arb(0, 1) * abs(log_p).max(1) / arb(10) ** digits
    ends = (map(int, end.man_exp()) for end in (log_p.lower(), log_p.upper()))
    return Enclosure(*(mpmath.mp.make_mpf(mpmath.libmp.from_man_exp(*end)) for end in ends))
