"""What a classifier's training step drops, and the plain walk under it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import ExtendedRange, relative_logs
from pcnum.arithmetic.far import far_leaves
from pcnum.arithmetic.plain import leaf_values, read_root
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.trusted import watched_root
from pcnum.arithmetic.values import Value
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import one_of, share
from pcnum.kernels.masks import KeyedMask, StepMasks
from pcnum.training.steppers import training_weights
from pcnum.uncertainty.masks import MASKS, draw_mask

_REDRAWS = 100  # after which a region that has lost every product keeps them all
_MULTIPLIER = 1_664_525  # of the linear congruential generator that gives an input its next odd key


class Noise:
    """The options of `fit_classifier` that have these names."""

    def __init__(self, p: float, masks: str, hide: float, shared: bool, leaf_dropout: float) -> None:
        self.p, self.masks, self.hide = share("p", p), one_of("masks", masks, MASKS), share("hide", hide)
        self.shared, self.leaf_dropout = bool(shared), share("leaf_dropout", leaf_dropout)
        if not self.shared and masks == "edge":
            raise ValueError("a mask for each input (shared=False) drops products, so it needs masks='node'")

    def draw(self, circuit: Circuit, codes: Tensor, rng: np.random.Generator) -> tuple[Tensor, StepMasks]:
        """The codes with some values hidden, and fresh masks."""

        def keys(*shape: int) -> Tensor:
            return torch.from_numpy(rng.integers(-(2**31), 2**31, shape, np.int32) | 1)

        hidden = rng.random(codes.shape, np.float32) < self.hide
        if self.hide:
            codes = codes.masked_fill(torch.from_numpy(hidden), circuit.leaves.missing)
        weights, products, leaves = {}, {}, None
        for index, layer in enumerate(circuit.layers[:-1] if self.p else []):
            if self.shared:
                weights[index] = draw_mask(rng, self.masks, self.p, 1, layer.logits.mT.shape)[0]
            else:
                products[index] = KeyedMask(keys(*layer.logits.shape[:2]), keys(len(codes)), self.p)
        if self.leaf_dropout:
            nodes = keys(*circuit.leaves.scopes.shape, circuit.leaves.logits.shape[2])
            leaves = KeyedMask(nodes, keys(len(codes)), self.leaf_dropout)
        return codes, StepMasks(weights, products, leaves)


class MaskedWalk:
    """One step's log heads in any scheme, which autograd follows to the logits.

    With `watch`, a row in doubt is NaN.
    """

    def __init__(
        self, circuit: Circuit, scheme: Scheme, dtype: torch.dtype, masks: StepMasks, *, watch: bool = False
    ) -> None:
        self.circuit, self.scheme, self.dtype, self.masks, self.watch = circuit, scheme, dtype, masks, watch
        self.leaves, *self.weights = training_weights(circuit, scheme, dtype, watch=watch)
        for index, mask in masks.weights.items():
            kept = mask.mT.to(circuit.device)
            emptied = ~(kept & (circuit.layer(index + 1).logits > -math.inf)).any(1, keepdim=True)
            self.weights[index] = self.weights[index] * (kept | emptied)

    def heads(self, codes: Tensor, rows: Tensor) -> Tensor:
        """Of some rows of the step's codes. In `ExtendedRange`, they are less a constant for each row."""
        values = self._values(codes, rows)
        if self.watch:
            return watched_root(self.circuit, values, len(rows))
        if type(self.scheme) is ExtendedRange:  # the heads may be too far out for float64 to resolve their differences
            *_, root = values
            return relative_logs(root)[0]
        return read_root(self.scheme, values)

    def _values(self, codes: Tensor, rows: Tensor) -> Iterator[Value]:
        circuit, scheme, dtype, masks = self.circuit, self.scheme, self.dtype, self.masks
        if masks.leaves is None and type(scheme) is ExtendedRange and not circuit.leaves.tabulated:
            leaves = far_leaves(circuit.leaves, self.leaves, codes[rows].to(circuit.device), dtype)
        elif masks.leaves is None:
            leaves = leaf_values(circuit, scheme, dtype, self.leaves, codes[rows])
        else:
            factors = circuit.leaves.log_factors(self.leaves, codes[rows].to(circuit.device), dtype)
            stays = masks.leaves.of(rows, circuit.device).stays()
            leaves = scheme.leaf_from_log(torch.where(stays, factors, 0).sum(2), dtype)

        def layer(index: int, weights: Tensor) -> tuple[Value, Value | None]:
            if index not in masks.products:
                return scheme.store(weights, dtype), None
            stays = _never_empty(masks.products[index].of(rows, circuit.device))
            return scheme.store(weights, dtype), scheme.leaf(scheme.store(stays.to(weights), dtype))

        layers = [layer(index, weights) for index, weights in enumerate(self.weights)]
        yield from walk(circuit, _MaskedProducts(scheme), leaves, layers)


@dataclass(frozen=True)
class _MaskedProducts:
    """A scheme whose products are multiplied by a value of zeros and ones before they are summed."""

    scheme: Scheme

    def product(self, children: Sequence[Value]) -> Value:
        return self.scheme.product(children)

    def outer(self, children: Sequence[Value]) -> Any:
        return self.scheme.outer(children)

    def concatenate(self, partitions: Sequence[Any]) -> Any:
        return self.scheme.concatenate(partitions)

    def layer_sums(self, stored: tuple[Value, Value | None], products: Value) -> Value:
        weights, mask = stored
        return self.scheme.layer_sums(weights, products if mask is None else self.scheme.product([products, mask]))


def _never_empty(mask: KeyedMask) -> Tensor:
    """[regions, inputs, products], drawn again for each region and input that would lose every product."""
    stays = mask.stays()
    for _ in range(_REDRAWS):
        emptied = ~stays.any(2, keepdim=True)
        if not emptied.any():
            break
        mask = mask._replace(inputs=mask.inputs * _MULTIPLIER + 2)
        stays = torch.where(emptied, mask.stays(), stays)
    return stays | ~stays.any(2, keepdim=True)
