"""Sharing each leaf's counts between neighbouring categories, such as grey levels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcnum.evidence import Evidence
from pcnum.limits import positive_number, require_memory

_REACH = 4  # widths, past which a category gives nothing
_BALANCING_ROUNDS = 200
_BAND = 32  # categories in one matrix product


@dataclass(frozen=True, kw_only=True)
class Smoothing:
    """Spread every count over nearby categories with a Gaussian, `width` categories wide, before it is used.

    Common categories receive more than rare ones, so that each keeps its overall frequency. Near either end, the width
    is at most `taper` times the distance to it. The default keeps the ends apart, as black and white should be;
    `taper=math.inf` treats them like the rest.
    """

    width: float = 2.0
    taper: float = 0.1

    def __post_init__(self) -> None:
        positive_number("width", self.width)
        positive_number("taper", self.taper, most=torch.inf)

    def matrix(self, frequencies: Tensor) -> Tensor:
        """The float64 shares [to, from]. Each column sums to 1, and `frequencies` come out as they went in."""
        categories = len(frequencies)
        require_memory(32 * categories**2, f"smoothing over {categories:,} categories")
        between = torch.arange(categories - 1, dtype=torch.float64) + 0.5
        widths = (self.taper * torch.minimum(between, between.flip(0))).minimum(torch.tensor(self.width))
        places = torch.cat([torch.zeros(1), (1 / widths).cumsum(0)])
        distance = (places[:, None] - places).abs()
        gaussian = torch.where(distance <= _REACH, (-(distance**2) / 2).exp(), 0).fill_diagonal_(1)
        pull = frequencies.sqrt()
        for _ in range(_BALANCING_ROUNDS):  # Sinkhorn's iteration, towards pull * (gaussian @ pull) = frequencies
            pull = (pull * frequencies / (gaussian @ pull)).sqrt()
        shares = pull[:, None] * gaussian
        return shares / shares.sum(0)


class Spreader:
    """Multiplies leaf counts [variables, categories, components] by a banded matrix, and skips its zeros."""

    def __init__(self, matrix: Tensor, like: Tensor) -> None:
        self.bands = []
        for rows in matrix.split(_BAND):
            used = rows.any(0).nonzero()
            columns = slice(int(used[0]), int(used[-1]) + 1)
            self.bands.append((rows[:, columns].to(like).contiguous(), columns))

    def __call__(self, counts: Tensor) -> Tensor:
        return torch.cat([band @ counts[:, columns] for band, columns in self.bands], 1)


def category_frequencies(evidence: Evidence, batches: list[np.ndarray]) -> Tensor:
    """Each category's share of the observed values in the batches of rows, with one more count for each."""
    counts = torch.ones(evidence.categories, dtype=torch.float64)
    for rows in batches:
        counts += evidence.codes(rows).flatten().bincount(minlength=evidence.categories + 1)[:-1]
    return counts / counts.sum()
