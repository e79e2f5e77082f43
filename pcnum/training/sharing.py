"""Sharing counts between the regions that do the same work in different places of an image."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import positive_number


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """Let EM draw each row of weights towards the same row's mean over all the alike regions of an image.

    The regions keep weights of their own. Give `fit` the start "data" too, so that a component means the same in all
    of them. While EM's step is so large that its running mean rests on fewer inputs than there are, both counts and
    the pseudo-count grow by that ratio.

    Args:
        sums: The count that a sum's row takes from the mean, in place of EM's pseudo-count.
        leaves: The same for a leaf's row.

    Example:
        >>> x = pcnum.load_dataset("fashion-mnist-sample").train.x[:100, 12:16, 12:16]
        >>> circuit = pcnum.Circuit.random(pcnum.image_tree(4, 4), components=4)
        >>> options = {"em": pcnum.EM(), "sharing": pcnum.Sharing(), "start": "data"}
        >>> history = pcnum.fit(circuit, x, epochs=2, progress=False, **options)
    """

    sums: float = 3.0
    leaves: float = 30.0

    def __post_init__(self) -> None:
        positive_number("sums", self.sums)
        positive_number("leaves", self.leaves)


def sharing_groups(circuit: Circuit) -> list[Tensor]:
    """For each table, its regions' groups, numbered from 0. A group is the children in one place of alike regions."""
    groups = np.arange(circuit.starts[-1])
    for _, children in alike_regions(circuit):
        groups[children] = children[0]
    tables = np.split(groups, circuit.starts[1:-1])
    return [torch.from_numpy(np.unique(table, return_inverse=True)[1]).to(circuit.device) for table in tables]


def alike_regions(circuit: Circuit) -> list[tuple[np.ndarray, np.ndarray]]:
    """The inner regions in sets, from the leaves up: each set's regions, and their children [regions, arity].

    In a circuit for images all leaves are alike, and so are the regions of one layer whose children are alike in turn.
    The columns of a table mean different things, so there each region is a set of its own.
    """
    sets = [0] * circuit.variables if circuit.image_shape else list(range(circuit.variables))  # of each region
    found = []
    for layer, first in zip(circuit.layers, circuit.starts[1:], strict=False):
        members: dict[tuple[int, ...], list[list[int]]] = {}
        for region, row in enumerate(list(layer.child_regions), start=first):
            children = [int(child) for child in np.ravel(row) if child >= 0]
            rows = members.setdefault(tuple(sets[child] for child in children), [])
            rows.append([region, *children])
            sets.append(rows[0][0])  # a set goes by the number of its first region
        found += [(table[:, 0], table[:, 1:]) for table in map(np.array, members.values())]
    return found
