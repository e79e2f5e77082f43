"""Several kinds of leaf in one circuit."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pcnum.circuit.leaves.base import Leaves, Modes


class MixedLeaves(Leaves):
    """The regions of each part in turn. Their logits are one table, padded with zeros that nothing reads."""

    kind = "mixed"

    def __init__(self, parts: Sequence[Leaves]) -> None:
        components = sorted({part.logits.shape[2] for part in parts})
        if len(components) > 1:
            raise ValueError(f"all leaves must have the same number of components, and these have {components}")
        logits = _stack(part.logits.detach() for part in parts)
        corrections = (torch.ones_like(p.logits) if p.correction is None else p.correction for p in parts)
        scopes = _stack((part.scopes[..., None] for part in parts), -1)[..., 0]
        super().__init__(logits, _stack(corrections, 1), scopes)
        self.starts = [0, *accumulate(len(part.logits) for part in parts)]
        # The parts keep their shape and their settings, and read this table in place of their own.
        self.parts = tuple(part.holding(logits.new_zeros(()).expand(part.logits.shape), None) for part in parts)

    def split(self, *tables: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each part, with its share of each table that is shaped like the logits."""
        for part, start, end in zip(self.parts, self.starts, self.starts[1:], strict=False):
            share = slice(start, end), slice(part.logits.shape[1])
            correction = None if self.correction is None else self.correction[share]
            yield part.holding(self.logits[share], correction), *(table[share] for table in tables)

    def to_arrays(self, weights: Tensor) -> list[Any]:
        return [part.to_arrays(share) for part, share in self.split(weights)]

    def settings(self) -> dict[str, Any]:
        return {"parts": [[part.kind, part.logits.shape[:2], part.settings_as_json()] for part in self.parts]}

    def region_sizes(self) -> np.ndarray:
        return np.concatenate([part.region_sizes() for part in self.parts])

    def weights(self) -> Tensor:
        return _stack(part.weights() for (part,) in self.split())

    def flows(self, weights: Tensor, gradient: Tensor) -> Tensor:
        return _stack(part.flows(*shares) for part, *shares in self.split(weights, gradient))

    def gradient(self, flows: Tensor) -> Tensor:
        return _stack(part.gradient(share) for part, share in self.split(flows))

    def maximise(self, flows: Tensor, uses: Tensor, pseudo_count: float) -> None:
        for (part, share), used in zip(self.split(flows), uses.tensor_split(self.starts[1:-1]), strict=True):
            part.maximise(share, used, pseudo_count)

    def can_collapse(self) -> np.ndarray:
        return np.concatenate([part.can_collapse() for part in self.parts])

    def invalid(self) -> Tensor:
        return torch.cat([part.invalid() for (part,) in self.split()])

    def log_values(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.cat([part.log_values(share, codes, dtype) for part, share in self.split(weights)])

    def log_factors(self, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Tensor:
        factors = (part.log_factors(share, codes, dtype) for part, share in self.split(weights))
        return (
            _stack(part.transpose(1, 2).flatten(2) for part in factors).unflatten(2, (len(codes), -1)).transpose(1, 2)
        )

    def precise_log(self, region: int, parameters: list[float], values: list[float]) -> Decimal | None:
        number = bisect_right(self.starts, region) - 1
        return self.parts[number].precise_log(region - self.starts[number], parameters, values)

    def draw(self, chosen: Tensor, rng: torch.Generator) -> Tensor:
        return _stack(part.draw(share.mT, rng).mT for part, share in self.split(chosen.mT)).mT

    def modes(self, weights: Tensor) -> Modes:
        values, heights = zip(*(part.modes(share) for part, share in self.split(weights)), strict=True)
        return Modes(_stack(values), _stack(heights, 1))

    def accuracy(self, weights: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        relative, absolute = zip(*(part.accuracy(share, dtype) for part, share in self.split(weights)), strict=True)
        return max(relative), max(absolute)

    def cancellation(self, weights: Tensor, codes: Tensor) -> Tensor:
        return torch.stack([part.cancellation(share, codes) for part, share in self.split(weights)]).sum(0)


def _stack(tables: Iterable[Tensor], padding: int = 0) -> Tensor:
    """Join tables [regions, any number, components] along their regions."""
    tables = list(tables)
    longest = max(table.shape[1] for table in tables)
    return torch.cat([pad(table, (0, 0, 0, longest - table.shape[1]), value=padding) for table in tables])
