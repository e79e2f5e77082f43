"""The kinds of layer: their parameters and their wiring."""

from typing import Any, ClassVar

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
        self.register_buffer("correction", correction)

    def weights(self) -> Tensor:
        """The float64 weights that define the circuit, shaped like the logits."""
        logits = self.logits.double()
        unnormalised = (logits - logits.detach().amax(1, keepdim=True)).exp()
        if self.correction is not None:
            unnormalised = unnormalised * self.correction
        return unnormalised / unnormalised.sum(1, keepdim=True)

    def training_weights(self, dtype: torch.dtype) -> Tensor:
        """The same, as a softmax in the wider of `dtype` and the parameters' dtype."""
        return self.logits.softmax(1, dtype=torch.promote_types(dtype, self.logits.dtype))

    def flows(self, weights: Tensor, gradient: Tensor) -> Tensor:
        """Turn a gradient in the weights into one in their logarithms, in place."""
        return gradient.masked_fill_(weights == 0, 0).mul_(weights)

    def gradient(self, flows: Tensor) -> Tensor:
        """Turn flows into the gradient in the logits, in place if the dtypes allow."""
        weights = self.logits.detach().to(flows.dtype).softmax(1)
        return flows.addcmul_(weights, flows.sum(1, keepdim=True), value=-1).to(self.logits.dtype)

    def spoiled(self) -> Tensor:
        """[regions, components]: True where the logits define no distribution."""
        return ~self.logits.detach().amax(1).isfinite()

    def extra_repr(self) -> str:
        return "regions={}, inputs={}, outputs={}".format(*self.logits.shape)


def to_logits(weights: np.ndarray) -> tuple[Tensor, Tensor]:
    """The logits and correction of a table with the given float64 weights [regions, components, outcomes]."""
    ratios = torch.from_numpy(np.ascontiguousarray((weights / weights.max(-1, keepdims=True)).swapaxes(1, 2)))
    logits = ratios.log()
    return logits, torch.where(ratios > 0, ratios / logits.exp(), 1)


def is_correction(factors: Tensor) -> bool:
    """Whether these are factors near 1. Only a subnormal weight's is visibly different."""
    return bool(((factors > 0) & (factors < 2)).all())


class Layer(Table):
    """Each region computes weighted sums of products of its children.

    The wiring lets a layer run as a few batched operations, with no padding: take `taken` from the earlier layers
    named in `sources`, arrange those children by `arranged` so that each place of each arity in `groups` is one
    slice, and put the products back in the regions' order by `restored`.
    """

    taken: Tensor
    arranged: Tensor
    restored: Tensor

    def __init__(self, children: np.ndarray, starts: np.ndarray, logits: Tensor, correction: Tensor | None) -> None:
        """`starts` holds the first region of every layer, the leaves included."""
        super().__init__(logits, correction)
        self.child_regions = children.astype(np.int64)
        self.child_regions.flags.writeable = False
        rows = self.child_regions.reshape(len(children), -1)
        arities = (rows >= 0).sum(1)
        self.groups = [(int(arity), int((arities == arity).sum())) for arity in np.unique(arities)]
        blocks = [rows[arities == arity] for arity, _ in self.groups]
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

    def indices(self) -> list[tuple[int, Tensor]]:
        """Each earlier layer that holds children of this one, and their places in it."""
        pieces = self.taken.split([count for _, count in self.sources])
        return [(source, piece) for (source, _), piece in zip(self.sources, pieces, strict=True)]

    def _load_from_state_dict(self, state_dict: dict[str, Any], *others: Any, **keywords: Any) -> None:
        state_dict.update(vars(self).pop("_handed_state", {}))  # from `LayerList`
        super()._load_from_state_dict(state_dict, *others, **keywords)


class LayerList(nn.ModuleList):
    """Hands each layer its part of a state dict. torch would search all the keys again for every layer."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *others, **keywords)
        parts: dict[str, dict[str, Any]] = {name: {} for name in self._modules}
        for key in list(state_dict):
            name = key.removeprefix(prefix).partition(".")[0]
            if name in parts:
                parts[name][key] = state_dict.pop(key)
        for name, layer in self.named_children():
            vars(layer)["_handed_state"] = parts[name]


class ElementwiseLayer(Layer):
    """Product i takes component i of every child. `children` is [regions, arity], padded with -1."""

    kind = "elementwise"


class OuterLayer(Layer):
    """A product for each choice of one component from every child, the last child's changing fastest."""

    kind = "outer"


class MixtureLayer(Layer):
    """The outer products of several partitions of one scope, in turn. `children` is [regions, partitions, arity]."""

    kind = "mixture"


LAYERS = {layer.kind: layer for layer in (ElementwiseLayer, OuterLayer, MixtureLayer)}
