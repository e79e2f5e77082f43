"""The kinds of layer: their parameters and their wiring."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcnum.circuit.limits import MAX_WEIGHT
from pcnum.circuit.weights import SoftmaxTable


class Layer(SoftmaxTable):
    """Each region computes weighted sums of products of its children.

    The wiring lets a layer run as a few batched operations, with no padding: take `taken` from the earlier layers
    named in `sources`, arrange those children by `arranged` so that each place of each arity in `groups` is one
    slice, and put the products back in the regions' order by `restored`.
    """

    normalised = True
    """If False, a weight is exp(logit) × correction as it stands, and a row of them may have any sum, even 0."""

    taken: Tensor
    arranged: Tensor
    restored: Tensor

    def __init__(
        self,
        children: np.ndarray,
        starts: np.ndarray,
        logits: Tensor,
        correction: Tensor | None,
        normalised: bool = True,
    ) -> None:
        """`starts` holds the first region of every layer, the leaves included."""
        super().__init__(logits, correction)
        self.normalised = bool(normalised)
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

    def weights(self) -> Tensor:
        if self.normalised:
            return self.distributions()
        weights = self.logits.double().exp()
        return weights if self.correction is None else weights * self.correction

    def gradient(self, flows: Tensor) -> Tensor:
        return super().gradient(flows) if self.normalised else flows.to(self.logits.dtype)

    def invalid(self) -> Tensor:
        return super().invalid() if self.normalised else ~(self.logits.detach().amax(1) <= math.log(2 * MAX_WEIGHT))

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
