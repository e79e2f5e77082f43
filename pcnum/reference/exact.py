"""The plain reference: loops over mpmath numbers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import mpmath
import numpy as np

from pcnum.circuit.circuit import Arrays, Circuit
from pcnum.circuit.limits import MAX_DIGITS, whole_number
from pcnum.reference.inputs import factors, input_blocks, partitions, read_inputs, require_room
from pcnum.reference.leaves import FAR, twins


def working_bits(digits: int) -> int:
    """Bits for `digits` decimals, and 40 more: enough for the roundings of a trillion operations, and for a float64."""
    return max(53, math.ceil(whole_number("digits", digits, most=MAX_DIGITS) * math.log2(10)) + 40)


class _Mpmath:
    """`Numbers` of a private context, so that mpmath's own precision stays as it is."""

    def __init__(self, bits: int) -> None:
        self.context = mpmath.MPContext()
        self.context.prec = bits
        self.number, self.sqrt, self.pi = self.context.mpf, self.context.sqrt, self.context.pi

    def exp(self, exponent: Callable[[], Any]) -> Any:
        power = exponent()
        if power <= -FAR:
            with self.context.extraprec(self.context.mag(power)):
                power = exponent()
        return self.context.exp(power)


def mpmath_layers(arrays: Arrays, x: np.ndarray, bits: int) -> Iterator[np.ndarray]:
    """Yield each layer's probabilities [regions, batch, components], for inputs from `read_inputs`."""
    (leaves, layers), numbers = arrays, _Mpmath(bits)
    regions = [[leaf.values(row, numbers) for row in x] for leaf in twins(leaves)]
    yield np.array(regions, dtype=object)
    for children, weights, *kind in layers:
        for groups, matrix in zip(map(partitions, children), weights, strict=True):
            rows = [[numbers.number(w) for w in output] for output in matrix.tolist()]
            region = []
            for place in range(len(x)):
                vectors = ([regions[child][place] for child in group] for group in groups)
                product = [math.prod(terms) for partition in vectors for terms in factors(partition, kind)]
                region.append([sum(w * p for w, p in zip(output, product, strict=True)) for output in rows])
            regions.append(region)
        yield np.array(regions[-len(children) :], dtype=object)


def reference_log_likelihood(circuit: Circuit, x: Any, digits: int = 50, *, observed: Any = None) -> list[Any]:
    """Compute log p(x) to many digits, by plain loops over mpmath numbers.

    The error is below 10**-digits times the larger of 1 and `|log p|`. mpmath's own precision is left as it is.

    Args:
        circuit, x: As in `log_likelihood`.
        digits: The number of decimal digits to get right.
        observed: A mask; False marginalises a variable.
    Returns:
        An mpmath number for each input, or a list of them if the root has several heads.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> import mpmath
        >>> mpmath.nstr(pcnum.reference_log_likelihood(circuit, [[0]])[0], 25)
        '-1.386294361119890618834464'
    """
    x, bits = read_inputs(circuit, x, observed), working_bits(digits)
    arrays, results = circuit.to_arrays(), []
    for block in input_blocks(circuit, x, bits):
        *_, root = mpmath_layers(arrays, block, bits)
        results += [[_public(p.context.ln(p)) for p in heads] for heads in root[0]]
    return [heads[0] for heads in results] if circuit.heads == 1 else results


def reference_layers(circuit: Circuit, x: Any, digits: int = 50, *, observed: Any = None) -> list[np.ndarray]:
    """Compute the probabilities in every layer to many digits.

    Args:
        circuit, x: As in `log_likelihood`.
        digits: The number of decimal digits to get right.
        observed: A mask; False marginalises a variable.
    Returns:
        For each layer, leaves first, an array of mpmath numbers [regions, batch, components].
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> [float(layer[0, 0, 0]) for layer in pcnum.reference_layers(circuit, [[1]])]
        [0.75, 0.75]
    """
    x, bits = read_inputs(circuit, x, observed), working_bits(digits)
    if not len(x):
        raise ValueError("x holds no inputs")
    require_room(circuit, len(x), bits)
    return list(map(np.frompyfunc(_public, 1, 1), mpmath_layers(circuit.to_arrays(), x, bits)))


def _public(number: Any) -> Any:
    """The same number, with all its digits, as an ordinary `mpmath.mpf`."""
    return mpmath.mp.make_mpf(number._mpf_)
