"""The kinds of leaf."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.layers import Table


class CategoricalLeaves(Table):
    """Region v holds distributions over the categories of variable v."""

    kind = "categorical"


class Gaussians(NamedTuple):
    """Gaussian leaves as arrays. Each component of a region is a product of one normal density for each variable.

    Args:
        scopes: Each region's variables, [regions, width], padded with -1.
        means: [regions, components, width].
        variances: [regions, components, width].
    Example:
        >>> leaf = pcnum.Gaussians([[0]], means=[[[0.0]]], variances=[[[1.0]]])
        >>> round(pcnum.Circuit.from_arrays(leaf, [([[0]], [[[1.0]]])])([[0.0]]).item(), 4)
        -0.9189
    """

    scopes: np.ndarray
    means: np.ndarray
    variances: np.ndarray


class GaussianLeaves(Table):
    """`logits` is [regions, 2 × width, components]: the means, then a free number for each variance.

    That is the variance's logarithm, or with a `variance_range` the logit of its place in that range.
    """

    kind = "gaussian"
    scopes: Tensor

    def __init__(self, logits: Tensor, scopes: np.ndarray, variance_range: tuple[float, float] | None) -> None:
        super().__init__(logits)
        self.variance_range = variance_range
        self.register_buffer("scopes", torch.tensor(scopes, dtype=torch.int64, device=logits.device), persistent=False)

    def weights(self) -> Tensor:
        """The float64 means, then the variances."""
        means, free = self.logits.double().chunk(2, 1)
        return torch.cat([means, self._variances(free)], 1)

    def training_weights(self, dtype: torch.dtype) -> Tensor:
        return self.weights()

    def flows(self, weights: Tensor, gradient: Tensor) -> Tensor:
        """The gradient in the means themselves, and in the logarithms of the variances."""
        gradient.chunk(2, 1)[1].mul_(weights.chunk(2, 1)[1])
        return gradient

    def gradient(self, flows: Tensor) -> Tensor:
        free = self.logits.detach().double().chunk(2, 1)[1]
        if self.variance_range:
            low, high = self.variance_range
            flows.chunk(2, 1)[1].mul_((high - low) * free.sigmoid() * (-free).sigmoid() / self._variances(free))
        return flows.to(self.logits.dtype)

    def spoiled(self) -> Tensor:
        means, variances = self.weights().detach().chunk(2, 1)
        return ~(means.isfinite() & (variances > 0) & (variances < math.inf)).all(1)

    def _variances(self, free: Tensor) -> Tensor:
        if self.variance_range is None:
            return free.exp()
        low, high = self.variance_range
        return low + (high - low) * free.sigmoid()
