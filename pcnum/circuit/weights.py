"""Weights that are kept as logits: the parameters of a layer, or of the leaves."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from pcnum.circuit.limits import MAX_WEIGHT

SIGNED = (
    "pcnum takes no negative weights, and so no squared circuits: its schemes and bounds rely on sums that never "
    "cancel, and normalising cannot remove a sign"
)
_SAFE_GAP = -690.0  # between two logits. Even among millions of others, the smaller weight is then a normal float64
_FEW_DIGITS = 2.0**-1054  # below this, float64 is off by more than a millionth


class WeightTable(nn.Module, ABC):
    """Free numbers, the `logits` [regions, parameters, components], and the weights that they stand for."""

    kind: ClassVar[str]
    fault: ClassVar[str] = "the logits define no distribution"  # what `invalid` finds
    correction: Tensor | None

    def __init__(self, logits: Tensor, correction: Tensor | None = None) -> None:
        super().__init__()
        self.logits = nn.Parameter(logits)
        self.register_buffer("correction", correction)

    @abstractmethod
    def weights(self) -> Tensor:
        """The float64 numbers that define the circuit, shaped like the logits. Autograd can follow them."""

    def distributions(self) -> Tensor:
        """The same, but normalised even in a layer whose weights are not."""
        return self.weights()

    def training_weights(self, dtype: torch.dtype) -> Tensor:
        """The same, as precisely as a training step in `dtype` needs them."""
        return self.weights()

    def flows(self, weights: Tensor, gradient: Tensor) -> Tensor:
        """Turn a gradient in the weights into the one that the probe measures. It may work in place."""
        return gradient

    def gradient(self, flows: Tensor) -> Tensor:
        """Turn flows into the gradient in the logits. It may work in place."""
        logits = self.logits.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(self.holding(logits, self.correction).weights(), logits, flows)[0]

    def invalid(self) -> Tensor:
        """[regions, components]: True where the logits define no distribution."""
        return ~self.weights().detach().isfinite().all(1)

    def loses_weights(self) -> bool:
        """Whether some logit stands for a weight that is not 0, but too small for `weights()` to hold."""
        return False

    def holding(self, logits: Tensor, correction: Tensor | None) -> Self:
        """A shallow copy that reads these tensors, so that its gradients flow back to them."""
        twin = copy.copy(self)
        buffers = {name: buffer.to(logits.device) for name, buffer in self.named_buffers()}
        vars(twin).update(_parameters={"logits": logits}, _buffers=buffers | {"correction": correction})
        return twin

    def extra_repr(self) -> str:
        return "regions={}, inputs={}, outputs={}".format(*self.logits.shape)


class SoftmaxTable(WeightTable):
    """Distributions as logits [regions, outcomes, components], normalised over the outcomes.

    A logarithm near -700 has lost nine bits of its weight. Tables made from given weights keep those bits in
    `correction`, a factor within 1e-13 of 1, so that the weights come back as they went in.
    """

    fault = "the logits hold NaN or +inf, or are all -inf"

    def weights(self) -> Tensor:
        return self.distributions()

    def distributions(self) -> Tensor:
        largest = self.logits.detach().amax(1, keepdim=True)
        unnormalised = self.logits.to(torch.float64, copy=True).sub_(largest).exp_()
        if self.correction is not None:
            unnormalised = unnormalised * self.correction
        total = unnormalised.sum(1, keepdim=True)
        return unnormalised / total if torch.is_grad_enabled() else unnormalised.div_(total)

    def training_weights(self, dtype: torch.dtype) -> Tensor:
        """A softmax in the wider of `dtype` and the parameters' dtype."""
        return self.logits.softmax(1, dtype=torch.promote_types(dtype, self.logits.dtype))

    def flows(self, weights: Tensor, gradient: Tensor) -> Tensor:
        """The gradient in the logarithms of the weights."""
        return gradient.masked_fill_(weights == 0, 0).mul_(weights)

    def gradient(self, flows: Tensor) -> Tensor:
        weights = self.logits.detach().to(flows.dtype).softmax(1)
        return flows.addcmul_(weights, flows.sum(1, keepdim=True), value=-1).to(self.logits.dtype)

    def invalid(self) -> Tensor:
        return ~self.logits.detach().amax(1).isfinite()

    def loses_weights(self) -> bool:
        logits = self.logits.detach()
        low, high = map(float, logits.aminmax())
        if low == -math.inf:  # which stands for a true 0. Only such a table pays for a copy
            low = float(logits.nan_to_num(neginf=0).min())
        if low - max(high, 0) > _SAFE_GAP:
            return False
        # A subnormal number has few digits. That is no loss in a table that was made from those very numbers.
        least = _FEW_DIGITS if self.correction is None else 0
        return bool(((self.weights().detach() <= least) & (logits > -math.inf)).any())

    def maximise(self, flows: Tensor, uses: Tensor, pseudo_count: float, statistics: Any) -> None:
        """See `Leaves.maximise`. A weight of 0 stays 0, and a row without any count keeps its weights."""
        old = self.logits.detach()
        earlier = (uses[:, None] - flows.sum(1, keepdim=True)).clamp_min(0)
        new = earlier * old.softmax(1, dtype=flows.dtype) + flows + pseudo_count / old.shape[1]
        set_to_counts(old, new.masked_fill_(old == -math.inf, 0), earlier > 0)


def set_to_counts(logits: Tensor, counts: Tensor, remembering: Tensor | bool) -> Tensor:
    """Give the logits the normalised counts, which are used up, and return the totals. A row without any stays.

    Counts that are `remembering` the present weights are truly positive wherever those are.
    """
    total = counts.sum(1, keepdim=True)
    if counts.dtype == torch.float64:
        # A weight of 0 stays 0 for good, so one that falls out of float64's range waits at its end.
        positive = (counts > 0) | ((logits > -math.inf) & remembering)
        counts.div_(total).clamp_min_(torch.finfo(torch.float64).tiny).mul_(positive)
    else:
        counts.div_(total)
    if total.all():
        torch.log(counts, out=logits)
    else:
        logits.copy_(torch.where(total == 0, logits, counts.log_()))
    return total


def to_logits(weights: np.ndarray, first_region: int, place: str, normalised: bool = True) -> tuple[Tensor, Tensor]:
    """The logits and the correction for given distributions [regions, components, outcomes].

    An error names the region, counted from `first_region`, and its `place`, in which "{}" stands for its number.
    """
    weights = weights.astype(np.float64)

    def where(region: int, row: int) -> str:
        return f"region {first_region + region} ({place.format(first_region + region)}), row {row}"

    bad = ~((weights >= 0) & (weights <= MAX_WEIGHT))
    if bad.any():
        region, row, column = np.argwhere(bad)[0]
        weight = weights[region, row, column]
        advice = f". {SIGNED}" if weight < 0 else f", or above {MAX_WEIGHT:g}"
        raise ValueError(
            f"{where(region, row)}: the weight {weight} in column {column} is negative or not finite{advice}"
        )
    if normalised:
        bad = unnormalised(weights)
        if bad.any():
            region, row = np.argwhere(bad)[0]
            total = weights[region, row].sum()
            advice = "; to keep them as they are, pass normalised=False" if place.startswith("layer") else ""
            raise ValueError(f"{where(region, row)}: weights must be normalised, but sum to {total}, not 1{advice}")
        weights /= weights.max(-1, keepdims=True)
    ratios = torch.from_numpy(np.ascontiguousarray(weights.swapaxes(1, 2)))
    logits = ratios.log()
    return logits, torch.where(ratios > 0, ratios / logits.exp(), 1)


def unnormalised(weights: np.ndarray) -> np.ndarray:
    """The rows whose sum is farther from 1 than float32 rounding leaves it."""
    return np.abs(weights.sum(-1) - 1) > (weights.shape[-1] + 4) * 2.0**-24


def is_correction(factors: Tensor) -> bool:
    """Whether these are factors near 1. Only a subnormal weight's is visibly different."""
    return bool(((factors > 0) & (factors < 2)).all())


def select(table: Tensor, index: Tensor) -> Tensor:
    """The rows `index` of `table`, with a gradient that is the same in every run.

    Where an index repeats, CUDA adds up the gradient of `index_select` in any order, and that of indexing after a sort.
    """
    return table[index].contiguous() if table.is_cuda else table.index_select(0, index)


def draw_outcome(log_weights: Tensor, rng: torch.Generator) -> Tensor:
    """Draw a place along the last axis. The weights need not sum to 1."""
    cumulative = log_weights.softmax(-1).cumsum(-1)
    total = cumulative[..., -1:]
    uniform = torch.rand(total.shape, generator=rng, dtype=total.dtype, device=total.device)
    return (cumulative < (1 - uniform) * total).sum(-1)
