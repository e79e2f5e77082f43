"""Leaves for a count of successes in a fixed number of trials."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.leaves.base import U64, BatchStatistics, Leaves, Modes, log_of, one_variable_each
from pcnum.circuit.weights import SoftmaxTable, to_logits

MAX_TRIALS = 65_535  # so that the float64 logarithms of the factorials keep eight decimals


class Binomials(NamedTuple):
    """Binomial leaves as arrays. The count k of n trials has the probability C(n, k) p^k q^(n - k).

    Args:
        variables: The variable of each region. Several regions may hold the same one.
        trials: n, from 1 to 65,535: one number, or one for each region.
        p: The chance of a success, [regions, components].
        q: The chance of a failure, by default 1 - p. Give it if p is so near 1 that the difference loses digits.
    Example:
        >>> leaf = pcnum.Binomials([0], trials=4, p=[[0.5]])
        >>> round(pcnum.Circuit.from_arrays(leaf, [([[0]], [[[1.0]]])])([[2]]).exp().item(), 4)
        0.375
    """

    variables: Any
    trials: Any
    p: Any
    q: Any = None


class BinomialLeaves(SoftmaxTable, Leaves):
    """`logits` is [regions, 2, components]: a distribution over one trial's failure and success."""

    kind = "binomial"
    arrays_type = Binomials
    trials: Tensor

    def __init__(self, logits: Tensor, correction: Tensor | None, scopes: Any, trials: Any) -> None:
        super().__init__(logits, correction, scopes)
        trials = as_numpy(trials, "trials")
        if logits.shape[1] != 2 or self.scopes.shape[1] != 1:
            raise ValueError("a Binomial leaf has one variable, and two logits for each component")
        if trials.shape not in ((), (len(logits),)) or not np.isin(trials, range(1, MAX_TRIALS + 1)).all():
            raise ValueError(f"trials must be a whole number from 1 to {MAX_TRIALS:,}, or one such for each region")
        counts = torch.tensor(np.full(len(logits), trials), dtype=torch.int64, device=logits.device)
        self.register_buffer("trials", counts, persistent=False)

    @classmethod
    def from_arrays(cls, given: Binomials, first_region: int) -> Self:
        p = as_numpy(given.p, "p").astype(np.float64)
        q = 1 - p if given.q is None else as_numpy(given.q, "q")
        if p.ndim != 2 or not p.size or q.shape != p.shape:
            raise ValueError(f"p and q must be [regions, components], not {list(p.shape)} and {list(q.shape)}")
        logits, correction = to_logits(np.stack([q, p], 2), first_region, "a Binomial leaf, whose columns are q and p")
        return cls(logits, correction, one_variable_each(given.variables, len(p)), given.trials)

    def to_arrays(self, weights: Tensor) -> Binomials:
        parts = self.scopes[:, 0], self.trials, weights[:, 1], weights[:, 0]
        return Binomials(*(part.cpu().numpy().copy() for part in parts))

    def settings(self) -> dict[str, Any]:
        return {"scopes": self.scopes, "trials": self.trials}

    def region_sizes(self) -> np.ndarray:
        return as_numpy(self.trials, "trials") + 1

    def training_weights(self, dtype: torch.dtype) -> Tensor:
        return self.weights()  # n trials would multiply the error of a float32 softmax by n

    def log_values(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        successes = self.inputs(codes.detach())
        return self._log_probabilities(weights, successes.nan_to_num(0)).masked_fill(successes.isnan(), 0)

    def draw(self, chosen: Tensor, rng: torch.Generator) -> Tensor:
        q, p = chosen.chunk(2, 2)
        trials = self.trials.double()[:, None, None].expand_as(p)
        rarer = torch.binomial(trials, torch.minimum(p, q), generator=rng)
        return torch.where(p <= q, rarer, trials - rarer)

    def maximise(self, flows: Tensor, uses: Tensor, pseudo_count: float, statistics: BatchStatistics) -> None:
        super().maximise(flows, uses * self.trials[:, None], pseudo_count, statistics)

    def modes(self, weights: Tensor) -> Modes:
        trials = self.trials[:, None, None]
        successes = ((trials + 1) * weights.detach()[:, 1:]).floor().minimum(trials)
        return Modes(successes, self._log_probabilities(weights, successes).exp())

    def accuracy(self, weights: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        """Three logarithms of factorials, each at most log n!, are added to two terms of one sign."""
        return 8 * U64, 32 * U64 * (math.lgamma(int(self.trials.max()) + 1) + 1)

    def cancellation(self, weights: Tensor, codes: Tensor) -> Tensor:
        trials = self.trials.double()[:, None, None]
        factorials = (8 * ((trials + 1).lgamma() + trials)).expand(-1, len(codes), 1)
        return factorials.masked_fill(self.inputs(codes).isnan(), 0).sum((0, 2))

    def _log_probabilities(self, weights: Tensor, successes: Tensor) -> Tensor:
        trials = self.trials.double()[:, None, None]
        failures = trials - successes
        logs = (trials + 1).lgamma() - (successes + 1).lgamma() - (failures + 1).lgamma()
        for count, log_chance in zip((failures, successes), log_of(weights).chunk(2, 1), strict=True):
            logs = logs + count * torch.where(count > 0, log_chance, 0)  # 0 to the power 0 is 1
        return logs
