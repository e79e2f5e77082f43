"""The reference for dropout moments: the paper's own formulas, on means and covariances, in mpmath."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pcnum.circuit.circuit import Arrays
from pcnum.reference.exact import mpmath_layers
from pcnum.reference.inputs import factors, partitions


class Region(NamedTuple):
    """The means of some nodes, and their covariances by pair. A pair that is absent has none."""

    means: list[Any]
    covariances: dict[tuple[int, int], Any]


def mpmath_moments(
    arrays: Arrays, x: np.ndarray, bits: int, rates: Sequence[float], masks: str, covariance: str
) -> Iterator[tuple[list[Region], list[Region]]]:
    """For one input, yield the products and the sums of each layer's regions. `covariance` is any but "lower"."""
    leaves = next(mpmath_layers(arrays, x[None], bits))
    context, regions = leaves[0, 0, 0].context, [Region(list(means), {}) for means in leaves[:, 0]]
    for (children, weights, *kind), p in zip(arrays[1], rates, strict=True):
        products = [
            _products([[regions[child] for child in group] for group in partitions(row)], kind, covariance, context)
            for row in children
        ]
        sums = [
            _sums(matrix.tolist(), nodes, context.mpf(p), masks, covariance, context)
            for matrix, nodes in zip(weights, products, strict=True)
        ]
        regions += sums
        yield products, sums


def _products(groups: list[list[Region]], kind: Sequence[str], covariance: str, context: Any) -> Region:
    """Cov[P, P'] = Π (Cov[N, N'] + E[N] E[N']) - Π E[N] E[N']. Different partitions share no node."""
    nodes = Region([], {})
    for group in groups:
        picks = dict(enumerate(factors([range(len(child.means)) for child in group], kind), start=len(nodes.means)))
        nodes.means.extend(
            context.fprod(c.means[i] for c, i in zip(group, pick, strict=True)) for pick in picks.values()
        )
        if any(child.covariances for child in group):
            for a, b in itertools.product(picks, picks) if covariance == "exact" else zip(picks, picks, strict=True):
                pairs = list(zip(group, picks[a], picks[b], strict=True))
                together = context.fprod(c.covariances.get((i, j), 0) + c.means[i] * c.means[j] for c, i, j in pairs)
                nodes.covariances[a, b] = together - context.fprod(c.means[i] * c.means[j] for c, i, j in pairs)
    return nodes


def _sums(weights: list[list[float]], nodes: Region, p: Any, masks: str, covariance: str, context: Any) -> Region:
    """Cov[S, S'] = q² Σ w w' Cov[N, N'], and p q Σ w w' E[N²] more if the two share their masks."""
    q, count, rows = 1 - p, len(nodes.means), [list(map(context.mpf, row)) for row in weights]
    variances = [nodes.covariances.get((i, i), context.zero) for i in range(count)]
    squares = [variance + mean**2 for variance, mean in zip(variances, nodes.means, strict=True)]
    sums = Region([q * context.fdot(row, nodes.means) for row in rows], {})
    for a, row in enumerate(rows):
        through = [context.zero] * count
        if covariance == "upper":
            deviations = list(map(context.sqrt, variances))
            total = context.fdot(row, deviations)
            through = [total * deviation for deviation in deviations]
        else:
            for (i, j), value in nodes.covariances.items():
                through[j] += row[i] * value
        own = [w * square for w, square in zip(row, squares, strict=True)]
        for b in range(len(rows)) if covariance == "exact" else [a]:
            shared = p * q * context.fdot(own, rows[b]) if a == b or masks == "node" else 0
            sums.covariances[a, b] = q**2 * context.fdot(through, rows[b]) + shared
    return sums
