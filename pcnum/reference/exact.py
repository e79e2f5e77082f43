"""The plain reference: loops over mpmath numbers."""

import math
from collections.abc import Iterator
from typing import Any

import mpmath
import numpy as np

from pcnum.circuit.circuit import Arrays, Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.leaves import Gaussians
from pcnum.circuit.limits import MAX_DIGITS, require_memory, whole_number
from pcnum.reference.wiring import factors, observed_gaussians, partitions

_BLOCK_VALUES = 2**21
FAR = 2**10
"""exp(-y) loses as many bits as y has before its point. From this y on, a density is computed with that many more."""


def working_bits(digits: int) -> int:
    """Bits for `digits` decimals, and 40 more: enough for the roundings of a trillion operations."""
    return math.ceil(whole_number("digits", digits, most=MAX_DIGITS) * math.log2(10)) + 40


def values_per_input(circuit: Circuit) -> int:
    return sum(table.logits[:, 0].numel() for table in circuit.tables)


def code_blocks(circuit: Circuit, evidence: Evidence, bits: int) -> Iterator[np.ndarray]:
    """The inputs' codes, in blocks whose values fit in some hundred megabytes."""
    size = max(1, _BLOCK_VALUES * 256 // max(bits, 256) // values_per_input(circuit))
    _require(circuit, min(size, len(evidence)), bits)
    return (evidence.codes(rows).numpy() for rows in evidence.slices(size))


def leaf_probabilities(leaves: np.ndarray, variable: int, codes: np.ndarray) -> np.ndarray:
    """One variable's probabilities [components, batch]. A marginalised leaf is exactly 1."""
    return np.pad(leaves[variable], ((0, 0), (0, 1)), constant_values=1.0)[:, codes[:, variable]]


def mpmath_layers(arrays: Arrays, codes: np.ndarray, bits: int) -> Iterator[np.ndarray]:
    """Yield each layer's probabilities [regions, batch, components], as numbers of a private mpmath context."""
    context = mpmath.MPContext()
    context.prec = bits
    leaves, layers = arrays
    if isinstance(leaves, Gaussians):
        regions = [[_densities(leaves, region, x, context) for x in codes] for region in range(len(leaves.scopes))]
    else:
        regions = [
            [[context.mpf(p) for p in column] for column in leaf_probabilities(leaves, variable, codes).T.tolist()]
            for variable in range(len(leaves))
        ]
    yield np.array(regions, dtype=object)
    for children, weights, *kind in layers:
        for groups, matrix in zip(map(partitions, children), weights, strict=True):
            rows = [[context.mpf(w) for w in output] for output in matrix.tolist()]
            region = []
            for place in range(len(codes)):
                vectors = ([regions[child][place] for child in group] for group in groups)
                product = [math.prod(terms) for partition in vectors for terms in factors(partition, kind)]
                region.append([sum(w * p for w, p in zip(output, product, strict=True)) for output in rows])
            regions.append(region)
        yield np.array(regions[-len(children) :], dtype=object)


def _densities(leaves: Gaussians, region: int, x: np.ndarray, context: Any) -> list[Any]:
    observed, components = observed_gaussians(leaves, region, x)
    values, densities = list(map(context.mpf, observed)), []

    def exponent(means: list[float], variances: list[float]) -> Any:
        return -context.fsum((x - m) ** 2 / v for x, m, v in zip(values, means, variances, strict=True)) / 2

    for means, variances in components:
        power = exponent(means, variances)
        if power <= -FAR:
            with context.extraprec(context.mag(power)):
                power = exponent(means, variances)
        volume = (2 * context.pi) ** len(values) * context.fprod(variances)
        densities.append(context.exp(power) / context.sqrt(volume))
    return densities


def reference_log_likelihood(circuit: Circuit, x: Any, digits: int = 50, *, observed: Any = None) -> list[Any]:
    """Compute log p(x) to many digits, by plain loops over mpmath numbers.

    The error is below 10**-digits times the larger of 1 and |log p|. mpmath's own precision is left as it is.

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
    evidence, bits = Evidence(circuit, x, observed), working_bits(digits)
    arrays, results = circuit.to_arrays(), []
    for codes in code_blocks(circuit, evidence, bits):
        *_, root = mpmath_layers(arrays, codes, bits)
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
    evidence, bits = Evidence(circuit, x, observed), working_bits(digits)
    evidence.require_inputs()
    _require(circuit, len(evidence), bits)
    return list(map(np.frompyfunc(_public, 1, 1), mpmath_layers(circuit.to_arrays(), evidence.codes().numpy(), bits)))


def _public(number: Any) -> Any:
    """The same number, with all its digits, as an ordinary `mpmath.mpf`."""
    return mpmath.mp.make_mpf(number._mpf_)


def _require(circuit: Circuit, inputs: int, bits: int) -> None:
    require_memory(inputs * values_per_input(circuit) * (250 + bits // 7), f"the reference for {inputs:,} inputs")
