"""What each region multiplies, read from a circuit's arrays alone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


def partitions(children: np.ndarray) -> list[list[int]]:
    """One region's children, without padding, for each of its partitions. Only a mixture has more than one."""
    rows = children.tolist()
    return rows if children.ndim == 2 else [[child for child in rows if child >= 0]]


def factors(vectors: Sequence[Sequence[Any]], kind: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """For each product, the component that it takes from each child. `kind` is empty for an elementwise layer."""
    return itertools.product(*vectors) if kind else zip(*vectors, strict=True)
