"""Leaves that list a probability for each category."""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.leaves.base import U64, Leaves, Modes, log_of, one_variable_each
from pcnum.circuit.limits import require_memory
from pcnum.circuit.weights import SoftmaxTable, draw_outcome, select, to_logits


class Categoricals(NamedTuple):
    """Categorical leaves as arrays, for a circuit in which region v is not simply the leaf of variable v.

    Args:
        variables: The variable of each region. Several regions may hold the same one.
        probabilities: [regions, components, categories].
    Example:
        >>> twice = pcnum.Categoricals([0, 0], [[[0.5, 0.5]], [[0.0, 1.0]]])
        >>> circuit = pcnum.Circuit.from_arrays(twice, [([[[0], [1]]], [[[0.5, 0.5]]], "mixture")])
        >>> round(circuit([[1]]).exp().item(), 4)
        0.75
    """

    variables: Any
    probabilities: Any


class CategoricalRegions(SoftmaxTable, Leaves):
    """Each region holds distributions over the categories of any one variable."""

    kind = "categorical regions"
    arrays_type: ClassVar[type] = Categoricals

    @classmethod
    def from_arrays(cls, given: Categoricals, first_region: int) -> Self:
        logits, correction = _logits(given.probabilities, "regions", first_region, "a leaf")
        return cls(logits, correction, one_variable_each(given.variables, len(logits)))

    def to_arrays(self, weights: Tensor) -> Any:
        return Categoricals(self.scopes[:, 0].cpu().numpy().copy(), weights.mT.contiguous().cpu().numpy())

    def settings(self) -> dict[str, Any]:
        return {"scopes": self.scopes}

    def region_sizes(self) -> np.ndarray:
        return np.full(len(self.logits), self.logits.shape[1])

    def log_values(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        categories = self.inputs(codes.detach())[..., 0].nan_to_num(weights.shape[1]).long()
        return log_of(look_up(weights, categories.T, 1.0).double())

    def draw(self, chosen: Tensor, rng: torch.Generator) -> Tensor:
        return draw_outcome(chosen.log(), rng)[..., None].double()

    def modes(self, weights: Tensor) -> Modes:
        heights, categories = weights.max(1, keepdim=True)
        return Modes(categories.double(), heights)

    def accuracy(self, weights: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        """One logarithm."""
        return 4 * U64, 0


class CategoricalLeaves(CategoricalRegions):
    """Region v is the leaf of variable v, as in the NoFlo paper. The kernels and smoothing serve this kind."""

    kind = "categorical"
    arrays_type = np.ndarray
    tabulated = True

    def __init__(self, logits: Tensor, correction: Tensor | None = None) -> None:
        super().__init__(logits, correction, np.arange(len(logits))[:, None])
        self.categories = self.missing = logits.shape[1]

    @classmethod
    def from_arrays(cls, given: Any, first_region: int) -> Self:
        return cls(*_logits(given, "variables", first_region, "the leaf of variable {}"))

    def to_arrays(self, weights: Tensor) -> Any:
        return super().to_arrays(weights).probabilities

    def settings(self) -> dict[str, Any]:
        return {}

    def fingerprint(self) -> dict[str, Tensor]:
        return {}

    def log_values(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return log_of(look_up(weights, codes, 1.0))


def look_up(table: Tensor, codes: Tensor, marginal: Tensor | float) -> Tensor:
    """The rows [regions, batch, ...] of `table` that codes [batch, regions] pick, or `marginal` past its last row."""
    regions, categories, *rest = table.shape
    marginalised = codes.T.eq(categories).contiguous()
    rows = codes.T.masked_fill(marginalised, 0) + categories * torch.arange(regions, device=codes.device)[:, None]
    picked = select(table.flatten(0, 1), rows.reshape(-1)).view(regions, -1, *rest)
    if not marginalised.any():
        return picked
    return torch.where(marginalised.view(*rows.shape, *[1] * len(rest)), marginal, picked)


def _logits(given: Any, first_axis: str, first_region: int, place: str) -> tuple[Tensor, Tensor]:
    probabilities = as_numpy(given, "leaves")
    if probabilities.ndim != 3 or not probabilities.size:
        raise ValueError(
            f"leaves must be [{first_axis}, components, categories], none of them 0, not {list(probabilities.shape)}"
        )
    require_memory(40 * probabilities.size, f"building float64 leaves of {probabilities.size:,} parameters")
    return to_logits(probabilities, first_region, place)
