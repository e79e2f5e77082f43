"""The fast reference: ball arithmetic from python-flint, which proves an interval around the truth."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import mpmath
import numpy as np

from pcnum.circuit.circuit import Arrays, Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.leaves import Gaussians
from pcnum.reference.exact import FAR, code_blocks, leaf_probabilities, working_bits
from pcnum.reference.wiring import factors, observed_gaussians, partitions

_PRECISION = threading.RLock()


@contextmanager
def flint_precision(bits: int) -> Iterator[None]:
    """Work at `bits`. flint has one precision for the whole process, so threads take turns, and it is put back."""
    from flint import ctx

    with _PRECISION, ctx.workprec(bits):
        yield


@dataclass(frozen=True)
class Enclosure:
    """An interval that is proved to hold log p. Both ends are -inf where p is exactly 0.

    Args:
        lower, upper: Its ends, as mpmath numbers.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> (enclosure,) = pcnum.certified_log_likelihood(circuit, [[0]])
        >>> round(float(enclosure), 4), enclosure.width < 1e-49, -1.3863 in enclosure
        (-1.3863, True, False)
    """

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
    if isinstance(leaves, Gaussians):
        by_input = ([_densities(leaves, region, x) for x in codes] for region in range(len(leaves.scopes)))
        regions = [list(chain(*zip(*region, strict=True))) for region in by_input]
    else:
        regions = [list(map(arb, leaf_probabilities(leaves, v, codes).ravel().tolist())) for v in range(len(leaves))]
    yield regions[:]
    for children, weights, *kind in layers:
        for groups, matrix in zip(map(partitions, children), weights, strict=True):
            products = []
            for group in groups:
                product, *others = _aligned([regions[child] for child in group], len(codes), kind)
                for other in others:
                    product = list(map(arb.__mul__, product, other))
                products += product
            regions.append((arb_mat(matrix.tolist()) * arb_mat(matrix.shape[1], len(codes), products)).entries())
        yield regions[-len(children) :]


def _aligned(children: list[list[Any]], batch: int, kind: list[str]) -> list[list[Any]]:
    """Each child's factor in every product, as [products, batch] flattened."""
    if not kind:
        return children
    components = [[child[start : start + batch] for start in range(0, len(child), batch)] for child in children]
    return [list(chain(*rows)) for rows in zip(*factors(components, kind), strict=True)]


def _densities(leaves: Gaussians, region: int, x: np.ndarray) -> list[Any]:
    from flint import arb, ctx

    observed, components = observed_gaussians(leaves, region, x)
    values, densities = list(map(arb, observed)), []

    def exponent(means: list[float], variances: list[float]) -> Any:
        return -sum(((x - m) * (x - m) / v for x, m, v in zip(values, means, variances, strict=True)), arb(0)) / 2

    for means, variances in components:
        power = exponent(means, variances)
        if power > -FAR:
            height = power.exp()
        else:
            mantissa, twos = power.mid().man_exp()
            with flint_precision(ctx.prec + mantissa.bit_length() + int(twos)):
                height = exponent(means, variances).exp()
        densities.append(height * math.prod(variances, start=(2 * arb.pi()) ** len(values)).rsqrt())
    return densities


def certified_log_likelihood(circuit: Circuit, x: Any, digits: int = 50, *, observed: Any = None) -> list[Any]:
    """Prove an interval around log p(x), in python-flint's ball arithmetic.

    It is widened by the error that `reference_log_likelihood` may have at the same `digits`, so it holds that too.
    Threads may call it at once. They take turns, and flint's own precision is left as it is.

    Args:
        circuit, x: As in `log_likelihood`.
        digits: The number of decimal digits to get right.
        observed: A mask; False marginalises a variable.
    Returns:
        An `Enclosure` for each input, or a list of them if the root has several heads.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> pcnum.reference_log_likelihood(circuit, [[1]])[0] in pcnum.certified_log_likelihood(circuit, [[1]])[0]
        True
    """
    evidence, bits = Evidence(circuit, x, observed), working_bits(digits)
    arrays, results = circuit.to_arrays(), []
    for codes in code_blocks(circuit, evidence, bits):
        with flint_precision(bits):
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
