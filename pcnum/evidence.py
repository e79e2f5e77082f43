"""A circuit's inputs: checked once, then handed out in blocks."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pcnum.limits import MAX_REAL
from pcnum.model.arrays import as_numpy
from pcnum.model.circuit import Circuit
from pcnum.tables import SOURCES, read_data

_CHECKED_AT_ONCE = 2**20  # values


class Evidence:
    """Inputs `x` with the mask `observed`, known to fit a circuit. It keeps views of both, and copies a block at most.

    Arithmetic sees *codes*: int32 [batch, variables] on the CPU, where the code `circuit.categories` stands for a
    marginalised variable. For Gaussian leaves they are the float64 inputs, and NaN stands for it.

    `x` may also be a data frame, a file or `Data`, whose missing cells are marginalised.
    """

    def __init__(self, circuit: Circuit, x: Any, observed: Any = None) -> None:
        if not isinstance(circuit, Circuit):
            raise ValueError(f"expected a pcnum.Circuit, not a {type(circuit).__name__}")
        self.variables, self.categories = circuit.variables, circuit.categories
        self.filled: np.ndarray | None = None  # False where a table's cell is missing
        if isinstance(x, SOURCES):
            table = read_data(x, circuit)
            x, self.filled = table.x, None if table.observed is None else table.observed.numpy()
        self.x = as_numpy(x, "x")
        _check_shape(self.x.shape, circuit)
        self.observed = self.known(None if observed is None else mask_like(self.x, observed, circuit))
        for rows in self.slices(max(1, _CHECKED_AT_ONCE // self.variables)):
            self._check_values(rows)

    def __len__(self) -> int:
        return len(self.x)

    def require_inputs(self) -> None:
        if not len(self):
            raise ValueError("x holds no inputs")

    def known(self, mask: np.ndarray | None) -> np.ndarray | None:
        """A mask, less the missing cells of a table. None stands for all."""
        if mask is None or self.filled is None:
            return self.filled if mask is None else mask
        return mask & self.filled

    def snapshot(self) -> Self:
        """A copy that later changes to the caller's arrays cannot reach."""
        return copy.deepcopy(self)

    def slices(self, size: int) -> Iterator[slice]:
        return (slice(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def codes(self, rows: slice | np.ndarray = slice(None)) -> Tensor:
        x = self.x[rows]
        kind, missing = (np.int32, self.categories) if self.categories else (np.float64, np.nan)
        if self.observed is None:
            codes = x.astype(kind, order="C")
        else:
            codes = np.full(x.shape, missing, kind)
            np.copyto(codes, x, casting="unsafe", where=self.observed[rows])
        return torch.from_numpy(codes.reshape(len(x), self.variables))

    def missing(self, codes: Tensor) -> Tensor:
        return codes == self.categories if self.categories else codes.isnan()

    def _check_values(self, rows: slice) -> None:
        x = self.x[rows]
        floating = x.dtype.kind == "f"
        if not floating and (not self.categories or (int(x.min()) >= 0 and int(x.max()) < self.categories)):
            return
        if self.categories:
            rule = f"a category is a whole number from 0 to {self.categories - 1}"
            bad = ~((x >= 0) & (x < np.float64(self.categories)) & (x == np.floor(x) if floating else True))
        else:
            rule, bad = f"a Gaussian leaf takes a number within ±{MAX_REAL:g}", ~(np.abs(x) <= np.float64(MAX_REAL))
        if self.observed is not None:
            bad &= self.observed[rows]
        if not bad.any():
            return
        row, *place = np.argwhere(bad)[0].tolist()
        value, hint = x[(row, *place)], ""
        if np.isnan(value):
            hint = "; to marginalise a missing value (NaN), mark it False in `observed`"
        elif 0 < value < 1:
            hint = "; if the images were scaled to [0, 1], pass the original grey levels"
        raise ValueError(f"x{[rows.start + row, *place]} is {value!s}, but {rule}{hint}")


def mask_like(x: np.ndarray, mask: Any, circuit: Circuit, name: str = "observed") -> np.ndarray:
    """Broadcast a boolean mask, shaped like `x` or like one sample, to the shape of `x`."""
    mask = as_numpy(mask, name)
    if mask.dtype != np.bool_:
        raise ValueError(f"{name} must be a boolean mask, not {mask.dtype}")
    if mask.shape in (x.shape, (len(x), circuit.variables)):
        return mask.reshape(x.shape)
    if mask.shape in (x.shape[1:], (circuit.variables,), circuit.image_shape):
        return np.broadcast_to(mask.reshape(x.shape[1:]), x.shape)
    raise ValueError(
        f"{name} must be shaped like x, {list(x.shape)}, or like one sample, {list(x.shape[1:])}, "
        f"not {list(mask.shape)}"
    )


def _check_shape(shape: tuple[int, ...], circuit: Circuit) -> None:
    expected = f"[batch, {circuit.variables}]"
    if circuit.image_shape:
        expected += " or [batch, {}, {}]".format(*circuit.image_shape)
    size = int(np.prod(shape[1:]))
    if len(shape) < 2 or size != circuit.variables:
        alone = np.prod(shape) == circuit.variables
        cause = "for a single sample, pass x[None]" if alone else f"a sample has {size} variables"
        raise ValueError(f"x has the shape {list(shape)}, but this circuit takes {expected}: {cause}")
    sides = [side for side in shape[1:] if side > 1]
    if circuit.image_shape and len(sides) > 1 and tuple(sides) != circuit.image_shape:
        raise ValueError(f"x has the shape {list(shape)}, but this circuit takes {expected}")


def check_labels(y: Any, count: int, classes: int) -> Tensor:
    """`count` class indices, as int64."""
    labels = as_numpy(y, "y")
    if labels.shape != (count,):
        raise ValueError(
            f"y must hold one label for each of the {count:,} inputs, and has the shape {list(labels.shape)}"
        )
    for row in np.flatnonzero(~np.isin(labels, np.arange(classes)))[:1]:
        raise ValueError(f"y[{row}] is {labels[row]}, but a label is a whole number from 0 to {classes - 1}")
    return torch.from_numpy(labels.astype(np.int64))
