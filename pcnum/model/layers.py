"""The kinds of leaf and layer: their parameters and their wiring."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn


class Table(nn.Module):
    """Distributions as logits [regions, outcomes, components], normalised over the outcomes.

    A logarithm near -700 has lost nine bits of its weight. Tables made from given weights keep those bits in
    `correction`, a factor within 1e-13 of 1, so that the weights come back as they went in.
    """

    kind: ClassVar[str]
    correction: Tensor | None

    def __init__(self, logits: Tensor, correction: Tensor | None = None) -> None:
        super().__init__()
        self.logits = nn.Parameter(logits)
        self.register_buffer("correction", correction, persistent=False)

    def probabilities(self) -> Tensor:
        """The float64 weights that define the circuit, shaped like the logits."""
        logits = self.logits.double()
        unnormalised = (logits - logits.detach().amax(1, keepdim=True)).exp()
        if self.correction is not None:
            unnormalised = unnormalised * self.correction
        return unnormalised / unnormalised.sum(1, keepdim=True)

    def extra_repr(self) -> str:
        return "regions={}, inputs={}, outputs={}".format(*self.logits.shape)


def to_logits(weights: np.ndarray) -> tuple[Tensor, Tensor]:
    """The logits and correction of a table with the given float64 weights [regions, components, outcomes]."""
    ratios = torch.from_numpy(np.ascontiguousarray((weights / weights.max(-1, keepdims=True)).swapaxes(1, 2)))
    logits = ratios.log()
    return logits, torch.where(ratios > 0, ratios / logits.exp(), 1)


class CategoricalLeaves(Table):
    """Region v holds distributions over the categories of variable v."""

    kind = "categorical"


class ElementwiseLayer(Table):
    """Each region computes weights @ (elementwise product of its children).

    The wiring lets a layer run as a few batched operations, with no padding: take `taken` from the earlier layers
    named in `sources`, arrange those children by `arranged` so that each place of each arity in `groups` is one
    slice, and put the products back in the regions' order by `restored`.
    """

    kind = "elementwise"
    taken: Tensor
    arranged: Tensor
    restored: Tensor

    def __init__(self, children: np.ndarray, starts: list[int], logits: Tensor, correction: Tensor | None) -> None:
        """`starts` holds the first region of every layer, the leaves included."""
        super().__init__(logits, correction)
        self.child_regions = children.astype(np.int64)
        self.child_regions.flags.writeable = False
        arities = (self.child_regions >= 0).sum(1)
        self.groups = [(int(arity), int((arities == arity).sum())) for arity in np.unique(arities)]
        blocks = [self.child_regions[arities == arity] for arity, _ in self.groups]
        wanted = np.concatenate([block[block >= 0].reshape(len(block), -1).T.ravel() for block in blocks])
        source = np.searchsorted(starts, wanted, side="right") - 1
        by_source = np.argsort(source, kind="stable")
        self.sources = [(int(layer), int((source == layer).sum())) for layer in np.unique(source)]
        wiring = {
            "taken": (wanted - np.take(starts, source))[by_source],
            "arranged": np.argsort(by_source),
            "restored": np.argsort(np.argsort(arities, kind="stable")),
        }
        for name, index in wiring.items():
            self.register_buffer(name, torch.from_numpy(index).to(logits.device), persistent=False)
