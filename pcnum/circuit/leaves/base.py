"""What a kind of leaf must say about itself. Nothing outside its class asks which kind it is."""

import json
import math
from abc import abstractmethod
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.weights import WeightTable

U64 = 2.0**-53  # the unit roundoff of float64


class Modes(NamedTuple):
    """Each distribution's likeliest value, and its probability or density there: [regions, width, components]."""

    values: Tensor
    heights: Tensor


class BatchStatistics(NamedTuple):
    """A batch's values as each component saw them, weighted by its share in each input: [regions, width, components].

    `others` counts what else the component explains: the earlier batches, and the values that are missing.
    """

    seen: Tensor  # the sum of those shares
    mean: Tensor
    squares: Tensor  # summed about the mean
    others: Tensor


class Leaves(WeightTable):
    """Layer 0. Each region holds some distributions, its components, over the variables of its scope.

    `logits` is [regions, parameters, components], and `scopes` is [regions, width], padded with -1. A subclass
    defines `weights()`, or inherits them from `SoftmaxTable`. The other methods take those weights as an argument, so
    that the caller decides whether autograd follows them. Their `codes` are inputs [batch, variables], in which
    `missing` stands for a marginalised variable. A region's parameters need not lie in its own row of the logits, so
    other code finds them with `rows`.
    """

    arrays_type: ClassVar[type]
    """The class in which `from_arrays` takes these leaves."""

    tabulated: ClassVar[bool] = False
    """True if the weights are the leaves' values, which a scheme then stores. Otherwise it is given logarithms."""

    categories: int = 0
    """The length of that table."""

    missing: float = math.nan
    """The code of a marginalised variable. If it is an int, the codes are int32, and else float64."""

    variance_range: tuple[float, float] | None = None
    scopes: Tensor

    def __init__(self, logits: Tensor, correction: Tensor | None, scopes: Any) -> None:
        super().__init__(logits, correction)
        scopes = as_numpy(scopes, "scopes")
        if scopes.dtype.kind not in "iu" or scopes.ndim != 2 or len(scopes) != len(logits):
            raise ValueError(
                f"scopes must be integers [{len(logits)} regions, width], not {scopes.dtype} {list(scopes.shape)}"
            )
        self.register_buffer("scopes", torch.tensor(scopes, dtype=torch.int64, device=logits.device), persistent=False)

    @classmethod
    def from_arrays(cls, given: Any, first_region: int) -> Self:
        """Check a user's `arrays_type`, and make float64 leaves of it."""
        raise NotImplementedError

    @abstractmethod
    def to_arrays(self, weights: Tensor) -> Any:
        """The leaves as `Circuit.from_arrays` takes them."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What a file holds besides the logits: the constructor's other arguments, as tensors or as JSON."""

    @abstractmethod
    def region_sizes(self) -> np.ndarray:
        """For each region, how many values its variables take, or 0 for real numbers."""

    @abstractmethod
    def log_values(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """Float64 logarithms [regions, batch, components], good enough to be rounded to `dtype`.

        A marginalised variable adds nothing to them.
        """

    def log_factors(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """The same for each variable, [regions, batch, width, components]. A kind with wider scopes needs its own."""
        return self.log_values(weights, codes, dtype)[:, :, None]

    def draw(self, chosen: Tensor, rng: torch.Generator) -> Tensor:
        """Float64 draws [regions, count, width], from the chosen components' weights [regions, count, parameters]."""
        raise NotImplementedError

    def draw_components(self, weights: Tensor, chosen: Tensor, rng: torch.Generator) -> Tensor:
        """The same, from the `chosen` component [regions, count] of each region."""
        return self.draw(weights[torch.arange(len(chosen), device=chosen.device)[:, None], :, chosen], rng)

    def rows(self, table: Tensor) -> list[Tensor]:
        """Each region's view [parameters, components] of a table that is shaped like the logits."""
        return list(table)

    @property
    def padded_shape(self) -> list[int]:
        """The shape of the logits, if every region had its own row."""
        return list(self.logits.shape)

    def repacked(self, table: Tensor, padding: int = 0) -> Tensor:
        """A stored table of the `padded_shape`, in the shape of the logits. Any other stays as it is."""
        return table

    @abstractmethod
    def modes(self, weights: Tensor) -> Modes: ...

    @abstractmethod
    def accuracy(self, weights: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        """(r, a) such that a result y of `log_values` is within r |y| + a of the truth."""

    def cancellation(self, weights: Tensor, codes: Tensor) -> Tensor:
        """[batch]: the unit roundoffs that other code may lose, if it computes these logarithms in its own dtype."""
        return weights.new_zeros(len(codes))

    def maximise(self, flows: Tensor, uses: Tensor, pseudo_count: float, statistics: BatchStatistics) -> None:
        """EM's step, in place. A `SoftmaxTable` has one already.

        `uses` [regions, components] counts the inputs that each component explains. `flows` come from the newest of
        those, and the present weights stand for the others. Leaves for real numbers also get their `statistics`.
        """
        raise ValueError(f"{self.kind} leaves have no step for EM")

    def can_collapse(self) -> np.ndarray:
        """For each region, whether training can shrink it onto one value without any limit."""
        return np.zeros(len(self.logits), bool)

    def cases(self) -> list[Any]:
        """For each region, inputs of its one variable on which it takes every one of its values."""
        if not self.region_sizes().all() or self.scopes.shape[1] > 1:
            raise ValueError(
                f"nothing can be proved for every input, since the values of this circuit's {self.kind} leaves cannot "
                "be listed, and may be smaller than any format's numbers. Give the inputs that matter"
            )
        return [range(size) for size in self.region_sizes()]

    def precise_log(self, region: int, parameters: list[float], values: list[float]) -> Decimal | None:
        """One component's logarithm with all its decimals. A kind needs this if its logarithms can pass -1e9."""
        return None

    @cached_property
    def sizes(self) -> np.ndarray:
        """For each variable, how many values it takes, or 0 if it is a real number."""
        scopes, region_sizes = as_numpy(self.scopes, "scopes"), self.region_sizes()
        regions, variables = np.nonzero(scopes >= 0)[0], scopes[scopes >= 0]
        sizes = np.zeros(variables.max() + 1, np.int64)
        sizes[variables] = region_sizes[regions]
        differing = variables[sizes[variables] != region_sizes[regions]]
        if len(differing):
            found = np.unique(region_sizes[regions[variables == differing[0]]])
            texts = [f"0 to {size - 1}" if size else "real numbers" for size in found]
            raise ValueError(f"the leaves of variable {differing[0]} disagree on its values: {', or '.join(texts)}")
        return sizes

    @property
    def all_discrete(self) -> bool:
        return bool(self.sizes.all())

    def inputs(self, codes: Tensor) -> Tensor:
        """Each region's own inputs, float64 [regions, batch, width], with NaN where marginalised and for padding."""
        picked = codes.T[self.scopes].mT
        return picked.double().masked_fill((picked == self.missing) | (self.scopes < 0)[:, None], math.nan)

    def marginalised(self, codes: Tensor) -> Tensor:
        """[regions, batch, width]: True for the variables that are not observed."""
        return self.inputs(codes).isnan() & (self.scopes >= 0)[:, None]

    def settings_as_json(self) -> dict[str, Any]:
        return {name: part.tolist() if isinstance(part, Tensor) else part for name, part in self.settings().items()}

    def fingerprint(self) -> dict[str, Tensor]:
        """What tells a checkpoint of these leaves from one of others with the same shape."""
        text = json.dumps([self.kind, self.settings_as_json()])
        return {"leaves": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def one_variable_each(variables: Any, regions: int) -> np.ndarray:
    """The scopes of regions that each hold one variable."""
    variables = as_numpy(variables, "variables")
    if variables.dtype.kind not in "iu" or variables.shape != (regions,):
        raise ValueError(
            f"variables must be {regions} integers, one for each region, not {variables.dtype} {list(variables.shape)}"
        )
    return variables[:, None]


def log_of(probabilities: Tensor) -> Tensor:
    """The logarithm, whose gradient at 0 is 0."""
    zero = probabilities == 0
    return probabilities.masked_fill(zero, 1).log().masked_fill(zero, -math.inf)
