"""A circuit's inputs: checked once, then handed out in blocks."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.masked import MaskedTensor

from pcnum.circuit.arrays import as_numpy, values_and_mask
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.columns import Columns, key, listing, warn
from pcnum.circuit.limits import MAX_REAL, MEDIUM, block_rows
from pcnum.io.tables import SOURCES, read_data


class Checked(np.ndarray):
    """Inputs whose meaning has been settled, so that passing them on inside pcnum gives no second warning."""

    __array_priority__ = 1  # so that numpy.concatenate keeps the class


class Evidence:
    """Inputs `x` with the mask `observed`, known to fit a circuit. It keeps views of both, and copies a block at most.

    Arithmetic sees *codes*: int32 [batch, variables] on the CPU, where the code `circuit.categories` stands for a
    marginalised variable. For Gaussian leaves they are the float64 inputs, and NaN stands for it.

    `x` may also be a data frame, a file or `Data`, whose missing cells are marginalised, as are masked entries.
    """

    def __init__(self, circuit: Circuit, x: Any, observed: Any = None) -> None:
        if not isinstance(circuit, Circuit):
            raise ValueError(f"expected a pcnum.Circuit, not a {type(circuit).__name__}")
        self.variables, self.categories = circuit.variables, circuit.categories
        self.filled: np.ndarray | None = None  # False where a cell is missing or masked
        self.reordered = False  # whether the columns of x were put into the circuit's order
        settled = isinstance(x, (*SOURCES, Checked))
        if isinstance(x, SOURCES):
            table = read_data(x, circuit)
            self.x, self.reordered = as_numpy(table.x, "x"), table.reordered and table is not x
            if table.observed is not None:
                self.filled = as_numpy(table.observed, "observed")
        elif isinstance(x, MaskedTensor) and x.requires_grad:
            raise ValueError("x is a masked tensor that requires a gradient; pass its data, and its mask as `observed`")
        else:
            self.x, self.filled = values_and_mask(x, "x")
        _check_shape(self.x.shape, circuit)
        self.observed = self.filled if observed is None else self.mask(observed, circuit)
        for rows in self.slices(block_rows(self.variables, room=MEDIUM)):
            self._check_values(rows, circuit.columns)
        if circuit.columns and circuit.columns.has_two_readings:
            if not settled:
                self._warn_of_other_reading(circuit.columns)
            self.x = self.x.view(Checked)

    def __len__(self) -> int:
        return len(self.x)

    def require_inputs(self) -> None:
        if not len(self):
            raise ValueError("x holds no inputs")

    def mask(self, mask: Any, circuit: Circuit, name: str = "observed") -> np.ndarray:
        """A user's mask in the shape of `x`, less the missing cells."""
        shaped = mask_like(self.x, mask, circuit, name)
        if self.reordered and _places_by_name(mask, circuit) is None and (shaped != shaped[:, :1]).any():
            warn(
                f"the columns of x were put into the circuit's order, and `{name}` has no names, so it is taken to be "
                "in the circuit's order too. To match it by name, give it as a data frame or a Series"
            )
        return shaped if self.filled is None else shaped & self.filled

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
        x = np.asarray(self.x[rows])
        kind, missing = (np.int32, self.categories) if self.categories else (np.float64, np.nan)
        if self.observed is None:
            codes = x.astype(kind, order="C")
        else:
            codes = np.full(x.shape, missing, kind)
            np.copyto(codes, x, casting="unsafe", where=self.observed[rows])
        return torch.from_numpy(codes.reshape(len(x), self.variables))

    def missing(self, codes: Tensor) -> Tensor:
        return codes == self.categories if self.categories else codes.isnan()

    def _warn_of_other_reading(self, columns: Columns) -> None:
        shape = len(self), self.variables
        counts = columns.other_reading(
            self.x.reshape(shape), None if self.observed is None else self.observed.reshape(shape)
        )
        if counts:
            details = listing([f"{count:,} in column {name!r}" for name, count in counts.items()], 10, "; ")
            warn(
                "x is a bare array, so its values are not looked up among the circuit's labels and marks of missing "
                f"cells, as a data frame's are. That gives some of them another meaning: {details}. If they are "
                "labels, pass pcnum.read_data(x, circuit). If they are categories' numbers, as `sample` draws them, "
                "the result is right"
            )

    def _check_values(self, rows: slice, columns: Columns | None) -> None:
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
        elif columns and (columns.labels or columns.has_two_readings):
            hint = "; a bare array holds no labels, so to look its values up, pass pcnum.read_data(x, circuit)"
        elif 0 < value < 1:
            hint = "; if the images were scaled to [0, 1], pass the original grey levels"
        raise ValueError(f"x{[rows.start + row, *place]} is {value!s}, but {rule}{hint}")


def mask_like(x: np.ndarray, mask: Any, circuit: Circuit, name: str = "observed") -> np.ndarray:
    """Broadcast a boolean mask, shaped like `x` or like one sample, to the shape of `x`.

    A data frame or Series that has the circuit's names is matched by them.
    """
    places = _places_by_name(mask, circuit)
    if places is not None:
        mask = mask.take(places, axis=mask.ndim - 1)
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


def _places_by_name(mask: Any, circuit: Circuit) -> list[int] | None:
    """Each variable's place in a data frame or Series, or None unless it names them all."""
    if not isinstance(mask, pd.DataFrame | pd.Series):
        return None
    columns = circuit.columns or Columns()
    places = {key(name, columns.match_case): place for place, name in enumerate(mask.axes[-1])}
    wanted = [key(name, columns.match_case) for name in columns.names or range(circuit.variables)]
    if not set(wanted) <= set(places) or (not columns.names and len(places) != len(wanted)):
        return None
    return [places[name] for name in wanted]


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
    bad = ~np.isin(labels, np.arange(classes))
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(f"y[{row}] is {labels[row]}, but a label is a whole number from 0 to {classes - 1}")
    return torch.from_numpy(labels.astype(np.int64))
