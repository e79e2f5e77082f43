"""Mini-batch EM."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.layers import ElementwiseLayer
from pcnum.circuit.leaves.base import BatchStatistics, Leaves
from pcnum.circuit.limits import MEDIUM, block_rows, positive_number
from pcnum.circuit.weights import set_to_counts
from pcnum.training.sharing import Sharing, sharing_groups
from pcnum.training.steppers import Counter, Spread

_PIECE = 2**17  # values that the CPU updates together, in its cache


@dataclass(frozen=True, kw_only=True)
class EM:
    """Mini-batch expectation maximisation: each row of weights is a running mean of its expected counts, normalised.

    The mean is scaled to the whole training set. With steps of 1, no pseudo-count and one batch an epoch, this is
    classical EM. With a pseudo-count below 1e-6, the default keeps the counts in float64, on the plain path. Leaves
    other than one categorical table for each variable keep no counts: their present weights stand for earlier batches.

    Args:
        first_step: The weight of the first batch in the running mean.
        last_step: The weight of the last batch. The step falls geometrically over all the `epochs` of `fit`.
        pseudo_count: A count that is added to each row. A sum shares it evenly, and a leaf by the categories'
            frequencies.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.5, 0.5]]], [([[0]], [[[1.0]]])])
        >>> classical = pcnum.EM(first_step=1, last_step=1, pseudo_count=0)
        >>> history = pcnum.fit(circuit, [[0], [1], [1], [1]], em=classical, epochs=1, validation=0, progress=False)
        >>> circuit.to_arrays()[0].round(6).ravel().tolist()
        [0.25, 0.75]
    """

    first_step: float = 0.8
    last_step: float = 0.032
    pseudo_count: float = 0.3

    def __post_init__(self) -> None:
        positive_number("first_step", self.first_step, most=1)
        positive_number("last_step", self.last_step, most=1)
        if self.pseudo_count != 0:
            positive_number("pseudo_count, unless it is 0,", self.pseudo_count)


@dataclass
class RunningCounts:
    """EM's state, shaped like each table's logits."""

    counts: list[Tensor]
    steps: int = 0

    @property
    def tables(self) -> dict[str, list[Tensor]]:
        return {"counts": self.counts}


@dataclass
class EmStepper:
    """A weight that is exactly 0 stays so, and a row without any count keeps its weights."""

    circuit: Circuit
    counter: Counter
    spread: Spread | None
    em: EM
    state: RunningCounts
    frequencies: Tensor
    inputs: int
    last: int  # the number of the last step, counted from 0
    batch_size: int
    sharing: Sharing | None

    def __post_init__(self) -> None:
        self.path, self.finite = self.counter.path, True
        self.groups = sharing_groups(self.circuit) if self.sharing else []

    def reset(self) -> None:
        self.has_zeros = [bool(table.logits.min() == -math.inf) for table in self.circuit.tables]

    def step(self, codes: Tensor) -> float:
        if not self.finite:  # the last step's counts overflowed
            return math.nan
        em, counts = self.em, self.state.counts
        step = em.first_step * (em.last_step / em.first_step) ** (self.state.steps / max(1, self.last))
        for total in counts:
            total.mul_(1 - step)
        leaves = self.circuit.leaves
        gathered = _Gatherer(leaves, counts[0])
        if not leaves.all_discrete:
            gathered.others += _leaf_uses(self.circuit, counts)[:, None]
        take = None if leaves.all_discrete else gathered.add
        loss = self.counter.add(codes, counts, step * self.inputs, self.state.steps, take)
        if not math.isfinite(loss):
            return loss
        first = 0 if leaves.tabulated else 1  # other leaves keep no counts: their weights stand for the earlier batches
        tables = list(enumerate(self.circuit.tables))[first:]
        if not self.state.steps:  # the mean starts from the circuit's own weights, with each row's total
            starts = list(counts)
            for number, table in tables:
                totals = counts[number].sum(1, keepdim=True) * ((1 - step) / step)
                starts[number] = table.logits.softmax(1, dtype=totals.dtype).mul_(totals)
                counts[number] += starts[number]
            if not leaves.all_discrete:
                gathered.others += _leaf_uses(self.circuit, starts)[:, None]
        for number, table in tables:
            if table.logits.requires_grad:
                self._maximise(number, table.logits, counts[number], step)
        if not leaves.tabulated:
            if leaves.logits.requires_grad and self.finite:
                uses = _leaf_uses(self.circuit, counts)
                leaves.maximise(counts[0], uses, step * em.pseudo_count, gathered.statistics)
            counts[0].zero_()
        self.state.steps += 1
        return loss

    def _maximise(self, number: int, logits: Tensor, counts: Tensor, step: float) -> None:
        """Set the logits of table `number` to its normalised counts."""
        size = 1 + _PIECE // logits[0].numel() if logits.is_cpu else len(logits)
        priors = self._priors(number, counts, step)
        for first in range(0, len(logits), size):
            rows = slice(first, first + size)
            old, piece = logits.detach()[rows], counts[rows]
            prior = priors[self.groups[number][rows]] if self.sharing else priors
            new = self.spread(piece).add_(prior) if self.spread and number == 0 else piece + prior
            if self.has_zeros[number]:
                new.masked_fill_(old == -math.inf, 0)
            self.finite &= bool(set_to_counts(old, new, step < 1).isfinite().all())

    def _priors(self, number: int, counts: Tensor, step: float) -> Tensor:
        """What is added to a region's counts. With sharing, there is one such table for each group of regions."""
        is_leaves = number == 0
        shares = self.frequencies.to(counts) if is_leaves else torch.full_like(counts[0, :, 0], 1 / counts.shape[1])
        prior = self.em.pseudo_count * shares[:, None]
        if not self.sharing:
            return prior
        groups = self.groups[number]
        members = torch.nn.functional.one_hot(groups).T.to(counts)
        pooled = (members @ counts.flatten(1)).view(-1, *counts.shape[1:])
        pooled = (self.spread(pooled) if self.spread and is_leaves else pooled) + prior
        means = (pooled / pooled.sum(1, keepdim=True)).nan_to_num_(0)  # a row that has no count anywhere
        shared = (self.sharing.leaves if is_leaves else self.sharing.sums) * means
        remembered = self.batch_size * (2 - step) / step  # so many inputs give a mean as steady as the running one
        return torch.where(members.sum(1)[:, None, None] > 1, shared, prior) * max(1, self.inputs / remembered)


class _Gatherer:
    """Gathers a `BatchStatistics` block by block, each about its own mean (Chan, Golub and LeVeque, 1979)."""

    def __init__(self, leaves: Leaves, like: Tensor) -> None:
        self.leaves, width = leaves, 0 if leaves.all_discrete else leaves.scopes.shape[1]
        moments = like.new_zeros(4, len(like), width, like.shape[2], dtype=torch.float64)
        self.count, self.mean, self.squares, self.others = self.statistics = BatchStatistics(*moments)

    def add(self, codes: Tensor, shares: Tensor) -> None:
        """A `TakeShares`."""
        size = block_rows(self.count.numel(), shares.device, MEDIUM)
        for some, weights in zip(codes.to(shares.device).split(size), shares.split(size, 1), strict=True):
            x = self.leaves.inputs(some).mT
            seen, x = (~x.isnan()).double(), x.nan_to_num(0)
            count = seen @ weights
            mean = (x @ weights / count).nan_to_num_(0)
            squares = ((x[..., None] - mean[:, :, None]).square_() * seen[..., None] * weights[:, None]).sum(2)
            share = (count / (self.count + count)).nan_to_num_(0)
            self.squares += squares + self.count * share * (mean - self.mean).square()
            self.mean += share * (mean - self.mean)
            self.count += count
            self.others += (1 - seen) @ weights


def _leaf_uses(circuit: Circuit, counts: list[Tensor]) -> Tensor:
    """[regions, components]: the counts of all the products that each component of the leaves is a factor of."""
    uses = torch.zeros_like(counts[0][:, 0])
    for layer, count in zip(circuit.layers, counts[1:], strict=True):
        if layer.sources[0][0]:  # none of its children is a leaf
            continue
        children = layer.child_regions.reshape(len(count), -1, layer.child_regions.shape[-1])
        arity, width = children.shape[2], uses.shape[1]
        through = count.sum(2).view(*children.shape[:2], -1)
        for place in range(arity):
            own = through
            if not isinstance(layer, ElementwiseLayer):
                own = through.unflatten(2, (width**place, width, -1)).sum((2, 4))
            regions = torch.tensor(children[..., place], device=uses.device)
            is_leaf = (regions >= 0) & (regions < len(uses))
            uses.index_put_((regions[is_leaf],), own[is_leaf], accumulate=True)
    return uses
