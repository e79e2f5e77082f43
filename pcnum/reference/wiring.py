"""What each region multiplies, read from a circuit's arrays alone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pcnum.circuit.leaves import Gaussians


def partitions(children: np.ndarray) -> list[list[int]]:
    """One region's children, without padding, for each of its partitions. Only a mixture has more than one."""
    return [row[row >= 0].tolist() for row in np.atleast_2d(children)]


def factors(vectors: Sequence[Sequence[Any]], kind: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """For each product, the component that it takes from each child. `kind` is empty for an elementwise layer."""
    return itertools.product(*vectors) if kind else zip(*vectors, strict=True)


def observed_gaussians(leaves: Gaussians, region: int, x: np.ndarray) -> tuple[list[float], Iterator[tuple[Any, Any]]]:
    """One input's observed values in a leaf's scope, and each component's means and variances for them."""
    scope = leaves.scopes[region]
    seen = (scope >= 0) & ~np.isnan(x[scope])
    means, variances = (table[region][:, seen].tolist() for table in (leaves.means, leaves.variances))
    return x[scope[seen]].tolist(), zip(means, variances, strict=True)
