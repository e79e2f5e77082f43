"""Sharing each leaf's counts between neighbouring categories, such as grey levels."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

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
        """How a count is shared out.

        Args:
            frequencies: Each category's positive, float64 frequency. They come out as they went in.
        Returns:
            The float64 shares [to, from]. Each column sums to 1.
        Example:
            >>> pcnum.Smoothing().matrix(torch.full([8], 1 / 8, dtype=torch.float64)).shape
            torch.Size([8, 8])
        """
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
