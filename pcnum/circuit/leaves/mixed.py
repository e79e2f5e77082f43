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

from pcnum.circuit.leaves.base import BatchStatistics, Leaves, Modes

_MOST_PADDING = 2**16  # values that a table may spend on padding, if that is more than its own


class MixedLeaves(Leaves):
    """The regions of each part in turn. Their logits are one table, padded with zeros that nothing reads.

    As a rule, each region has a row, as long as the longest region needs. Where that would be mostly padding, the
    table is packed: the regions' parameters follow each other without gaps, across rows of their average length.
    """

    kind = "mixed"

    def __init__(self, parts: Sequence[Leaves]) -> None:
        components = sorted({part.logits.shape[2] for part in parts})
        if len(components) > 1:
            raise ValueError(f"all leaves must have the same number of components, and these have {components}")
        own = sum(part.logits.numel() for part in parts)
        padded = sum(len(part.logits) for part in parts) * max(part.logits[0].numel() for part in parts)
        join = _pack if padded - own > max(own, _MOST_PADDING) else _stack
        logits = join(part.logits.detach() for part in parts)
        corrections = (torch.ones_like(p.logits) if p.correction is None else p.correction for p in parts)
        scopes = _stack((part.scopes[..., None] for part in parts), -1)[..., 0]
        super().__init__(logits, join(corrections, 1), scopes)
        self.starts = [0, *accumulate(len(part.logits) for part in parts)]
        # The parts keep their shape and their settings, and read this table in place of their own.
        self.parts = tuple(part.holding(logits.new_zeros(()).expand(part.logits.shape), None) for part in parts)

    def split(self, *tables: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each part, with its share of each table that is shaped like the logits."""
        corrections = [None] * len(self.parts) if self.correction is None else self._shares(self.correction)
        for part, correction, logits, *rest in zip(
            self.parts, corrections, *map(self._shares, (self.logits, *tables)), strict=True
        ):
            yield part.holding(logits, correction), *rest

    def _shares(self, table: Tensor) -> list[Tensor]:
        return shares(table, [part.logits.shape[:2] for part in self.parts])

    def rows(self, table: Tensor) -> list[Tensor]:
        return [row for share in self._shares(table) for row in share]

    @property
    def padded_shape(self) -> list[int]:
        return [len(self.logits), max(part.logits.shape[1] for part in self.parts), self.logits.shape[2]]

    def repacked(self, table: Tensor, padding: int = 0) -> Tensor:
        if list(table.shape) != self.padded_shape or table.shape == self.logits.shape:
            return table
        return self._join(self._shares(table), padding)

    def _join(self, tables: Iterable[Tensor], padding: int = 0) -> Tensor:
        """Each part's share, as one table that is shaped like the logits."""
        is_packed = list(self.logits.shape) != self.padded_shape
        return _pack(tables, padding) if is_packed else _stack(tables, padding)

    def to_arrays(self, weights: Tensor) -> list[Any]:
        return [part.to_arrays(share) for part, share in self.split(weights)]

    def settings(self) -> dict[str, Any]:
        return {"parts": [[part.kind, part.logits.shape[:2], part.settings_as_json()] for part in self.parts]}

    def region_sizes(self) -> np.ndarray:
        return np.concatenate([part.region_sizes() for part in self.parts])

    def weights(self) -> Tensor:
        return self._join(part.weights() for (part,) in self.split())

    def flows(self, weights: Tensor, gradient: Tensor) -> Tensor:
        return self._join(part.flows(*own) for part, *own in self.split(weights, gradient))

    def gradient(self, flows: Tensor) -> Tensor:
        return self._join(part.gradient(share) for part, share in self.split(flows))

    def maximise(self, flows: Tensor, uses: Tensor, pseudo_count: float, statistics: BatchStatistics) -> None:
        for (part, share), start, end in zip(self.split(flows), self.starts, self.starts[1:], strict=False):
            own = BatchStatistics(*(moment[start:end, : part.scopes.shape[1]] for moment in statistics))
            part.maximise(share, uses[start:end], pseudo_count, own)

    def loses_weights(self) -> bool:
        return any(part.loses_weights() for (part,) in self.split())

    def can_collapse(self) -> np.ndarray:
        return np.concatenate([part.can_collapse() for part in self.parts])

    def cases(self) -> list[Any]:
        return [values for part in self.parts for values in part.cases()]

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

    def draw_components(self, weights: Tensor, chosen: Tensor, rng: torch.Generator) -> Tensor:
        parts = zip(self.split(weights), chosen.tensor_split(self.starts[1:-1]), strict=True)
        return _stack(part.draw_components(share, own, rng).mT for (part, share), own in parts).mT

    def modes(self, weights: Tensor) -> Modes:
        values, heights = zip(*(part.modes(share) for part, share in self.split(weights)), strict=True)
        return Modes(_stack(values), _stack(heights, 1))

    def accuracy(self, weights: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        relative, absolute = zip(*(part.accuracy(share, dtype) for part, share in self.split(weights)), strict=True)
        return max(relative), max(absolute)

    def cancellation(self, weights: Tensor, codes: Tensor) -> Tensor:
        return torch.stack([part.cancellation(share, codes) for part, share in self.split(weights)]).sum(0)


def shares(table: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Each part's view of a padded or a packed table, from the parts' numbers of regions and parameters."""
    counts, lengths = zip(*shapes, strict=True)
    if table.shape[1] >= max(lengths):
        return [
            table[end - count : end, :length] for (count, length), end in zip(shapes, accumulate(counts), strict=True)
        ]
    flat, sizes = table.flatten(0, 1), [count * length for count, length in shapes]
    ends = accumulate(sizes)
    return [flat[end - size : end].unflatten(0, shape) for shape, size, end in zip(shapes, sizes, ends, strict=True)]


def _pack(tables: Iterable[Tensor], padding: int = 0) -> Tensor:
    """Join tables [regions, any number, components] without gaps, in as many rows as they have regions."""
    tables = list(tables)
    flat, regions = torch.cat([table.flatten(0, 1) for table in tables]), sum(map(len, tables))
    return pad(flat, (0, 0, 0, -len(flat) % regions), value=padding).unflatten(0, (regions, -1))


def _stack(tables: Iterable[Tensor], padding: int = 0) -> Tensor:
    """Join tables [regions, any number, components] along their regions."""
    tables = list(tables)
    longest = max(table.shape[1] for table in tables)
    return torch.cat([pad(table, (0, 0, 0, longest - table.shape[1]), value=padding) for table in tables])
