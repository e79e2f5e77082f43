"""The fast reference: ball arithmetic from python-flint, which proves an interval around the truth."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import mpmath
import numpy as np

from pcnum.circuit.circuit import Arrays, Circuit
from pcnum.reference.exact import working_bits
from pcnum.reference.inputs import factors, input_blocks, partitions, read_inputs
from pcnum.reference.leaves import FAR, twins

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


class _Flint:
    """`Numbers` at flint's working precision."""

    def __init__(self) -> None:
        from flint import arb

        self.number, self.sqrt, self.pi = arb, arb.sqrt, arb.pi()

    def exp(self, exponent: Callable[[], Any]) -> Any:
        from flint import ctx

        power = exponent()
        if power > -FAR:
            return power.exp()
        mantissa, twos = power.mid().man_exp()
        with flint_precision(ctx.prec + mantissa.bit_length() + int(twos)):
            return exponent().exp()


def ball_layers(arrays: Arrays, x: np.ndarray) -> Iterator[list[list[Any]]]:
    """Yield each layer's probabilities at flint's working precision: for each region, [components, batch] flattened."""
    from flint import arb, arb_mat

    (leaves, layers), numbers = arrays, _Flint()
    by_input = ([leaf.values(row, numbers) for row in x] for leaf in twins(leaves))
    regions = [list(chain(*zip(*region, strict=True))) for region in by_input]
    yield regions[:]
    for children, weights, *kind in layers:
        for groups, matrix in zip(map(partitions, children), weights, strict=True):
            products = []
            for group in groups:
                product, *others = _aligned([regions[child] for child in group], len(x), kind)
                for other in others:
                    product = list(map(arb.__mul__, product, other))
                products += product
            regions.append((arb_mat(matrix.tolist()) * arb_mat(matrix.shape[1], len(x), products)).entries())
        yield regions[-len(children) :]


def _aligned(children: list[list[Any]], batch: int, kind: list[str]) -> list[list[Any]]:
    """Each child's factor in every product, as [products, batch] flattened."""
    if not kind:
        return children
    components = [[child[start : start + batch] for start in range(0, len(child), batch)] for child in children]
    return [list(chain(*rows)) for rows in zip(*factors(components, kind), strict=True)]


def ball_roots(circuit: Circuit, x: Any, observed: Any, digits: int, read: Callable[[Any], Any]) -> list[list[Any]]:
    """What `read` makes of the ball of each input and head, while flint still works at the precision for `digits`."""
    x, bits = read_inputs(circuit, x, observed), working_bits(digits)
    arrays, results = circuit.to_arrays(), []
    for block in input_blocks(circuit, x, bits):
        with flint_precision(bits):
            *_, (root,) = ball_layers(arrays, block)
            results += [list(map(read, root[row :: len(block)])) for row in range(len(block))]
    return results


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
    results = ball_roots(circuit, x, observed, digits, lambda p: _enclose(p, digits))
    return [heads[0] for heads in results] if circuit.heads == 1 else results


def _enclose(probability: Any, digits: int) -> Enclosure:
    from flint import arb

    if probability.is_zero():
        return Enclosure(mpmath.mpf(-math.inf), mpmath.mpf(-math.inf))
    log_p = probability.log()
    log_p += arb(0, 1) * abs(log_p).max(1) / arb(10) ** digits
    ends = (map(int, end.man_exp()) for end in (log_p.lower(), log_p.upper()))
    return Enclosure(*(mpmath.mp.make_mpf(mpmath.libmp.from_man_exp(*end)) for end in ends))
