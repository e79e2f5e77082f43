"""The inputs of an audit without a circuit, and the sums that their results must satisfy."""

import math
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pcnum.circuit.arrays import TableValues, values_and_mask
from pcnum.circuit.evidence import Evidence
from pcnum.referee.audit.inputs import DRAWS, EXTREME, HARD, MASKED, MAX_STATES, STATE, Inputs, joined, noise, states

_MOST_CATEGORIES = 4096
_LEAST_SUMMED, _MOST_TERMS, _MOST_CELLS = 16, 4096, 2**22  # variables; and past those, inputs, and values in them
# A real variable is integrated on mean + deviation × sinh(t), which is fine near the data and reaches 27 deviations.
_GRID, _STEP = np.linspace(-4, 4, 256, retstep=True)


class Sum(NamedTuple):
    """The inputs `terms` of a kind add up to the input before them, or to 1 if they are the first.

    `weights` [2, terms] are those of two interleaved grids for an integral, and otherwise 1.
    """

    terms: slice
    weights: np.ndarray


class Variables:
    """What `x` and `categories` tell. A variable has one of the `sizes`, or `is_real`, or only its values are known."""

    def __init__(self, x: Any, observed: Any, categories: Any) -> None:
        if isinstance(x, pd.DataFrame | str | PurePath):
            raise ValueError("without a circuit, x must be an array or a tensor; for a table, pass read_data(table).x")
        given, present = values_and_mask(x, "x")
        if given.ndim < 2 or not given.size:
            raise ValueError(f"x must hold at least one input, as [batch, variables], not {list(given.shape)}")
        count, sizes = given[0].size, np.asarray(0 if categories is None else categories).ravel()
        are_counts = sizes.dtype.kind in "iu" and ((sizes >= 0) & (sizes <= _MOST_CATEGORIES)).all()
        if not are_counts or len(sizes) not in (1, count):
            raise ValueError(
                f"categories must be a whole number from 0 to {_MOST_CATEGORIES:,}, or one for each of the {count:,} "
                f"variables, not {categories!r:.80}"
            )
        if np.isnan(given).any():  # a missing cell
            present = ~np.isnan(given) if present is None else present & ~np.isnan(given)
        self.sizes = np.resize(sizes.astype(np.int64), count)
        self.evidence = Evidence.without_circuit(TableValues(given, present), observed, self.sizes)
        codes = self.evidence.codes().numpy()
        first_seen = codes[np.isfinite(codes).argmax(0), np.arange(count)]
        self.rows = np.nan_to_num(np.where(np.isnan(codes), first_seen, codes))
        self.is_real = (self.rows != self.rows.round()).any(0) if categories is None else self.sizes == 0
        self.is_real &= given.dtype.kind == "f"
        # Whole numbers may be the inputs of a density, unless they come as integers with no word to the contrary.
        self.are_discrete = self.sizes.all() or (categories is None and given.dtype.kind != "f")
        self.mean, self.deviation = self.rows.mean(0), np.where(np.ptp(self.rows, axis=0), self.rows.std(0), 1)
        self.points = np.where(self.is_real, len(_GRID), self.sizes)  # in a sum over it, or 0 if that cannot be taken

    def inputs(self, seed: int, as_tensors: bool) -> tuple[Inputs, dict[str, list[Sum]]]:
        """The inputs, and the sums among each kind of them."""
        rng, rows, sizes = np.random.default_rng(seed), self.rows, self.sizes
        lowest = rows.min(0) if self.is_real.any() else np.full(len(sizes), rows.min())  # as in a blank image
        own = {EXTREME: np.where(sizes > 0, [0 * sizes, sizes - 1], [lowest, rows.max(0)])}
        sums: dict[str, list[Sum]] = {STATE: [], MASKED: []}
        if self.points.all() and np.log2(self.points).sum() <= math.log2(MAX_STATES):
            parts = [self._values(variable, places) for variable, places in enumerate(states(self.points).T)]
            own[STATE] = np.stack([values for values, _ in parts], 1)
            sums[STATE].append(Sum(slice(0, None), np.prod([weights for _, weights in parts], axis=0)))
        else:
            mixed = rng.permuted(rows[rng.integers(len(rows), size=DRAWS)], axis=0)
            own[HARD] = noise(mixed, sizes, self.is_real * self.deviation, rng)
        made, masks = [rows[0]], [np.zeros(len(sizes), bool)]
        if self.evidence.observed is not None:
            sums[MASKED].append(Sum(slice(0, 1), np.ones((2, 1))))
            for number, (variable, before) in enumerate(self._links(rng)):
                values, weights = self._values(variable, np.arange(self.points[variable]))
                is_it, row = np.arange(len(sizes)) == variable, rows[number % len(rows)]
                sums[MASKED].append(Sum(slice(len(made) + 1, len(made) + 1 + len(values)), weights))
                made += [row, *np.where(is_it, values[:, None], row)]
                masks += [before, *[before | is_it] * len(values)]
        own[MASKED] = np.stack(made)
        return joined(self.evidence, own, np.stack(masks), np.where(self.is_real, 0, sizes.clip(1)), as_tensors), sums

    def may_be_outside(self, x: np.ndarray) -> np.ndarray:
        """The inputs where a density such as a gamma's or a beta's may have ended: `rows` never pass 0, or 0 and 1."""
        x, is_positive = x.reshape(len(x), -1), self.is_real & (self.rows.min(0) >= 0)
        is_share = is_positive & (self.rows.max(0) <= 1)
        return (is_positive & (x < 0) | is_share & (x > 1)).any(1)

    def _values(self, variable: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A variable's values at these places of a sum over it, and their weights."""
        if not self.is_real[variable]:
            return places, np.ones((2, len(places)))
        t, deviation = _GRID[places], self.deviation[variable]
        widths = 2 * _STEP * deviation * np.cosh(t)
        return self.mean[variable] + deviation * np.sinh(t), widths * (places % 2 == [[0], [1]])

    def _links(self, rng: np.random.Generator) -> list[tuple[int, np.ndarray]]:
        """Variables to sum over, each with a mask of those before it in a random order.

        By the chain rule these sums lead from nothing observed, which is 1, to a whole input.
        """
        rank = rng.permutation(len(self.sizes))
        order = np.argsort(rank)[self.points[np.argsort(rank)] > 0]
        affordable = min(_MOST_TERMS, _MOST_CELLS // len(rank)) / (1 + self.points.mean())
        chosen = np.linspace(0, len(order) - 1, min(len(order), max(_LEAST_SUMMED, int(affordable))))
        return [(variable, rank < rank[variable]) for variable in order[chosen.round().astype(int)]]
