"""Sharing counts: between neighbouring categories, such as grey levels, and between an image's alike regions."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import positive_number, require_memory

_REACH = 4  # widths, past which a category gives nothing
_BALANCING_ROUNDS = 200
_BAND = 32  # categories in one matrix product


@dataclass(frozen=True, kw_only=True)
class Smoothing:
    """Spread every count over nearby categories with a Gaussian, `width` categories wide, before it is used.

    Common categories receive more than rare ones, so that each keeps its overall frequency. Use it only where the
    categories are ordered.

    Args:
        width: The Gaussian's standard deviation, in categories.
        taper: Near either end, the width is at most this times the distance to that end. The default keeps the ends
            apart, as black and white should be, and `math.inf` treats them like the rest.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.2] * 5]], [([[0]], [[[1.0]]])])
        >>> smoothing = pcnum.Smoothing(width=1, taper=float("inf"))
        >>> em = pcnum.EM(first_step=1, last_step=1, pseudo_count=0)
        >>> history = pcnum.fit(circuit, [[2]], em=em, smoothing=smoothing, epochs=1, validation=0, progress=False)
        >>> circuit.to_arrays()[0].round(2).ravel().tolist()
        [0.05, 0.18, 0.53, 0.18, 0.05]
    """

    width: float = 2.0
    taper: float = 0.1

    def __post_init__(self) -> None:
        positive_number("width", self.width)
        positive_number("taper", self.taper, most=torch.inf)

    def matrix(self, frequencies: Tensor) -> Tensor:
        """The shares [to, from] of a count. The categories' float64 `frequencies` come out as they went in."""
        categories = len(frequencies)
        require_memory(32 * categories**2, f"smoothing over {categories:,} categories")
        between = torch.arange(categories - 1, dtype=torch.float64, device=frequencies.device) + 0.5
        width = torch.tensor(self.width, device=frequencies.device)
        widths = (self.taper * torch.minimum(between, between.flip(0))).minimum(width)
        places = torch.cat([between.new_zeros(1), (1 / widths).cumsum(0)])
        distance = (places[:, None] - places).abs()
        gaussian = torch.where(distance <= _REACH, (-(distance**2) / 2).exp(), 0).fill_diagonal_(1)
        pull = frequencies.sqrt()
        for _ in range(_BALANCING_ROUNDS):  # Sinkhorn's iteration, towards pull * (gaussian @ pull) = frequencies
            pull = (pull * frequencies / (gaussian @ pull)).sqrt()
        shares = pull[:, None] * gaussian
        return shares / shares.sum(0)


class Spreader:
    """Multiplies leaf counts [variables, categories, components] by a banded matrix, and skips its zeros."""

    def __init__(self, matrix: Tensor) -> None:
        self.bands = []
        for rows in matrix.split(_BAND):
            used = rows.any(0).nonzero()
            columns = slice(int(used[0]), int(used[-1]) + 1)
            self.bands.append((rows[:, columns].contiguous(), columns))

    def __call__(self, counts: Tensor) -> Tensor:
        return torch.cat([band @ counts[:, columns] for band, columns in self.bands], 1)


def category_frequencies(evidence: Evidence, batches: Iterable[np.ndarray]) -> Tensor:
    """Each category's share of the observed values in the batches of rows, with one more count for each."""
    counts = torch.ones(evidence.categories, dtype=torch.float64, device="cpu")
    for rows in batches if evidence.categories else []:
        counts += evidence.codes(rows).flatten().bincount(minlength=evidence.categories + 1)[:-1]
    return counts / counts.sum()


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
