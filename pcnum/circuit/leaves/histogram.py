"""Leaves whose density is constant within each of some bins."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.leaves.base import U64, Leaves, Modes, log_of, one_variable_each
from pcnum.circuit.leaves.categorical import look_up
from pcnum.circuit.limits import MAX_REAL
from pcnum.circuit.weights import SoftmaxTable, draw_outcome, to_logits


class Histograms(NamedTuple):
    """Histogram leaves as arrays. The density is a bin's probability over its width, and 0 outside the bins.

    Args:
        variables: The variable of each region. Several regions may hold the same one.
        breaks: The bins' rising edges, [regions, bins + 1]. A bin holds its left edge, and not its right one.
        probabilities: Each bin's, [regions, components, bins].
        whole: Whether the variable is a whole number, as the breaks then are, so that its draws are too. One truth
            value, or one for each region.
    Example:
        >>> leaf = pcnum.Histograms([0], breaks=[[0, 1, 5]], probabilities=[[[0.5, 0.5]]])
        >>> circuit = pcnum.Circuit.from_arrays(leaf, [([[0]], [[[1.0]]])])
        >>> circuit([[0.5], [2.0], [5.0]]).exp().round(decimals=4).tolist()
        [0.5, 0.125, 0.0]
    """

    variables: Any
    breaks: Any
    probabilities: Any
    whole: Any = False


class HistogramLeaves(SoftmaxTable, Leaves):
    """`logits` is [regions, bins, components]. The breaks are no buffer, which `circuit.float()` would round."""

    kind = "histogram"
    arrays_type = Histograms

    def __init__(self, logits: Tensor, correction: Tensor | None, scopes: Any, breaks: Any, whole: Any) -> None:
        super().__init__(logits, correction, scopes)
        self.breaks, whole = as_numpy(breaks, "breaks").astype(np.float64), as_numpy(whole, "whole")
        if self.breaks.shape != (len(logits), logits.shape[1] + 1) or whole.shape not in ((), (len(logits),)):
            raise ValueError("a histogram has one break more than it has bins, and one truth value for `whole`")
        self.whole = np.full(len(logits), whole, bool)
        for region, is_whole in enumerate(self.whole):
            check_breaks(self.breaks[region], is_whole)

    @classmethod
    def from_arrays(cls, given: Histograms, first_region: int) -> Self:
        probabilities = as_numpy(given.probabilities, "probabilities")
        if probabilities.ndim != 3 or not probabilities.size:
            raise ValueError(f"probabilities must be [regions, components, bins], not {list(probabilities.shape)}")
        logits, correction = to_logits(probabilities, first_region, "a histogram")
        return cls(logits, correction, one_variable_each(given.variables, len(logits)), given.breaks, given.whole)

    def to_arrays(self, weights: Tensor) -> Histograms:
        variables, probabilities = (part.cpu().numpy().copy() for part in (self.scopes[:, 0], weights.mT))
        return Histograms(variables, self.breaks.copy(), probabilities, self.whole.copy())

    def settings(self) -> dict[str, Any]:
        return {"scopes": self.scopes, "breaks": self.breaks.tolist(), "whole": self.whole.tolist()}

    def region_sizes(self) -> np.ndarray:
        return np.zeros(len(self.logits), np.int64)

    def log_values(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        x, breaks = self.inputs(codes.detach())[..., 0].contiguous(), self._breaks()
        bins = torch.searchsorted(breaks, x, right=True) - 1
        bins = bins.masked_fill((bins < 0) | x.isnan(), weights.shape[1])  # past the last bin, the density is 0
        logs = look_up(log_of(weights.double()) - breaks.diff().log()[..., None], bins.T, -math.inf)
        return logs.masked_fill(x.isnan()[..., None], 0)

    def draw(self, chosen: Tensor, rng: torch.Generator) -> Tensor:
        bins, breaks = draw_outcome(chosen.log(), rng), self._breaks()
        low, high = breaks.gather(1, bins), breaks.gather(1, bins + 1)
        values = low + (high - low) * torch.rand(low.shape, generator=rng, dtype=low.dtype, device=low.device)
        values = torch.where(values < high, values, low)  # rounding may reach the edge that the bin lacks
        return torch.where(torch.tensor(self.whole, device=low.device)[:, None], values.floor(), values)[..., None]

    def modes(self, weights: Tensor) -> Modes:
        breaks = self._breaks()
        heights, bins = (weights / breaks.diff()[..., None]).max(1)
        return Modes(breaks.gather(1, bins)[:, None], heights[:, None])

    def accuracy(self, weights: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        """A logarithm, less that of a bin's width."""
        return 6 * U64, 10 * U64 * (float(np.abs(np.log(np.diff(self.breaks))).max()) + 1)

    def cases(self) -> list[Any]:
        """Each break begins a bin, and the last lies outside all."""
        return list(self.breaks)

    def _breaks(self) -> Tensor:
        return torch.tensor(self.breaks, device=self.logits.device)


def check_breaks(breaks: np.ndarray, whole: bool) -> None:
    if not ((np.abs(breaks) <= MAX_REAL).all() and (np.diff(breaks) >= 1 / MAX_REAL).all()):
        raise ValueError(f"a histogram's breaks must lie within ±{MAX_REAL:g}, and rise by {1 / MAX_REAL:g} or more")
    if whole and (breaks != np.floor(breaks)).any():
        raise ValueError("a histogram of whole numbers must have whole numbers for its breaks")
