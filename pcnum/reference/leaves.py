"""An exact twin of each kind of leaf, written from its textbook formula and its arrays alone."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from pcnum.circuit.leaves import Binomials, Categoricals, Gaussians, Histograms

FAR = 2**10
"""exp(-y) loses as many bits as y has before its point. From this y on, it is computed with that many more."""


class Numbers(Protocol):
    """What the twins need of mpmath or flint."""

    number: Callable[[Any], Any]
    sqrt: Callable[[Any], Any]
    pi: Any

    def exp(self, exponent: Callable[[], Any]) -> Any:
        """It may ask for the exponent again, at a higher precision."""


class Twin(Protocol):
    """One leaf region. Its inputs `x` are float64 [batch, variables], with NaN for a marginalised value."""

    def values(self, x: np.ndarray, numbers: Numbers) -> list[Any]:
        """Each component's probability or density, for one input."""

    def add_counts(self, x: np.ndarray, flows: np.ndarray, counts: np.ndarray) -> None:
        """Add to `counts` [components, parameters] the derivatives of Σ flows × log value, over [batch, components].

        They are derivatives in each weight, or in its logarithm where the kind's `flows` takes that. A categorical
        leaf's are counted by `double_double.count`.
        """


class Categorical:
    def __init__(self, leaves: Categoricals, region: int) -> None:
        self.variable, self.probabilities = leaves.variables[region], leaves.probabilities[region]

    def values(self, x: np.ndarray, numbers: Numbers) -> list[Any]:
        if math.isnan(x[self.variable]):
            return [numbers.number(1)] * len(self.probabilities)
        return list(map(numbers.number, self.probabilities[:, int(x[self.variable])].tolist()))


class Binomial:
    def __init__(self, leaves: Binomials, region: int) -> None:
        self.variable, self.trials, self.p, self.q = (array[region].tolist() for array in leaves)

    def values(self, x: np.ndarray, numbers: Numbers) -> list[Any]:
        if math.isnan(x[self.variable]):
            return [numbers.number(1)] * len(self.p)
        n, k, number = self.trials, int(x[self.variable]), numbers.number
        ways = number(math.comb(n, k))
        return [ways * number(p) ** k * number(q) ** (n - k) for p, q in zip(self.p, self.q, strict=True)]

    def add_counts(self, x: np.ndarray, flows: np.ndarray, counts: np.ndarray) -> None:
        successes = x[:, self.variable]
        counts[:, :2] += flows.T @ np.nan_to_num(np.stack([self.trials - successes, successes], 1))


class Gaussian:
    def __init__(self, leaves: Gaussians, region: int) -> None:
        self.scope, self.means, self.variances = (array[region] for array in leaves)

    def values(self, x: np.ndarray, numbers: Numbers) -> list[Any]:
        seen = (self.scope >= 0) & ~np.isnan(x[self.scope])
        components = zip(self.means[:, seen].tolist(), self.variances[:, seen].tolist(), strict=True)
        return [self._density(x[self.scope[seen]].tolist(), *component, numbers) for component in components]

    def add_counts(self, x: np.ndarray, flows: np.ndarray, counts: np.ndarray) -> None:
        for values, flow in zip(x, flows, strict=True):
            distance = np.where(self.scope >= 0, values[self.scope], np.nan).astype(flows.dtype) - self.means
            slopes = np.concatenate([distance / self.variances, (distance**2 / self.variances - 1) / 2], 1)
            counts[:, : slopes.shape[1]] += flow[:, None] * np.nan_to_num(slopes)

    @staticmethod
    def _density(values: list[float], means: list[float], variances: list[float], numbers: Numbers) -> Any:
        def exponent() -> Any:
            distances = (numbers.number(value) - mean for value, mean in zip(values, means, strict=True))
            return -sum((d * d / v for d, v in zip(distances, variances, strict=True)), numbers.number(0)) / 2

        return numbers.exp(exponent) / numbers.sqrt(math.prod(variances, start=(2 * numbers.pi) ** len(values)))


class Histogram:
    def __init__(self, leaves: Histograms, region: int) -> None:
        self.variable, self.breaks, self.probabilities = (array[region].tolist() for array in leaves[:3])

    def values(self, x: np.ndarray, numbers: Numbers) -> list[Any]:
        place = self._bin(x[self.variable])
        if place is None:
            return [numbers.number(int(math.isnan(x[self.variable])))] * len(self.probabilities)
        width = numbers.number(self.breaks[place + 1]) - self.breaks[place]
        return [numbers.number(masses[place]) / width for masses in self.probabilities]

    def add_counts(self, x: np.ndarray, flows: np.ndarray, counts: np.ndarray) -> None:
        for place, flow in zip(map(self._bin, x[:, self.variable]), flows, strict=True):
            if place is not None:
                counts[:, place] += flow

    def _bin(self, value: float) -> int | None:
        return next((n for n, (low, high) in enumerate(pairwise(self.breaks)) if low <= value < high), None)


TWINS: dict[type, Any] = {Categoricals: Categorical, Binomials: Binomial, Gaussians: Gaussian, Histograms: Histogram}


def twins(leaves: Any) -> list[Twin]:
    """A twin for each region of the leaves that `Circuit.to_arrays` gives."""
    if isinstance(leaves, np.ndarray):
        leaves = Categoricals(range(len(leaves)), leaves)
    parts = leaves if isinstance(leaves, list) else [leaves]
    return [TWINS[type(part)](part, region) for part in parts for region in range(len(part[0]))]
